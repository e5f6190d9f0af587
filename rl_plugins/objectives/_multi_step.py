"""Reading the transitions that TorchRL's ``MultiStepTransform`` stores."""

import warnings
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from rl_plugins.functional.returns import n_step_discount

_ADVICE = (
    "By default TorchRL's multi-step transforms keep the first step's 'terminated', so the target bootstraps "
    "from terminal states. Use MultiStepTransform(..., done_keys=['done']) or rl_plugins.data.NStep."
)


def multi_step_discount(steps: Tensor, ended: Tensor, gamma: Any) -> Tensor:
    """γⁿ for windows of ``steps``, which ``ended`` says reach the end of an episode.

    Only an episode's end makes a window shorter than the others, so a short one that has not ended has lost
    its flags. In a graph its discount is NaN, and the learner runs the loss again to say why.
    """
    lost = (steps < steps.amax()) & ~ended
    require_end_flags(steps, ended, lost)
    return torch.where(lost, torch.nan, n_step_discount(steps, gamma))


def require_end_flags(steps: Tensor, ended: Tensor, lost: Tensor) -> None:
    """This reads tensors, so a tracer leaves it out."""
    if torch.compiler.is_compiling():
        return
    if has_torch_function((steps,)):
        handle_torch_function(require_end_flags, (steps,), steps, ended, lost)
    elif lost.any():
        raise ValueError(f"An n-step transition stops early, but is not terminated or truncated. {_ADVICE}")
    elif steps.amax() == 2 and not (ended & (steps == 2)).any():  # the only short windows are single steps
        problem = "Two-step transitions do not show whose end flags they hold"
        warnings.warn(f"{problem}. {_ADVICE} If you already do, ignore this.", stacklevel=2)
