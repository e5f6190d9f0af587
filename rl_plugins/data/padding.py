"""Leaving out a collector's padding."""

import torch
from tensordict import TensorDictBase


def unpadded(batch: TensorDictBase) -> TensorDictBase:
    """``batch`` in one dimension, without the steps that ``("collector", "mask")`` marks as padding."""
    data = batch.reshape(-1)
    mask = data.get(("collector", "mask"), None)
    return data if mask is None else data[mask.reshape(-1)]


def real_steps(batch: TensorDictBase) -> torch.Tensor:
    """Which of ``batch``'s steps are not padding, in its shape."""
    mask = batch.get(("collector", "mask"), None)
    return (
        torch.ones(batch.shape, dtype=torch.bool, device=batch.device)
        if mask is None
        else mask.reshape(batch.shape)
    )
