"""Drawing batches from a replay buffer of either host: priorities, balance, n-step windows and columns."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from tensordict import NestedKey
from torch import Tensor

from rl_plugins._util.batch import FlatBatch
from rl_plugins._util.tensors import as_tensor, observation_leaves, observation_tensors
from rl_plugins.data.balance import Balance, fingerprints
from rl_plugins.data.layout import DISCOUNT_KEY
from rl_plugins.data.priorities import Priorities
from rl_plugins.functional import bootstrap_mask, n_step_window
from rl_plugins.functional.returns import discounted_sum, n_step_discount

NEXT_MASK = ("next", "action_mask")


class Column(NamedTuple):
    """An array ``[buffer_size, n_envs, *shape]``, which is an attribute of the buffer.

    Args:
        key: where a batch has it, if the loss reads it. An agent's column of that name fills it.
        value: fills it instead, from the environments' infos. Steps stored earlier count as empty infos.
    """

    key: NestedKey | None
    dtype: Any
    shape: tuple[int, ...] = ()
    value: Callable[[list[dict[str, Any]]], Any] | None = None


class Sampling(NamedTuple):
    """The n-step window, and how steps are chosen: by ``priorities`` (α and ε), balanced or uniformly."""

    n_steps: int
    gamma: float
    priorities: tuple[float, float] | None = None
    balanced: bool = False


class Draw(NamedTuple):
    """Where a batch lies. ``rows`` and ``step_weights`` are ``[batch, n_steps]``, ``envs`` has one column."""

    rows: np.ndarray
    envs: np.ndarray
    step_weights: Tensor | None
    length: np.ndarray
    importance: np.ndarray | None

    @property
    def first(self) -> tuple[np.ndarray, np.ndarray]:
        return self.rows[:, 0], self.envs[:, 0]

    @property
    def last(self) -> tuple[np.ndarray, np.ndarray]:
        if self.step_weights is None:
            return self.first
        return self.rows[np.arange(len(self.rows)), self.length - 1], self.envs[:, 0]

    def total(self, rewards: Tensor) -> Tensor:
        """The n-step sum of ``rewards``, ``[batch, n_steps, N]``."""
        return rewards[:, 0] if self.step_weights is None else discounted_sum(rewards, self.step_weights)


def single_steps(rows: np.ndarray, envs: np.ndarray, importance: np.ndarray | None = None) -> Draw:
    return Draw(rows[:, None], envs[:, None], None, _filled(1, len(rows)), importance)


class Transitions:
    """A host's replay buffer, seen as arrays ``[buffer_size, n_envs, ...]`` with a row for each step.

    The host's subclass allocates the arrays and writes a row. This class keeps the columns that are declared
    to it, and draws the batches. Every buffer has the column ``reward_observed``.

    Attributes:
        dones: where an episode ended. ``timeouts`` marks where it was only cut short.
        normalizer: any ``VecNormalize``, through which observations and rewards pass when they are sampled.
    """

    buffer_size: int
    n_envs: int
    pos: int
    full: bool
    device: Any
    observation_space: Any
    action_space: Any
    observations: Any
    next_observations: Any
    actions: np.ndarray
    rewards: np.ndarray
    dones: np.ndarray
    timeouts: np.ndarray
    reward_observed: np.ndarray
    optimize_memory_usage = False  # SB3's option to find each next observation in the row after it
    normalizer: Any = None
    bootstrap_masks: np.ndarray | None = None
    balance: Balance | None = None
    n_unmeasured = 0  # rows whose scale an algorithm has yet to measure

    def _write_row(self, *step: Any) -> None:
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        """A file holds the columns' arrays, and none of the code that fills them."""
        return {name: value for name, value in vars(self).items() if name not in ("columns", "normalizer")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.n_steps, self.gamma, self.mask_probability, self.n_unread = 1, 1.0, 1.0, 0
        self.priorities: Priorities | None = None
        self.columns: dict[str, Column] = {}
        vars(self).update(state)
        self.declare(reward_observed=Column(None, bool, value=_reward_observed))
        if self.bootstrap_masks is not None:
            self.keep_masks(self.bootstrap_masks.shape[-1], self.mask_probability)

    def size(self) -> int:
        """How many rows are filled."""
        return self.buffer_size if self.full else self.pos

    # Setting up

    def declare(self, **columns: Column) -> None:
        """Keep these from now on, each as the attribute of its name."""
        for name, column in columns.items():
            if getattr(self, name, None) is None:
                array = np.zeros((self.buffer_size, self.n_envs, *column.shape), column.dtype)
                if column.value is not None:
                    stored = array[: self.size()]
                    stored[:] = np.reshape(column.value([{}] * (len(stored) * self.n_envs)), stored.shape)
                setattr(self, name, array)
            elif (found := getattr(self, name).shape[2:]) != column.shape:
                raise ValueError(f"The buffer's {name} have the shape {found}, not {column.shape}.")
            self.columns[name] = column

    def configure(self, sampling: Sampling) -> None:
        """Set the window and the way of choosing. Stored data is kept."""
        n_steps, gamma, priorities, balanced = sampling
        if balanced and priorities is not None:
            raise ValueError("balanced=True and prioritized=True are two ways of sampling: choose one.")
        if n_steps < 1:
            raise ValueError(f"n_steps must be at least 1, got {n_steps}.")
        if n_steps > 1 and self.optimize_memory_usage:
            raise ValueError("n_steps > 1 cannot be combined with optimize_memory_usage=True.")
        self.n_steps, self.gamma = n_steps, gamma
        if not balanced:
            self.balance = None
        elif self.balance is None:
            self.balance, self.priorities = Balance(self.buffer_size * self.n_envs), None
            for row in range(self.size()):
                self._admit(row)
        if priorities is None:
            self.priorities = None
        elif self.priorities is None:
            self.priorities = Priorities(self.buffer_size * self.n_envs, *priorities)
            self._admit(np.arange(self.size()))
        else:
            self.priorities.eps = priorities[1]
            self.priorities.set_alpha(priorities[0])

    def keep_masks(self, n_members: int, probability: float) -> None:
        """Draw a bootstrap mask for every transition from now on, and for those stored without one."""
        if self.bootstrap_masks is not None and (found := self.bootstrap_masks.shape[-1]) != n_members:
            raise ValueError(f"The buffer's masks are for {found} members, not {n_members}.")
        draw = partial(_draw_masks, n_members, probability)
        self.declare(bootstrap_masks=Column("bootstrap_mask", bool, (n_members,), draw))
        self.mask_probability = probability

    def keep_action_masks(self, size: int) -> None:
        """A target takes the best of the actions that were allowed, so every stored step needs its mask."""
        if self.size() and not hasattr(self, "next_action_masks"):
            raise ValueError(
                "The replay buffer holds steps without action masks, so their targets would count forbidden "
                "actions. Give the log its masks, call the buffer's reset(), or set use_masking=False."
            )
        self.declare(next_action_masks=Column(NEXT_MASK, bool, (size,)))

    # Storing

    def add(
        self,
        obs: Any,
        next_obs: Any,
        action: np.ndarray,
        reward: np.ndarray,
        done: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        """Store one step of every environment. An info's ``TimeLimit.truncated`` marks a timeout."""
        # First, since a column may refuse the infos.
        row, values = self.pos, {name: x.value(infos) if x.value else 0 for name, x in self.columns.items()}
        self._write_row(obs, next_obs, action, reward, done, infos)
        for name, value in values.items():
            getattr(self, name)[row] = value
        self.n_unread += 1
        self.n_unmeasured += 1
        self._admit(row)

    def complete_newest(self, by_key: dict[Any, Tensor]) -> None:
        """Write an agent's columns into the row that was added last."""
        for name, column in self.columns.items():
            if column.key in by_key:
                getattr(self, name)[self.pos - 1] = by_key[column.key].numpy(force=True)

    def cut_windows(self, envs: Any = slice(None)) -> None:
        """Let no n-step return run past the newest step of ``envs``, whose episodes do not go on."""
        if self.size():
            newest = self.pos - 1, envs
            self.timeouts[newest] = np.maximum(self.timeouts[newest], 1 - self.dones[newest])

    def _admit(self, rows: Any) -> None:
        if self.priorities is not None:
            envs = np.arange(self.n_envs)
            self.priorities.add(np.reshape(rows, (-1, 1)) * self.n_envs + envs)
            if self.optimize_memory_usage:  # this row's observation has just been overwritten
                self.priorities.remove(self.pos * self.n_envs + envs)
        elif self.balance is not None:
            n, seen = self.n_envs, self.observations
            parts = [*(seen.values() if isinstance(seen, dict) else [seen]), self.actions]
            self.balance.add(range(rows * n, (rows + 1) * n), fingerprints([part[rows] for part in parts]))
            if self.optimize_memory_usage:
                self.balance.remove(range(self.pos * n, (self.pos + 1) * n))

    # Choosing

    def read_new_steps(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows and environments of the steps added since the last call."""
        n, self.n_unread = self.n_unread, 0
        return self.newest_steps(n)

    def newest_steps(self, n: int) -> tuple[np.ndarray, np.ndarray]:
        """The rows and environments of the steps in the ``n`` newest rows."""
        rows = np.arange(self.pos - min(n, self.size()), self.pos) % self.buffer_size
        return rows.repeat(self.n_envs), np.tile(np.arange(self.n_envs), len(rows))

    def uniform_slots(self, n: int) -> tuple[np.ndarray, np.ndarray]:
        """The rows and environments that SB3's own buffer would choose from the same random numbers."""
        if self.optimize_memory_usage and self.full:
            rows = (np.random.randint(1, self.buffer_size, n) + self.pos) % self.buffer_size
        else:
            rows = np.random.randint(0, self.size(), n)
        return rows, np.random.randint(0, self.n_envs, n) if self.n_envs > 1 else _filled(0, n)

    def draw(self, batch_size: int, beta: float = 1.0) -> Draw:
        """Choose transitions, by priority, balanced or uniformly."""
        importance = None
        if self.priorities is not None:
            slots, importance = self.priorities.sample(np.random.rand(batch_size), beta)
            rows, envs = np.divmod(slots, self.n_envs)
        elif self.balance is not None:
            rows, envs = np.divmod(self.balance.sample(np.random.rand(2, batch_size)), self.n_envs)
        else:
            rows, envs = self.uniform_slots(batch_size)
        if self.n_steps == 1:
            return single_steps(rows, envs, importance)
        rows, envs = (rows[:, None] + np.arange(self.n_steps)) % self.buffer_size, envs[:, None]
        weights, length = n_step_window(torch.from_numpy(self._has_no_successor(rows, envs)), self.gamma)
        return Draw(rows, envs, weights, length.numpy(), importance)

    def later_rows(self, rows: np.ndarray, envs: np.ndarray, n_steps: np.ndarray) -> np.ndarray:
        """The rows ``n_steps`` after these, or the last stored ones of their episodes."""
        offsets = np.arange(n_steps.max() + 1)
        ends = self._has_no_successor((rows[:, None] + offsets) % self.buffer_size, envs[:, None])
        return (rows + (ends | (offsets == n_steps[:, None])).argmax(1)) % self.buffer_size

    def _has_no_successor(self, rows: np.ndarray, envs: np.ndarray) -> np.ndarray:
        newest = rows == (self.pos - 1) % self.buffer_size
        return (self.dones[rows, envs] > 0) | (self.timeouts[rows, envs] > 0) | newest

    def update_priorities(self, draw: Draw, errors: Any) -> None:
        if self.priorities is not None:
            rows, envs = draw.first
            self.priorities.update(rows * self.n_envs + envs, errors.cpu().numpy())

    # Reading

    def batch_at(self, draw: Draw, rewards: np.ndarray | None = None) -> FlatBatch:
        """The drawn transitions, in TorchRL's layout, with the columns that a loss reads.

        ``rewards``, ``[batch, n_steps]``, take the place of the stored ones.
        """
        batch = transition_batch(self, *self.arrays_at(draw, self.normalizer, rewards))
        if draw.importance is not None:
            batch.leaves["priority_weight"] = as_tensor(draw.importance, self.device)
        for name, column in self.columns.items():
            if column.key is not None:
                values = getattr(self, name)[draw.last if column.key[0] == "next" else draw.first]
                batch.leaves[column.key] = as_tensor(values, self.device)
        return batch

    def arrays_at(self, draw: Draw, normalizer: Any, rewards: Any = None) -> tuple[Any, ...]:
        """Observations, actions, next observations, terminations, returns and any discounts."""
        slots = draw.rows if self.n_envs == 1 else draw.rows * self.n_envs + draw.envs
        first = last = slots[:, 0]
        rewards = _normalized_rewards(self.rewards.take(slots) if rewards is None else rewards, normalizer)
        discounts = None
        if draw.step_weights is not None:
            last = slots[np.arange(len(slots)), draw.length - 1]
            rewards = draw.total(torch.from_numpy(rewards[..., None]))
            discounts = n_step_discount(torch.from_numpy(draw.length[:, None]).float(), self.gamma)
        before, after = self._observations_in(first), self._observations_in(last, following=True)
        if normalizer is not None:
            before, after = normalizer.normalize_obs(before), normalizer.normalize_obs(after)
        terminated = (self.dones.take(last) > self.timeouts.take(last))[:, None]
        return before, _take(self.actions, first), after, terminated, rewards, discounts

    def longest_cut_episode(self) -> int:
        """The steps of the longest stored episode that a time limit ended, or 0."""
        longest, rows = 0, self.newest_steps(self.size())[0][:: self.n_envs]
        for done, timeout in zip(self.dones[rows].T > 0, self.timeouts[rows].T > 0, strict=True):
            ends = np.flatnonzero(done | timeout)
            longest = np.diff(ends, prepend=-1)[(done & timeout)[ends]].max(initial=longest)
        return int(longest)

    def stored_rewards(self) -> np.ndarray:
        """All rewards, as a batch would have them."""
        return self.as_sampled(self.rewards[: self.size()])

    def as_sampled(self, rewards: np.ndarray) -> np.ndarray:
        """The environment's ``rewards``, as a batch would have them."""
        return _normalized_rewards(rewards, self.normalizer)

    def observations_at(self, rows: np.ndarray, envs: np.ndarray, following: bool = False) -> Any:
        """Unnormalized observations, or those that followed them."""
        return self._observations_in(rows * self.n_envs + envs, following)

    def _observations_in(self, slots: np.ndarray, following: bool = False) -> Any:
        if following and self.optimize_memory_usage:
            return _take(self.observations, (slots + self.n_envs) % (self.buffer_size * self.n_envs))
        return _take(self.next_observations if following else self.observations, slots)


def transition_batch(
    buffer: Any, before: Any, actions: Any, after: Any, terminated: Any, rewards: Any, discounts: Any = None
) -> FlatBatch:
    """Arrays or tensors, as ``arrays_at`` gives them, in TorchRL's layout and on ``buffer``'s device."""
    shape, space, device = (len(actions),), buffer.observation_space, buffer.device
    actions, terminated = as_tensor(actions, device), as_tensor(terminated, device)
    leaves = {
        **observation_leaves(observation_tensors(before, space, shape, device)),
        "action": actions.long() if isinstance(buffer.action_space, spaces.Discrete) else actions,
        **observation_leaves(observation_tensors(after, space, shape, device), "next"),
        ("next", "reward"): as_tensor(rewards, device),
        ("next", "done"): terminated,
        ("next", "terminated"): terminated,
    }
    if discounts is not None:
        leaves[DISCOUNT_KEY] = as_tensor(discounts, device)
    return FlatBatch(leaves, shape)


def _normalized_rewards(rewards: np.ndarray, normalizer: Any) -> np.ndarray:
    return rewards if normalizer is None else normalizer.normalize_reward(rewards).astype(np.float32)


@lru_cache(16)
def _filled(value: int, size: int) -> np.ndarray:
    """Shared, so never to be written."""
    return np.full(size, value)


def _take(store: Any, slots: np.ndarray) -> Any:
    """``store[rows, envs]`` for ``slots = rows * n_envs + envs``, in a third of the time."""
    if isinstance(store, dict):
        return {key: _take(part, slots) for key, part in store.items()}
    return store.reshape(-1, *store.shape[2:]).take(slots, 0)


def _reward_observed(infos: list[dict[str, Any]]) -> list[bool]:
    return [info.get("reward_observed", True) for info in infos]


def _draw_masks(n_members: int, probability: float, infos: list[dict[str, Any]]) -> np.ndarray:
    if probability == 1:
        return np.ones((len(infos), n_members), bool)
    return bootstrap_mask((len(infos),), n_members, probability).numpy()
