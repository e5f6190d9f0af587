"""Prioritized and balanced replay for TorchRL's buffers."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey
from torch import Tensor
from torchrl import data

from rl_plugins._util.devices import widest_float
from rl_plugins._util.files import atomic_write
from rl_plugins._util.plain import plain_arguments
from rl_plugins.data.balance import Balance, fingerprints
from rl_plugins.data.priorities import Priorities


class PrioritizedSampler(data.PrioritizedSampler):
    """Samples ∝ (|δ| + ε)^α, and needs no C++ extension.

    It subclasses TorchRL's sampler only because buffers recognize a prioritized sampler by that type.
    Weights come back under ``priority_weight``, divided by the batch's largest. Anneal ``beta`` by
    assigning to it, or with ``torchrl.data.replay_buffers.scheduler.LinearScheduler``.

    Examples:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
        >>> buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(100), sampler=PrioritizedSampler(100))
        >>> _ = buffer.extend(TensorDict(x=torch.arange(10), batch_size=[10]))
        >>> batch = buffer.sample(4).set("td_error", torch.rand(4))
        >>> buffer.update_tensordict_priority(batch)
    """

    @plain_arguments
    def __init__(
        self,
        max_capacity: int,
        alpha: float = 0.6,
        beta: float = 0.4,
        eps: float = 1e-6,
        reduction: str = "max",
    ) -> None:
        self.priorities = Priorities(max_capacity, alpha, eps)
        self.beta = beta
        self.reduction = reduction

    def __repr__(self) -> str:
        return f"PrioritizedSampler({self.max_size}, alpha={self.alpha}, beta={self.beta})"

    @property
    def max_size(self) -> int:
        return self.priorities.capacity

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    @property
    def alpha(self) -> float:
        return self.priorities.alpha

    @alpha.setter
    def alpha(self, value: float) -> None:
        self.priorities.set_alpha(float(value))

    @property
    def default_priority(self) -> float:
        return self.priorities.max_error

    def sample(self, storage: data.Storage, batch_size: int) -> tuple[Any, dict[str, Tensor]]:
        slots, weights = self.priorities.sample(_uniform(self._rng, batch_size), self.beta)
        return _index(slots, storage), {"priority_weight": torch.from_numpy(weights)}

    def add(self, index: Any) -> None:
        """Nothing to do: the writer calls ``mark_update``, which knows the storage's shape."""

    extend = add

    def mark_update(self, index: Any, *, storage: data.Storage | None = None) -> None:
        slots = _slots(index, storage)
        self.priorities.add(slots[slots >= 0])

    def update_priority(self, index: Any, priority: Any, *, storage: data.Storage | None = None) -> None:
        slots = _slots(index, storage)
        errors = np.array(torch.as_tensor(priority).flatten().tolist())  # float64 only on the host
        written = slots >= 0  # some writers report a rejected item as -1
        self.priorities.update(slots[written], errors[written] if len(errors) == len(slots) else errors)

    def state_dict(self) -> dict[str, Any]:
        state = self.priorities.state_dict()
        return {**state, "errors": torch.from_numpy(state["errors"]), "beta": float(self.beta)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.priorities.load_state_dict({**state_dict, "errors": state_dict["errors"].cpu().numpy()})
        self.beta = state_dict["beta"]

    def dumps(self, path: str | Path) -> None:
        with atomic_write(Path(path) / "priorities.pt") as file:
            torch.save(self.state_dict(), file)

    def loads(self, path: str | Path) -> None:
        self.load_state_dict(torch.load(Path(path) / "priorities.pt", weights_only=True))

    def _empty(self) -> None:
        self.priorities = Priorities(self.max_size, self.alpha, self.priorities.eps)


class BalancedSampler(data.replay_buffers.Sampler):
    """Samples every distinct observation and action equally often, however often it was stored.

    Rare steps are then learned as fast as common ones. What follows a step keeps its distribution, so a
    one-step target needs no importance weights. If no step repeats exactly, this is uniform sampling.

    Args:
        keys: a list of the entries in which two steps must be equal, each with all its leaves. By default,
            ``observation`` and ``action``.

    Examples:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
        >>> buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(100), sampler=BalancedSampler(100))
        >>> steps = TensorDict(observation=torch.zeros(100), action=torch.arange(100) == 0, batch_size=[100])
        >>> _ = buffer.extend(steps)
        >>> round(buffer.sample(10_000)["action"].float().mean().item(), 1)
        0.5
    """

    @plain_arguments
    def __init__(self, max_capacity: int, keys: list[NestedKey] | None = None) -> None:
        keys = ["observation", "action"] if keys is None else keys
        if not isinstance(keys, list) or not keys:
            raise ValueError(f"keys must be a list of entries, as in ['observation'], got {keys!r}.")
        self.balance, self.keys = Balance(max_capacity), list(keys)

    def sample(self, storage: data.Storage, batch_size: int) -> tuple[Any, dict[str, Tensor]]:
        if self.balance.n_slots < len(storage):  # it was given to a buffer that held data already
            self._require_room(len(storage))
            self._admit(self.balance.missing(len(storage)), storage)
        return _index(self.balance.sample(_uniform(self._rng, 2, batch_size)), storage), {}

    def mark_update(self, index: Any, *, storage: data.Storage | None = None) -> None:
        assert storage is not None
        slots = _slots(index, storage)
        if len(slots := slots[slots >= 0]):
            self._require_room(slots.max() + 1)
            self._admit(slots, storage)

    def _require_room(self, n: int) -> None:
        if n > self.balance.capacity:
            raise IndexError(f"The storage holds more than this sampler's capacity, {self.balance.capacity}.")

    def _admit(self, slots: np.ndarray, storage: data.Storage) -> None:
        found = storage.get(_index(slots, storage))
        steps: Any = torch.stack(found) if isinstance(found, list) else found
        leaves = steps.select(*self.keys).contiguous().values(True, True, sort=True)
        parts = [leaf.reshape(len(slots), -1).view(torch.uint8).numpy(force=True) for leaf in leaves]
        self.balance.add(slots.tolist(), fingerprints(parts))

    def state_dict(self) -> dict[str, Any]:
        return {name: torch.as_tensor(x) for name, x in self.balance.state_dict().items()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.balance.load_state_dict({**state_dict, "capacity": int(state_dict["capacity"])})

    def dumps(self, path: str | Path) -> None:
        with atomic_write(Path(path) / "balance.pt") as file:
            torch.save(self.state_dict(), file)

    def loads(self, path: str | Path) -> None:
        self.load_state_dict(torch.load(Path(path) / "balance.pt", weights_only=True))

    def _empty(self) -> None:
        self.balance = Balance(self.balance.capacity)


def _uniform(generator: torch.Generator | None, *shape: int) -> np.ndarray:
    device = torch.device("cpu") if generator is None else generator.device
    return torch.rand(shape, dtype=widest_float(device), generator=generator, device=device).cpu().numpy()


def _index(slots: np.ndarray, storage: data.Storage) -> Any:
    """The inverse of ``_slots``."""
    flat = torch.from_numpy(slots)
    return flat if storage.ndim == 1 else torch.unravel_index(flat, storage.shape)


def _slots(index: Any, storage: data.Storage | None) -> np.ndarray:
    """Flat positions, from the coordinates that a storage of several dimensions uses."""
    index = torch.as_tensor(torch.stack(index, -1) if isinstance(index, tuple) else index).cpu().numpy()
    if storage is None or storage.ndim == 1:
        return index.reshape(-1)
    row_shape = tuple(storage.shape[1:])
    if index.ndim < 2:  # whole rows
        return (index.reshape(-1, 1) * np.prod(row_shape) + np.arange(np.prod(row_shape))).reshape(-1)
    return index.reshape(-1, storage.ndim) @ np.cumprod((1, *row_shape[::-1]))[::-1]
