"""What differs between devices."""

from collections.abc import Sequence
from typing import Any

import torch


def widest_float(device: torch.device) -> torch.dtype:
    """float64, except on Apple's MPS, which has none."""
    return torch.float32 if device.type == "mps" else torch.float64


def read_scalars(tensors: Sequence[Any]) -> list[float]:
    """From a GPU, in one transfer."""
    if not tensors or getattr(tensors[0], "is_cpu", True):
        return [float(tensor) for tensor in tensors]
    return torch.stack([torch.as_tensor(tensor).reshape(()).to(tensors[0]) for tensor in tensors]).tolist()
