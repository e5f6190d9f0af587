"""What the buffers by task and by trial share: checking transitions, and saving as TorchRL's buffers do."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDictBase

from rl_plugins._util.files import atomic_write
from rl_plugins._util.formats import FORMAT_VERSION, require_known_format
from rl_plugins.data.finite import require_finite
from rl_plugins.data.task_store import TaskStore

_FILE = "buffer.pt"


class TaskBuffer:
    """The base of ``TaskReplayBuffer`` and ``TrialReplayBuffer``."""

    def __init__(self, keys: Sequence[NestedKey] | None, transitions: TaskStore) -> None:
        self.keys = None if keys is None else list(keys)
        self.transitions = transitions

    def __len__(self) -> int:
        return int(self.transitions.sizes.sum())

    def episode_lengths(self) -> list[int]:
        """Those of the stored episodes. One that was cut short counts as part of the next."""
        if not (steps := self.transitions.state_dict()["transitions"]):
            return []
        return np.diff(np.flatnonzero(steps["next"]["done"]), prepend=-1).tolist()

    def state_dict(self) -> dict[str, Any]:
        """Everything stored, as tensors and plain data."""
        return {"format_version": FORMAT_VERSION, **self._state()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Replace what is stored. If the state does not fit, nothing changes."""
        require_known_format("This buffer", state_dict["format_version"])
        self._restore(state_dict)

    def dumps(self, path: str | os.PathLike[str]) -> None:
        """Save into the folder ``path``. If this is cut short, what was saved there before is still whole."""
        with atomic_write(Path(path) / _FILE) as file:
            torch.save(self.state_dict(), file)

    def loads(self, path: str | os.PathLike[str]) -> None:
        """Restore what ``dumps`` saved."""
        self.load_state_dict(torch.load(Path(path) / _FILE, weights_only=True))

    # TorchRL's other names. With ``dump`` too, its Checkpoint would no longer read the checkpoints that it
    # wrote through ``state_dict``.
    save, load = dumps, loads

    def _state(self) -> dict[str, Any]:
        raise NotImplementedError

    def _restore(self, state: dict[str, Any]) -> None:
        raise NotImplementedError

    def _checked_steps(self, data: TensorDictBase) -> TensorDictBase:
        """The entries to keep of ``data``, which has one dimension."""
        data = (data if self.keys is None else data.select(*self.keys)).detach()
        data.names = None
        self.transitions.check(data)
        require_finite(data)
        return data


def require_positive(**sizes: int) -> None:
    for name, size in sizes.items():
        if size < 1:
            raise ValueError(f"{name} must be at least 1, got {size}.")


def uniform_below(limits: np.ndarray, n: int) -> np.ndarray:
    """For each of ``limits`` ``[T, 1]``, ``n`` uniform integers below it, from torch's generator."""
    return (torch.rand(len(limits), n, dtype=torch.float64, device="cpu").numpy() * limits).astype(np.int64)
