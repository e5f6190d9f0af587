"""Gaussian-process regression from a fixed-size summary of the data.

Each observation is a row ``[w, 1, y]`` that says y = wᵀu + noise, where u is the function at m inducing
points. For an input that is itself an inducing point, w is one-hot and nothing is approximated. The summary
is the triangular factor of all those rows, ``[m + 2, m + 2]``. It keeps every sum of products that the
posterior and the marginal likelihood need, and it depends on neither the noise nor the rewards' scale.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Evidence(NamedTuple):
    """The data as m readings z = R u + noise, in standardized rewards, and what no u can explain."""

    design: Tensor
    readings: Tensor
    leftover: Tensor
    n_observations: float
    reward_mean: Tensor
    reward_std: Tensor
    is_constant: bool


def triangular_summary(rows: Tensor) -> Tensor:
    """The square factor T with TᵀT = rowsᵀrows."""
    factor = torch.linalg.qr(rows, mode="r").R
    return torch.nn.functional.pad(factor, (0, 0, 0, rows.shape[1] - len(factor)))


def is_negligible(std: Any, mean: Any) -> Any:
    """Whether a spread is only rounding error."""
    return std <= 1e-9 * abs(mean) + 1e-300


def standardized_evidence(summary: Tensor) -> Evidence:
    """Split a summary, after centring and scaling its rewards. A constant other than 0 is its own scale."""
    ones, rewards = summary[:, -2], summary[:, -1]
    count = ones.square().sum()
    mean = ones @ rewards / count
    centred = rewards - mean * ones
    std = centred.norm() / count.sqrt()
    is_constant = bool(is_negligible(std, mean))
    std = mean.abs().where(mean != 0, 1) if is_constant else std
    centred = centred / std
    leftover = centred[-2:].square().sum()
    return Evidence(summary[:-2, :-2], centred[:-2], leftover, float(count), mean, std, is_constant)


def _whiten(evidence: Evidence, kernel: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """U with UUᵀ the readings' covariance, and U⁻¹z. U is upper triangular like R, and so is U⁻¹R."""
    design = evidence.design
    covariance = design @ kernel @ design.T
    covariance.diagonal().add_(noise)
    factor = torch.linalg.cholesky(covariance.flip(0, 1)).flip(0, 1)
    return factor, torch.linalg.solve_triangular(factor, evidence.readings.unsqueeze(-1), upper=True)


def log_marginal_likelihood(evidence: Evidence, kernel: Tensor, noise: Tensor) -> Tensor:
    """log p(y) of all the standardized rewards, given the inducing points' ``kernel`` matrix."""
    factor, whitened = _whiten(evidence, kernel, noise)
    misfit = whitened.square().sum() + evidence.leftover / noise
    volume = 2 * factor.diagonal().log().sum() + (evidence.n_observations - len(kernel)) * noise.log()
    return -0.5 * (misfit + volume + evidence.n_observations * math.log(2 * math.pi))


def posterior_factors(evidence: Evidence, kernel: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """a and a triangular B: with k = k(inducing, x), the mean is aᵀk and the variance k(x, x) - ‖Bk‖²."""
    factor, whitened = _whiten(evidence, kernel, noise)
    reduction = torch.linalg.solve_triangular(factor, evidence.design, upper=True)
    return (reduction.T @ whitened).squeeze(-1), reduction


def lack_of_fit(evidence: Evidence, kernel: Tensor, weights: Tensor, reduction: Tensor) -> Tensor:
    """The mean square by which the posterior (a, B) misses the rewards, beyond what noise explains.

    Only repeated inputs measure the noise without the kernel's help; with too few, this is 0.
    """
    m, n = len(kernel), evidence.n_observations
    if n < 2 * m:
        return kernel.new_zeros(())
    residual = (evidence.readings - evidence.design @ (kernel @ weights)).square().sum()
    free = m - (reduction @ kernel * reduction).sum()  # the readings that the fit has not used up
    return (residual - free * evidence.leftover / (n - m)).clamp_min(0) / n


def posterior_step(
    reduction: Tensor, explained: Tensor, weights: Tensor, covariance: Tensor, errors: Tensor
) -> tuple[Tensor, Tensor]:
    """What new rewards add to a, and the rows that they add to B: a Kalman update.

    Args:
        reduction: B.
        explained: Bk at their inputs, ``[m, new]``.
        weights: those that interpolate them from the inducing points, ``[m, new]``.
        covariance: their prior covariance, with the noise.
        errors: the rewards less the present mean.
    """
    factor = torch.linalg.cholesky(covariance - explained.T @ explained)
    news = torch.cat([weights.T - explained.T @ reduction, errors.unsqueeze(-1)], -1)
    whitened = torch.linalg.solve_triangular(factor, news, upper=False)
    return whitened[:, -1] @ whitened[:, :-1], whitened[:, :-1]
