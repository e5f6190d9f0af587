"""A TorchRL replay buffer whose storage a recipe can draw from."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDict
from torchrl.data import TensorDictReplayBuffer, TensorStorage

from rl_plugins.data.sizes import check_buffer_size
from rl_plugins.data.transitions import Column, Transitions
from rl_plugins.recipes.base.run import Problem

_PUBLISHED_AT_ONCE = 2**16


class StoredTransitions(Transitions):
    """``buffer`` is the TorchRL buffer. Its storage and this object's arrays are the same memory."""

    def __init__(self, size: int, problem: Problem) -> None:
        self.observation_space, self.action_space = problem.observation_space, problem.action_space
        self.buffer_size, self.n_envs, self.device = (
            max(size // problem.n_envs, 1),
            problem.n_envs,
            problem.device,
        )
        self.pos, self.full = 0, False
        self.observations, self.next_observations = (
            self._zeros_like(self.observation_space) for _ in range(2)
        )
        is_discrete = isinstance(self.action_space, spaces.Discrete)
        self.actions = self._zeros(
            *((np.int64, 1) if is_discrete else (np.float32, spaces.flatdim(self.action_space)))
        )
        self.rewards, self.dones, self.timeouts = (
            self._zeros(np.float32),
            self._zeros(bool),
            self._zeros(bool),
        )
        self._terminated = self._zeros(bool)
        following = {
            "observation": self._flat(self.next_observations),
            "reward": self._flat(self.rewards[..., None]),
            "done": self._flat(self.dones[..., None]),
            "terminated": self._flat(self._terminated[..., None]),
        }
        self.data = TensorDict(
            observation=self._flat(self.observations),
            action=self._flat(self.actions[..., 0] if is_discrete else self.actions),
            next=following,
            batch_size=[self.buffer_size * self.n_envs],
        )
        self.buffer = TensorDictReplayBuffer(storage=TensorStorage(self.data))
        self.buffer.empty()
        self._n_unpublished = self._write_count = 0
        self.__setstate__({})

    def _zeros(self, dtype: Any, *shape: int) -> np.ndarray:
        """NumPy's zeros take memory only as they are written."""
        return np.zeros((self.buffer_size, self.n_envs, *shape), dtype)

    def _zeros_like(self, space: Any) -> Any:
        if isinstance(space, spaces.Dict):
            return {key: self._zeros_like(part) for key, part in space.items()}
        return self._zeros(space.dtype, *space.shape)

    def _flat(self, array: Any) -> Any:
        if isinstance(array, dict):
            return {key: self._flat(part) for key, part in array.items()}
        return torch.from_numpy(array).flatten(0, 1)

    def declare(self, **columns: Column) -> None:
        for name, column in columns.items():
            if name not in self.columns and column.shape:
                size = math.prod(column.shape) * np.dtype(column.dtype).itemsize
                check_buffer_size(self.buffer_size * self.n_envs, size, size, f", for its {name} alone,")
        super().declare(**columns)
        for name, column in columns.items():
            self.data.set(column.key or name, self._flat(getattr(self, name)))

    def _write_row(self, *step: Any) -> None:
        observation, following, action, reward, done, infos = step
        for store, value in (
            (self.observations, observation),
            (self.next_observations, following),
            (self.actions, action),
        ):
            _write(store, self.pos, value)
        timeouts = np.array([info.get("TimeLimit.truncated", False) for info in infos], bool)
        self.rewards[self.pos], self.dones[self.pos] = reward, done
        self.timeouts[self.pos], self._terminated[self.pos] = timeouts, done & ~timeouts
        self.pos, self._n_unpublished = (self.pos + 1) % self.buffer_size, self._n_unpublished + 1
        self.full |= self.pos == 0

    def publish(self) -> None:
        """Have the TorchRL buffer count the new rows, which lie in its storage already."""
        self.require_unedited()
        start, n = self.pos - self._n_unpublished, self._n_unpublished
        slots = torch.arange(start * self.n_envs, (start + n) * self.n_envs) % len(self.data)
        for part in slots.split(min(_PUBLISHED_AT_ONCE, len(self.data))) if n else ():
            self.buffer.extend(self.data.select(("next", "reward"))[part])
        self._n_unpublished, self._write_count = 0, self.buffer.write_count

    def require_unedited(self) -> None:
        if self.buffer.write_count != self._write_count:
            raise RuntimeError(
                "recipe.buffer was extended or emptied, and so no longer holds what the recipe stored. Build "
                "the recipe again, and add steps by learn_from(batch) or learn_offline(data, 0)."
            )

    def state_dict(self) -> dict[str, Any]:
        """The filled rows alone."""
        self.publish()
        n = self.size()
        return {
            "data": self.data[: n * self.n_envs].clone().to_dict(),
            "timeouts": torch.from_numpy(self.timeouts[:n].copy()),
            "writer": self.buffer.writer.state_dict(),
            "counts": {name: getattr(self, name) for name in ("pos", "full", "n_unread", "n_unmeasured")},
            "priorities": self.priorities and _as_tensors(self.priorities.state_dict()),
            "balance": self.balance and _as_tensors(self.balance.state_dict()),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        n = len(state["timeouts"])
        if n > self.buffer_size or (state["counts"]["full"] and n != self.buffer_size):
            raise ValueError(
                f"The saved buffer is of another buffer_size than {self.buffer_size * self.n_envs}."
            )
        self.buffer.empty()
        if n:
            self.buffer.extend(TensorDict(state["data"], [n * self.n_envs]))
        self.buffer.writer.load_state_dict(state["writer"])
        self._n_unpublished, self._write_count = 0, self.buffer.write_count
        self.timeouts[:n] = state["timeouts"].numpy()
        vars(self).update(state["counts"])
        for name in ("priorities", "balance"):
            if (part := getattr(self, name)) is not None:
                part.load_state_dict(
                    {k: x.numpy() if torch.is_tensor(x) else x for k, x in state[name].items()}
                )


def _write(store: Any, row: int, value: Any) -> None:
    if isinstance(store, dict):
        for key, part in store.items():
            _write(part, row, value[key])
    else:
        store[row] = np.reshape(value, store.shape[1:])


def _as_tensors(state: dict[str, Any]) -> dict[str, Any]:
    return {name: torch.tensor(x) if isinstance(x, np.ndarray) else x for name, x in state.items()}
