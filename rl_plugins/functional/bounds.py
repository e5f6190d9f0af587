"""Bounds on rewards and on Q, and what can be derived from them."""

import torch
from torch import Tensor

from rl_plugins.functional.acting import mask_scores, masked_argmax, random_choice
from rl_plugins.functional.returns import discounted_sum
from rl_plugins.functional.safety import probes, safe_set
from rl_plugins.functional.tensors import require_shape

BOUNDS = ("lower", "middle", "upper")
DEFAULT_BETA = 2.0  # the bounds' half-width in standard deviations


def require_beta(beta: float) -> float:
    """``beta``, if it can be a number of standard deviations."""
    if not 0 <= beta < float("inf"):
        raise ValueError(
            f"beta is the bounds' half-width in standard deviations: use a finite value ≥ 0, not {beta}. "
            "For caution, act on the lower bound."
        )
    return beta


def reward_interval(mean: Tensor, std: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    """μ - βσ and μ + βσ."""
    require_shape("std", std, mean.shape)
    half_width = require_beta(beta) * std
    return mean - half_width, mean + half_width


def bounded_rewards(mean: Tensor, std: Tensor, beta: float, reward: Tensor, observed: Tensor) -> Tensor:
    """``[*, 3]``: μ - βσ, the reward (μ where it was not observed), and μ + βσ."""
    require_shape("reward", reward, mean.shape)
    require_shape("observed", observed, mean.shape)
    lower, upper = reward_interval(mean, std, beta)
    return torch.stack([lower, torch.where(observed, reward, mean), upper], -1)


def split_bounds(values: Tensor) -> Tensor:
    """``[*, 3 * members, actions]`` as ``[*, 3, members, actions]``: lower, middle and upper heads."""
    if values.ndim < 2 or values.shape[-2] % len(BOUNDS):
        raise ValueError(f"Bounded values must be [*, 3 * members, actions], got {tuple(values.shape)}.")
    return values.unflatten(-2, (len(BOUNDS), -1))


def select_bound(values: Tensor, bound: str) -> Tensor:
    """One bound's heads of ``[*, 3 * members, actions]``, as ``[*, members, actions]``."""
    return split_bounds(values).select(-3, BOUNDS.index(bound))


def head_rewards(bounds: Tensor, step_weights: Tensor | None, n_members: int) -> Tensor:
    """``bounded_rewards`` as each head's reward, ``[*, 3 * members]``. With ``step_weights``, n-step sums."""
    total = bounds if step_weights is None else discounted_sum(bounds, step_weights)
    return total if n_members == 1 else total.repeat_interleave(n_members, -1)


def q_bounds(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """(lower, middle, upper) from ``[*, 3 * members, actions]``, averaged over members.

    Heads trained apart can cross, so lower and upper are the least and the greatest of the three.
    """
    heads = split_bounds(values).mean(-2)
    return heads.amin(-2), heads[..., 1, :], heads.amax(-2)


def safe_action(
    values: Tensor,
    reward_lower: Tensor,
    reward_upper: Tensor,
    threshold: float | Tensor,
    epsilon: float | Tensor = 1.0,
    mask: Tensor | None = None,
    *,
    probe: bool = False,
) -> Tensor:
    """Choose among actions whose lower reward bound reaches ``threshold`` (after Turchetta et al. 2016).

    With probability ``epsilon`` take the widest reward interval, otherwise the highest value. If no action
    is safe, take the highest lower bound. Ties are broken at random unless ``epsilon`` is 0.
    With ``probe``, an exploring step may take an action that is only probably safe, to end a stall.
    """
    require_shape("reward_lower", reward_lower, values.shape)
    require_shape("reward_upper", reward_upper, values.shape)
    lower = mask_scores(reward_lower, mask)
    safe = safe_set(lower, threshold, mask)
    exploring = bool(epsilon > 0)
    if exploring:
        explore = torch.rand((*values.shape[:-1], 1), device=values.device) < epsilon
        values = torch.where(explore, widths := reward_upper - reward_lower, values)
        if probe:
            safe = safe | (explore & probes(lower - threshold, widths, safe, mask))
    scores = torch.where(safe.any(-1, keepdim=True), mask_scores(values, safe), lower)
    return random_choice(scores == scores.amax(-1, keepdim=True)) if exploring else masked_argmax(scores)


def action_probability_bounds(lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
    """The least and greatest probability that a softmax over Q in [lower, upper] gives each action.

    The greatest is e^U(a) / (e^U(a) + Σ_{b≠a} e^L(b)); the least swaps U and L.
    """
    require_shape("upper", upper, lower.shape)
    own = torch.eye(lower.shape[-1], dtype=torch.bool, device=lower.device)

    def probability(mine: Tensor, others: Tensor) -> Tensor:
        return torch.where(own, mine.unsqueeze(-2), others.unsqueeze(-2)).softmax(-1).diagonal(0, -2, -1)

    return probability(lower, upper), probability(upper, lower)
