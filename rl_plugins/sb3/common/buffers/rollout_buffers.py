"""SB3's rollout buffers, with true next observations and declared columns."""

from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from tensordict import TensorDictBase
from torch import Tensor

from rl_plugins._util.batch import FlatBatch
from rl_plugins._util.library_code import is_untouched
from rl_plugins._util.tensors import as_array, as_tensor, observation_leaves, observation_tensors
from rl_plugins.data.rollouts import Rollout
from rl_plugins.data.transitions import Column


class Step(NamedTuple):
    """One step of every environment. ``state`` is the agent's before it, or None at the very start."""

    observation: Any
    episode_starts: np.ndarray
    state: tuple[np.ndarray, ...] | None
    actions: np.ndarray
    columns: dict[str, Any]
    following: Any
    rewards: np.ndarray
    dones: np.ndarray
    infos: list[dict[str, Any]]


class TransitionBuffer(RolloutBuffer):
    """Keeps whole transitions and ``columns``, for a loss that computes values and returns itself."""

    def __init__(self, *args: Any, columns: dict[str, Column], **kwargs: Any) -> None:
        self.columns = columns
        super().__init__(*args, **kwargs)

    def reset(self) -> None:
        super().reset()
        shape = (self.buffer_size, self.n_envs)
        for name, column in self.columns.items():
            setattr(self, name, np.zeros((*shape, *column.shape), column.dtype))
        self.dones, self.terminated = np.zeros((2, *shape), bool)
        observations: Any = self.observations
        self.next_observations: Any = (
            {key: np.zeros_like(part) for key, part in observations.items()}
            if isinstance(observations, dict)
            else np.zeros_like(observations)
        )

    def add_step(self, step: Step) -> None:
        """Store ``step``, whose ``columns`` are by the names of this buffer's."""
        row, infos = self.pos, step.infos
        for name, column in self.columns.items():
            getattr(self, name)[row] = step.columns[name] if column.value is None else column.value(infos)
        self.rewards[row], self.dones[row] = step.rewards, step.dones
        self.episode_starts[row] = step.episode_starts
        write_at(self.observations, row, step.observation)
        write_at(self.actions, row, step.actions)
        write_at(self.next_observations, row, step.following)
        for env in np.flatnonzero(self.dones[row]):
            self.terminated[row, env] = not infos[env].get("TimeLimit.truncated", False)
            if not self.terminated[row, env]:
                write_at(self.next_observations, (row, env), infos[env]["terminal_observation"])
        self.pos += 1
        self.full = self.pos == self.buffer_size

    def as_batch(self) -> FlatBatch:
        """The rollout, ``[time, env]``."""
        shape, space, device = (self.buffer_size, self.n_envs), self.observation_space, self.device
        arrays: dict[Any, Any] = {
            **observation_leaves(observation_tensors(self.observations, space, shape, device)),
            "action": self.actions[..., 0]
            if isinstance(self.action_space, spaces.Discrete)
            else self.actions,
            **{column.key: getattr(self, name) for name, column in self.columns.items() if column.key},
            "is_init": self.episode_starts > 0,
            **observation_leaves(observation_tensors(self.next_observations, space, shape, device), "next"),
            ("next", "reward"): self.rewards,
            ("next", "done"): self.dones,
            ("next", "terminated"): self.terminated,
        }
        leaves = {key: as_tensor(array, device) for key, array in arrays.items()}
        return FlatBatch(leaves, shape, ("time", None))

    def keep_estimates(self, rollout: TensorDictBase) -> None:
        """Fill SB3's usual arrays from a rollout to which the loss has added advantages."""
        self.values, self.returns, self.advantages, self.log_probs = (
            rollout[key].reshape(rollout.shape).cpu().numpy()
            for key in ("state_value", "value_target", "advantage", "action_log_prob")
        )


class DictTransitionBuffer(TransitionBuffer, DictRolloutBuffer):
    """For Dict observations."""


class TransitionRollout(Rollout):
    """What a ``TransitionBuffer`` holds so far, as a recipe's rollout."""

    has_advantages = False

    def __init__(self, buffer: TransitionBuffer) -> None:
        self.buffer = buffer

    def steps(self) -> FlatBatch:
        steps, n = self.buffer.as_batch(), self.buffer.size()
        if self.buffer.full:
            return steps
        return FlatBatch({key: x[:n] for key, x in steps.leaves.items()}, (n, steps.shape[1]), steps.names)

    def with_advantages(self, steps: TensorDictBase) -> Rollout:
        self.buffer.keep_estimates(steps)
        return super().with_advantages(steps)


def is_plain(buffer: RolloutBuffer) -> bool:
    """Whether ``buffer`` is SB3's own, whose arrays may be written and sliced directly."""
    return is_untouched(buffer, RolloutBuffer)


def add_to(buffer: RolloutBuffer, step: Step, values: Tensor, log_probs: Tensor) -> None:
    """``buffer.add``, without the copies that SB3's own makes first."""
    if not is_plain(buffer):
        return buffer.add(
            step.observation, step.actions, step.rewards, step.episode_starts, values, log_probs
        )
    row = buffer.pos
    buffer.observations[row].flat, buffer.actions[row].flat = step.observation, step.actions
    buffer.values[row].flat, buffer.log_probs[row].flat = as_array(values), as_array(log_probs)
    buffer.rewards[row], buffer.episode_starts[row] = step.rewards, step.episode_starts
    buffer.pos, buffer.full = row + 1, row + 1 == buffer.buffer_size


def write_at(store: Any, index: Any, observation: Any) -> None:
    if isinstance(store, dict):
        for key, part in store.items():
            write_at(part, index, observation[key])
    else:
        value = np.reshape(observation, store[index].shape)
        # Undoing VecNormalize leaves whole numbers a little off.
        store[index] = np.rint(value) if value.dtype.kind == "f" != store.dtype.kind else value
