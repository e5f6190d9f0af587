"""What an update returns, or raises."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Weights = tuple[tuple[str, float], ...]  # pairs, since they are part of a graph's key


class NonFiniteError(FloatingPointError):
    """A loss or gradient was NaN or infinite. The update was not applied."""


@dataclass
class UpdateResult:
    """The outcome of one update.

    Attributes:
        loss: the weighted sum of the loss terms: a float, or a tensor after ``update(batch, wait=False)``.
        outputs: everything that the loss returned, detached and unweighted.
        priority: what the loss wrote under its priority key, if anything.
        gradients: the gradients before clipping.
    """

    loss: Any
    outputs: dict[str, Tensor]
    priority: Tensor | None
    gradients: list[Tensor]

    def diagnostics(self) -> dict[str, float]:
        """The mean of each output, and the gradient's norm, max and RMS. Computed only when called."""
        flat = torch.cat([gradient.flatten() for gradient in self.gradients])
        norm = float(flat.norm())
        return {
            **{name: _mean(value) for name, value in self.outputs.items()},
            "loss": float(self.loss),
            "grad_norm": norm,
            "grad_max": float(flat.abs().max()),
            "grad_rms": norm / math.sqrt(len(flat)),
        }

    def non_finite_error(self, weights: Weights = ()) -> NonFiniteError:
        """The error that names what is not finite, among the terms that ``weights`` leave in."""
        terms = [
            name for name in trained_terms(self.outputs, weights) if not self.outputs[name].isfinite().all()
        ]
        cause = f"The loss is not finite in {terms}" if terms else "The gradient is not finite"
        return NonFiniteError(
            f"{cause}, so weights and optimizer state were left as they were. "
            "Check the batch for NaN or inf, or lower the learning rate."
        )


def is_loss(name: str) -> bool:
    """Whether an output of a loss module is a term to minimize."""
    return name.startswith("loss")


def trained_terms(names: Collection[str], weights: Weights) -> dict[str, float]:
    """The weight of each output that counts. By default that is 1 for those that ``is_loss``."""
    given = dict(weights)
    if unknown := [name for name in given if name not in names]:
        raise ValueError(f"loss_weights names {unknown}, but the loss returned {sorted(names)}.")
    return {name: weight for name in names if (weight := given.get(name, float(is_loss(name))))}


def _mean(value: Tensor) -> float:
    """Summed on the host, since not every device has float64."""
    return sum(value.flatten().tolist()) / value.numel() if value.numel() else math.nan
