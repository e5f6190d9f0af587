"""Orthogonal initialization, as policy-gradient methods use it."""

from collections.abc import Sequence
from typing import TypeVar

from torch import nn
from torchrl.modules import MLP

Module = TypeVar("Module", bound=nn.Module)
_HIDDEN_GAIN = 2**0.5


def orthogonal(module: Module, gain: float = _HIDDEN_GAIN) -> Module:
    """``module``, with orthogonal weights and zero biases in its dense and convolutional layers."""
    for layer in module.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            nn.init.orthogonal_(layer.weight, gain)
            nn.init.zeros_(layer.bias)  # type: ignore[arg-type]
    return module


def orthogonal_mlp(
    in_features: int, out_features: int, hidden: Sequence[int], activation: type[nn.Module], last_gain: float
) -> nn.Sequential:
    layers = list(MLP(in_features, out_features, num_cells=list(hidden), activation_class=activation))
    return nn.Sequential(*(orthogonal(x, last_gain if x is layers[-1] else _HIDDEN_GAIN) for x in layers))
