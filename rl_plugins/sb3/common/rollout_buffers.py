"""SB3's rollout buffers, with true next observations and declared columns."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from tensordict import TensorDict
from torch import Tensor

from rl_plugins._stock import is_untouched
from rl_plugins._util.batch import FlatBatch
from rl_plugins._util.tensors import as_array, as_tensor, observation_leaves, observation_tensors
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

    def keep_estimates(self, rollout: TensorDict) -> None:
        """Fill SB3's usual arrays from a rollout to which the loss has added advantages."""
        self.values, self.returns, self.advantages, self.log_probs = (
            rollout[key].reshape(rollout.shape).cpu().numpy()
            for key in ("state_value", "value_target", "advantage", "action_log_prob")
        )


class DictTransitionBuffer(TransitionBuffer, DictRolloutBuffer):
    """For Dict observations."""


def sequences(rollout: FlatBatch, size: int | None, length: int) -> Iterator[FlatBatch]:
    """One epoch over a ``[time, env]`` rollout, in minibatches ``[time, sequence]`` of ``size`` steps.

    They are made of runs of ``length`` steps, cut at new places in each epoch. Their entry ``continues``
    marks each step that follows the one above it within an episode.
    """
    n_steps, n_envs = rollout.shape
    total = n_steps * n_envs
    size = size or total
    length = min(length, size, n_steps)
    order = torch.arange(total).roll(int(torch.randint(length, ())) if length < n_steps else 0)
    runs = order.split(length)
    order = torch.cat([runs[i] for i in torch.randperm(len(runs)).tolist()])
    for chosen in order.to(rollout.leaves["is_init"].device).split(size):
        n = len(chosen)
        rows = chosen.reshape(-1, next(k for k in range(min(length, n), n + 1) if n % k == 0)).T.contiguous()
        time, env = rows % n_steps, rows // n_steps
        leaves = {key: leaf[time, env] for key, leaf in rollout.leaves.items()}
        leaves["continues"] = (rows == rows.roll(1, 0) + 1) & (time > 0) & ~leaves["is_init"]
        yield FlatBatch(leaves, tuple(rows.shape))


def add_to(buffer: RolloutBuffer, step: Step, values: Tensor, log_probs: Tensor) -> None:
    """``buffer.add``, without the copies that SB3's own makes first: a tenth of PPO's time."""
    if not is_untouched(buffer, RolloutBuffer):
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
