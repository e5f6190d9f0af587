"""A TorchRL replay buffer whose storage a recipe can draw from."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDict
from torchrl.data import TensorDictReplayBuffer, TensorStorage

from rl_plugins._memory import require_memory
from rl_plugins.data.transitions import Column, Transitions
from rl_plugins.recipes.base.run import Problem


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
        require_memory(size * spaces.flatdim(self.action_space), f"A replay buffer of buffer_size={size}")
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
        following = {
            "observation": self._flat(self.next_observations),
            "reward": self._flat(self.rewards[..., None]),
            "done": self._flat(self.dones[..., None]),
            "terminated": self._flat(self._zeros(bool, 1)),
        }
        self.data = TensorDict(
            observation=self._flat(self.observations),
            action=self._flat(self.actions[..., 0] if is_discrete else self.actions),
            next=following,
            batch_size=[self.buffer_size * self.n_envs],
        )
        self.buffer = TensorDictReplayBuffer(storage=TensorStorage(self.data))
        self.buffer.empty()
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
        super().declare(**columns)
        for name, column in columns.items():
            self.data.set(column.key or name, self._flat(getattr(self, name)))

    def _write_row(self, *step: Any) -> None:
        observation, following, action, reward, done, infos = step
        timeouts, n = np.array([info.get("TimeLimit.truncated", False) for info in infos], bool), self.n_envs
        outcome = {"reward": reward.astype(np.float32), "done": done, "terminated": done & ~timeouts}
        row = TensorDict(
            observation=observation,
            action=action.reshape(n, *self.data["action"].shape[1:]),
            next={"observation": following, **{key: x.reshape(n, 1) for key, x in outcome.items()}},
            batch_size=[n],
        )
        self.buffer.extend(row.apply(lambda new, old: new.to(old.dtype), self.data[:n]))
        self.timeouts[self.pos] = timeouts
        self.pos = (self.pos + 1) % self.buffer_size
        self.full |= self.pos == 0

    def state_dict(self) -> dict[str, Any]:
        """The filled rows alone."""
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
        self.timeouts[:n] = state["timeouts"].numpy()
        vars(self).update(state["counts"])
        for name in ("priorities", "balance"):
            if (part := getattr(self, name)) is not None:
                part.load_state_dict(
                    {k: x.numpy() if torch.is_tensor(x) else x for k, x in state[name].items()}
                )


def _as_tensors(state: dict[str, Any]) -> dict[str, Any]:
    return {name: torch.tensor(x) if isinstance(x, np.ndarray) else x for name, x in state.items()}
