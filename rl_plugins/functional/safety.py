"""Looking ahead for safety (Fisac et al. 2019). A margin is positive where a step is safe."""

import torch
from torch import Tensor

from rl_plugins.functional.acting import mask_scores
from rl_plugins.functional.tensors import require_shape


def safety_target(margin: Tensor, next_value: Tensor, terminated: Tensor, discount: Tensor | float) -> Tensor:
    """The worst margin to come: (1 - g)·m + g·min(m, ``next_value``), and m where the episode terminated."""
    require_shape("next_value", next_value, margin.shape)
    require_shape("terminated", terminated, margin.shape)
    worst = torch.where(terminated, margin, torch.minimum(margin, next_value))
    return margin + discount * (worst - margin)


def safety_values(values: Tensor, margins: Tensor) -> Tensor:
    """The least of the members' ``[*, members, actions]`` values, capped by the ``[*, actions]`` margins.

    Both correct the optimism that a maximum over actions has about those never tried.
    """
    require_shape("margins", margins, (*values.shape[:-2], values.shape[-1]))
    return torch.minimum(values.amin(-2), margins)


def safe_set(values: Tensor, reserve: Tensor | float, mask: Tensor | None = None) -> Tensor:
    """The valid actions whose value reaches ``reserve``. There may be none."""
    return values >= reserve if mask is None else mask & (values >= reserve)


def best_actions(scores: Tensor, mask: Tensor | None = None) -> Tensor:
    """The valid actions with the greatest score."""
    return safe_set(scores, mask_scores(scores, mask).amax(-1, keepdim=True), mask)


def safe_or_best(safe: Tensor, scores: Tensor, mask: Tensor | None = None) -> Tensor:
    """``safe`` or, in a state where that is empty, the valid actions with the greatest score."""
    return safe | (best_actions(scores, mask) & ~safe.any(-1, keepdim=True))  # ONNX has no boolean where


def probes(margins: Tensor, widths: Tensor, safe: Tensor, mask: Tensor | None = None) -> Tensor:
    """The actions worth a risk where the ``safe`` ones have little left to teach, and so would never grow.

    They are safe by a bound half as wide, and four times as uncertain as any safe action.

    Args:
        margins: at the lower end of each action's interval.
    """
    known = torch.where(safe, widths, 0).amax(-1, keepdim=True)
    return safe_set(margins + widths / 4, 0.0, mask) & (widths > 4 * known) & safe.any(-1, keepdim=True)
