"""Indexing and reductions that refuse to broadcast."""

from collections.abc import Sequence

import torch
from torch import Tensor


def require_shape(name: object, tensor: Tensor, *allowed: Sequence[int]) -> None:
    """Raise, naming the tensor, unless it has one of the ``allowed`` shapes."""
    for shape in allowed:
        if tensor.shape == tuple(shape):
            return
    expected = " or ".join(str(tuple(shape)) for shape in allowed)
    raise ValueError(f"{name!r} has shape {tuple(tensor.shape)}; expected {expected}.")


def pick(values: Tensor, index: Tensor) -> Tensor:
    """From ``values`` ``[*, N]``, the entries at ``index`` ``[*]``."""
    require_shape("index", index, values.shape[:-1])
    return values.gather(-1, index.unsqueeze(-1)).squeeze(-1)


def pick_row(values: Tensor, index: Tensor) -> Tensor:
    """From ``values`` ``[*, N, M]``, the rows at ``index`` ``[*]``."""
    require_shape("index", index, values.shape[:-2])
    return values.gather(-2, index[..., None, None].expand(*index.shape, 1, values.shape[-1])).squeeze(-2)


def masked_reduce(values: Tensor, mask: Tensor | None = None, reduction: str = "mean") -> Tensor:
    """The mean or sum of the entries where ``mask`` holds. ``"none"`` zeroes the others."""
    if mask is not None:
        require_shape("mask", mask, values.shape)
        values = torch.where(mask, values, 0)
    if reduction == "none":
        return values
    if reduction == "sum":
        return values.sum()
    if reduction == "mean":
        return values.mean() if mask is None else values.sum() / mask.sum().clamp_min(1)
    raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}.")
