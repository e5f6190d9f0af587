"""Leaving out a collector's padding."""

from tensordict import TensorDictBase


def unpadded(batch: TensorDictBase) -> TensorDictBase:
    """``batch`` in one dimension, without the steps that ``("collector", "mask")`` marks as padding."""
    data = batch.reshape(-1)
    mask = data.get(("collector", "mask"), None)
    return data if mask is None else data[mask.reshape(-1)]
