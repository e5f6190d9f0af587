"""Making room for more options in a network that has been trained."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer


@torch.no_grad()
def insert_rows(
    owner: nn.Module, name: str, at: int, make_rows: Callable[[Tensor], Tensor], optimizer: Optimizer
) -> None:
    """Replace a parameter or buffer by a longer one. The optimizer starts afresh on it."""
    old = getattr(owner, name)
    new: Any = torch.cat([old[:at], make_rows(old).to(old), old[at:]])
    if isinstance(old, nn.Parameter):
        new = nn.Parameter(new, old.requires_grad)
        optimizer.state.pop(old, None)
        for group in optimizer.param_groups:
            group["params"] = [new if parameter is old else parameter for parameter in group["params"]]
    setattr(owner, name, new)


def grow_layer(layer: Any, at: int, make_rows: Callable[[Tensor], Tensor], optimizer: Optimizer) -> None:
    """More outputs for a linear layer, from index ``at``."""
    for name, _ in [*layer.named_parameters(), *layer.named_buffers()]:
        insert_rows(layer, name, at, make_rows, optimizer)
    layer.out_features = len(next(layer.parameters()))


def mean_of(rows: slice, n: int) -> Callable[[Tensor], Tensor]:
    """New values start at the mean of some that may always be chosen, so no greedy choice changes."""
    return lambda tensor: tensor[rows].mean(0).expand(n, *tensor.shape[1:])


def filled(value: float, n: int) -> Callable[[Tensor], Tensor]:
    return lambda tensor: tensor.new_full((n, *tensor.shape[1:]), value)
