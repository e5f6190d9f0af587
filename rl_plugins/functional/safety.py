"""Looking ahead for safety (Fisac et al. 2019). A margin is positive where a step is safe."""

import torch
from torch import Tensor

from rl_plugins.functional.acting import anneal, mask_scores
from rl_plugins.functional.tensors import require_shape

_DISCOUNTS, _RISING_STEPS = (0.9, 0.99), 3000


def margin_scale(limit: Tensor, least: Tensor, second_least: Tensor) -> tuple[Tensor, Tensor]:
    """The edge and the unit that make (edge - cost) / unit a margin, given the two least costs so far.

    The edge is the limit, and the least cost has the margin 1. If that cost is the limit itself, as with 0/1
    costs and a limit of 0, the edge lies halfway to the next.
    """
    excess = torch.where(second_least.isfinite(), second_least - limit, 1)
    edge = torch.where(least == limit, limit + excess / 2, limit)
    return edge, torch.where(least.isfinite(), (edge - least).abs(), 1)


def safety_discount(n_steps: int) -> float:
    """g, which rises with the data so that a critic learns the near future first."""
    first, last = _DISCOUNTS
    return 1 - anneal(1 - first, 1 - last, n_steps / _RISING_STEPS, "exponential")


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


def first_safe_or_best(safe: Tensor, values: Tensor) -> Tensor:
    """The index of the first candidate that is ``safe`` or, with none, of the first of the greatest value."""
    return torch.where(safe, torch.inf, values).argmax(-1)


def probes(margins: Tensor, widths: Tensor, safe: Tensor, mask: Tensor | None = None) -> Tensor:
    """The actions worth a risk where the ``safe`` ones have little left to teach, and so would never grow.

    They are safe by a bound half as wide, and four times as uncertain as any safe action.

    Args:
        margins: at the lower end of each action's interval.
    """
    known = torch.where(safe, widths, 0).amax(-1, keepdim=True)
    return safe_set(margins + widths / 4, 0.0, mask) & (widths > 4 * known) & safe.any(-1, keepdim=True)
