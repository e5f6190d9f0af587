"""Checking that n-step transitions suit a loss, whichever transform stored them.

A graph cannot raise. There a misfit makes the loss NaN, and the learner runs the loss again to say why.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from rl_plugins.functional.acting import require_all
from rl_plugins.functional.returns import n_step_discount

MULTI_STEP_DISCOUNT_KEY = "gamma"  # where TorchRL's transforms store γⁿ
_ROUNDING = 1e-5
_OTHER_GAMMA = (
    "The batch's n-step returns were summed with another gamma than the loss has. Give the transform and "
    "the loss's make_value_estimator() the same gamma."
)
_LOST_FLAGS = (
    "By default TorchRL's multi-step transforms keep the first step's 'terminated', so the target bootstraps "
    "from terminal states."
)


def is_discount_of(discount: Tensor, steps: Tensor, gamma: Any) -> Tensor:
    """Where ``discount`` is ``gamma`` to the power ``steps``, to rounding error."""
    return (discount - n_step_discount(steps, gamma)).abs() <= _ROUNDING


def has_same_gamma(discount: Tensor, steps: Tensor, gamma: Any, valid: Tensor | None) -> Tensor:
    """Which transitions were stored with ``gamma``. Raises unless all the ``valid`` ones were."""
    fits = is_discount_of(discount, steps, gamma)
    fits = fits if valid is None else fits | ~valid
    require_all(fits, _OTHER_GAMMA)
    return fits


def has_end_flags(steps: Tensor, ended: Tensor) -> Tensor:
    """Which of a TorchRL transform's windows can be trusted to say where they ``ended``. Raises unless all.

    Only an episode's end makes a window shorter than the others, so a short one that has not ended has lost
    its flags. With two steps the only short windows are single steps, which cannot show the loss.
    """
    longest = steps.amax()
    lost = ((steps < longest) | (longest == 2)) & ~ended
    require_end_flags(longest, lost)
    return ~lost


def require_end_flags(longest: Tensor, lost: Tensor) -> None:
    """This reads tensors, so a tracer leaves it out."""
    if torch.compiler.is_compiling():
        return
    if has_torch_function((lost,)):
        handle_torch_function(require_end_flags, (lost,), longest, lost)
    elif lost.any() and longest == 2:
        raise ValueError(
            f"{_LOST_FLAGS} Two-step transitions do not show whether that happened, so store them with "
            "rl_plugins.data.NStep."
        )
    elif lost.any():
        raise ValueError(
            f"An n-step transition stops early, but is not terminated or truncated. {_LOST_FLAGS} Use "
            "MultiStepTransform(..., done_keys=['done']) or rl_plugins.data.NStep."
        )
