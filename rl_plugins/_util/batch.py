"""A batch as plain tensors."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor


class FlatBatch(NamedTuple):
    """A TensorDict's leaves, batch size and dimension names. Far cheaper to build, and all a graph needs."""

    leaves: dict[NestedKey, Tensor]
    shape: tuple[int, ...]
    names: tuple[str | None, ...] | None = None

    @classmethod
    def of(cls, batch: "Batch") -> "FlatBatch":
        if isinstance(batch, FlatBatch):
            return batch
        leaves = {key: value for key, value in batch.items(True, True) if isinstance(value, Tensor)}
        return cls(leaves, tuple(batch.batch_size), tuple(batch.names))

    def form(self) -> Hashable:
        """Everything but the values."""
        leaves = tuple([(key, x.shape, x.dtype, x.device) for key, x in self.leaves.items()])
        return leaves, self.shape, self.names if any(self.names or ()) else None


Batch: TypeAlias = TensorDictBase | FlatBatch


def as_tensordict(batch: Batch) -> TensorDictBase:
    """A new TensorDict on the same tensors."""
    if not isinstance(batch, FlatBatch):
        return batch.clone(False)
    tree: dict[str, Any] = {}
    for key, leaf in batch.leaves.items():
        *groups, name = (key,) if isinstance(key, str) else key
        branch = tree
        for group in groups:
            branch = branch.setdefault(group, {})
        branch[name] = leaf
    return TensorDict(tree, batch.shape, names=batch.names)


def with_leaves(batch: Batch, leaves: Sequence[Tensor]) -> TensorDictBase:
    """A new TensorDict like ``batch``, that holds ``leaves`` in the order of ``FlatBatch.of``."""
    result = as_tensordict(batch)
    for key, leaf in zip(FlatBatch.of(batch).leaves, leaves, strict=True):
        result.set(key, leaf)
    return result
