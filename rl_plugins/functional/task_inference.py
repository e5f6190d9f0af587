"""Beliefs about a task (Rakelly et al. 2019). Contexts are ``[*, transitions, N]``, masks lack the N."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from rl_plugins.functional.tensors import require_shape


def masked_sum(values: Tensor, mask: Tensor) -> Tensor:
    """The sum over the transitions where ``mask`` holds."""
    require_shape("mask", mask, values.shape[:-1])
    return torch.where(mask.unsqueeze(-1), values, 0).sum(-2)


def windows_and_following(mask: Tensor, n: int, turn: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each context: the mask of a run of rows, the indices of the next ``n``, and which of them exist.

    A run ends anywhere, and its length plus 1 is log-uniform. As ``turn`` counts up, the two follow a
    low-discrepancy sequence, and so take no random numbers. Padding comes last, as in the buffers.
    """
    sizes, places = mask.sum(-1, keepdim=True), torch.arange(mask.shape[-1], device=mask.device)
    index = torch.arange(sizes.numel(), device=mask.device).reshape(sizes.shape) + turn % 4096 * sizes.numel()
    end = (index * 0.7548777 % 1 * sizes).long()
    length = ((end + 2) ** (index * 0.5698403 % 1)).long() - 1
    steps = end + torch.arange(n, device=mask.device)
    inside = steps.clamp(max=mask.shape[-1] - 1)
    window = (places >= end - length) & (places < end) & mask
    return window, inside, (steps == inside) & mask.gather(-1, inside)


def gaussian_factor_sums(mean: Tensor, variance: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Σ 1/σ² and Σ μ/σ², which hold a product of Gaussians. More context adds to them."""
    require_shape("variance", variance, mean.shape)
    return masked_sum(1 / variance, mask), masked_sum(mean / variance, mask)


def gaussian_product(precision: Tensor, weighted_mean: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and variance for the two ``gaussian_factor_sums``. With no factor, they are 0 and 1."""
    require_shape("weighted_mean", weighted_mean, precision.shape)
    variance = 1 / torch.where(precision == 0, 1, precision)
    return weighted_mean * variance, variance


def kl_to_standard_normal(mean: Tensor, variance: Tensor) -> Tensor:
    """KL(N(mean, variance) ‖ N(0, I)), summed over the last dimension."""
    require_shape("variance", variance, mean.shape)
    return 0.5 * (variance + mean.square() - 1 - variance.log()).sum(-1)


def gaussian_kl(mean: Tensor, variance: Tensor, other_mean: Tensor, other_variance: Tensor) -> Tensor:
    """KL(N(mean, variance) ‖ N(other_mean, other_variance)), summed over the last dimension."""
    return kl_to_standard_normal((mean - other_mean) / other_variance.sqrt(), variance / other_variance)


def gated_recurrence(hidden: Tensor, gate_logits: Tensor, candidates: Tensor, mask: Tensor) -> Tensor:
    """The last h of h ← (1 - g) h + g · candidate, with g = sigmoid(logit), without a loop.

    This is the minimal GRU of Feng et al. (2024). Masked steps leave h as it is.
    """
    require_shape("candidates", candidates, gate_logits.shape)
    require_shape("mask", mask, candidates.shape[:-1])
    log_kept = torch.where(mask.unsqueeze(-1), logsigmoid(-gate_logits), 0)
    log_kept_later = log_kept.flip(-2).cumsum(-2).flip(-2) - log_kept
    written = masked_sum((logsigmoid(gate_logits) + log_kept_later).exp() * candidates, mask)
    return log_kept.sum(-2).exp() * hidden + written
