"""PPO (Schulman et al. 2017) and actor-critic. Each tensor holds one number per transition."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributions import Distribution, Normal, kl_divergence

from rl_plugins.functional.tensors import masked_reduce, require_shape


def clipped_objective(ratio: Tensor, advantage: Tensor, epsilon: float | Tensor) -> Tensor:
    """min(ρ A, clip(ρ, 1 - ε, 1 + ε) A), to be maximized."""
    require_shape("advantage", advantage, ratio.shape)
    clipped = ratio.clamp(1 - epsilon, 1 + epsilon)  # type: ignore[arg-type]
    return torch.minimum(advantage * ratio, advantage * clipped)


def clipped_value(value: Tensor, old_value: Tensor, limit: float | Tensor) -> Tensor:
    """``value``, kept within ``limit`` of ``old_value``."""
    require_shape("old_value", old_value, value.shape)
    return old_value + (value - old_value).clamp(-limit, limit)  # type: ignore[arg-type]


def approximate_kl(log_ratio: Tensor) -> Tensor:
    """ρ - 1 - log ρ, for ρ = new / old. It is never negative, and its mean under old is KL(old‖new)."""
    return log_ratio.expm1() - log_ratio


def standardize(values: Tensor, mask: Tensor | None = None) -> Tensor:
    """Zero mean and unit sample deviation where ``mask`` holds. A lone entry is left as it is."""
    if mask is None:
        return (values - values.mean()) / (values.std() + 1e-8) if values.numel() > 1 else values
    count, centred = mask.sum(), values - masked_reduce(values, mask)
    variance = masked_reduce(centred.square(), mask, "sum") / (count - 1).clamp_min(1)
    return torch.where(count > 1, centred / (variance.sqrt() + 1e-8), values)


def categorical_entropy(log_probs: Tensor, probs: Tensor | None = None) -> Tensor:
    """-Σ π log π. An impossible action has log π = -inf, and 0 · -inf must count as 0."""
    probs = log_probs.exp() if probs is None else probs
    return -(probs * log_probs.masked_fill(probs == 0, 0)).sum(-1)


def joint(values: Tensor, shape: Sequence[int]) -> Tensor:
    """Log-probabilities, entropies or divergences of an action's independent parts, summed to ``shape``."""
    if values.shape[: len(shape)] != tuple(shape):
        raise ValueError(
            f"The policy's batch shape {tuple(values.shape)} must start with the critic's, {tuple(shape)}."
        )
    return values if values.ndim == len(shape) else values.flatten(len(shape)).sum(-1)


def policy_statistics(
    old: Sequence[Distribution], new: Sequence[Distribution], mask: Tensor
) -> dict[str, float]:
    """The exact KL(old‖new) and, for a Gaussian, the mean variance and the RMS and max of its mean.

    ``old`` and ``new`` list the action's independent parts. Only states where ``mask`` holds count.
    A squashed distribution is described before the squashing, which does not change the KL.
    """
    old, new = [_unwrapped(part) for part in old], [_unwrapped(part) for part in new]
    parts = [joint(kl_divergence(*pair), mask.shape) for pair in zip(old, new, strict=True)]
    found = {"kl": masked_reduce(torch.stack(parts).sum(0), mask)}
    if gaussians := [part for part in new if isinstance(part, Normal) and mask.any()]:
        mean = torch.cat([part.mean[mask].flatten() for part in gaussians])
        found["policy_variance"] = torch.cat([part.variance[mask].flatten() for part in gaussians]).mean()
        found["policy_mean_rms"], found["policy_mean_max"] = mean.square().mean().sqrt(), mean.abs().max()
    return {name: float(value.detach()) for name, value in found.items()}


def _unwrapped(distribution: Distribution) -> Distribution:
    while hasattr(distribution, "base_dist"):
        distribution = distribution.base_dist
    return distribution
