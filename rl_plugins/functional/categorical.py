"""Returns as distributions on evenly spaced atoms (Bellemare, Dabney and Munos 2017)."""

import torch
from torch import Tensor

from rl_plugins.functional.tensors import require_shape


def atoms_like(logits: Tensor, bound: float) -> Tensor:
    """As many atoms from -``bound`` to ``bound`` as ``logits`` has in its last dimension."""
    return torch.linspace(-bound, bound, logits.shape[-1], dtype=logits.dtype, device=logits.device)


def categorical_mean(logits: Tensor, bound: float) -> Tensor:
    """The mean, ``[*]``, of the distribution that ``logits`` ``[*, atoms]`` give."""
    return (logits.softmax(-1) * atoms_like(logits, bound)).sum(-1)


def categorical_projection(probabilities: Tensor, values: Tensor, bound: float) -> Tensor:
    """Share each of ``probabilities`` ``[*, atoms]``, at ``values``, between the two nearest atoms.

    That keeps the mass and, for values within ±``bound``, the mean. Others count as the nearer end.
    """
    require_shape("values", values, probabilities.shape)
    last = values.shape[-1] - 1
    position = (values.clamp(-bound, bound) + bound) * (last / (2 * bound))
    below = position.nan_to_num().floor().clamp(max=last - 1)  # a NaN spoils the mass, and not the index
    upper_share, index = probabilities * (position - below), below.long()
    projected = torch.zeros_like(probabilities).scatter_add(-1, index, probabilities - upper_share)
    return projected.scatter_add(-1, index + 1, upper_share)
