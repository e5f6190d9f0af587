"""What an update returns, or raises."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


class NonFiniteError(FloatingPointError):
    """A loss or gradient was NaN or infinite. The update was not applied."""


@dataclass
class UpdateResult:
    """The outcome of one update.

    Attributes:
        loss: the sum of the loss terms: a float, or a tensor after ``update(batch, wait=False)``.
        outputs: everything that the loss returned, detached.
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
            **{name: float(value.cpu().double().mean()) for name, value in self.outputs.items()},
            "loss": float(self.loss),
            "grad_norm": norm,
            "grad_max": float(flat.abs().max()),
            "grad_rms": norm / math.sqrt(len(flat)),
        }

    def non_finite_error(self) -> NonFiniteError:
        """The error that names what is not finite."""
        terms = [name for name, value in self.outputs.items() if is_loss(name) and not value.isfinite().all()]
        cause = f"The loss is not finite in {terms}" if terms else "The gradient is not finite"
        return NonFiniteError(
            f"{cause}, so weights and optimizer state were left as they were. "
            "Check the batch for NaN or inf, or lower the learning rate."
        )


def is_loss(name: str) -> bool:
    """Whether an output of a loss module is a term to minimize."""
    return name.startswith("loss")
