"""Which points a GP keeps when it has more than its capacity."""

import torch
from scipy.linalg.lapack import dpstrf
from torch import Tensor

_EXPLAINED = 1e-8  # the share of the largest variance below which a point adds nothing


@torch.no_grad()
def select_inducing(kernel: Tensor, preference: Tensor, capacity: int) -> tuple[Tensor, Tensor, Tensor]:
    """Up to ``capacity`` points, the others, and the weights ``[others, chosen]`` that interpolate those.

    Greedily takes the point whose unexplained variance, times its ``preference``, is largest. That is the
    order of a pivoted Cholesky factorization, which torch lacks.
    """
    scale = preference.sqrt()
    scaled = (kernel * scale * scale[:, None]).cpu().numpy()
    # The lower form, of columns that are contiguous, takes less than half the time.
    factor, pivots, rank, _ = dpstrf(scaled.T, tol=_EXPLAINED * scaled.diagonal().max(), lower=True)
    n = min(rank, capacity)
    order = torch.from_numpy(pivots - 1).to(kernel.device, torch.long)
    rows = torch.from_numpy(factor.T[:n]).to(kernel) / scale[order]
    return order[:n], order[n:], torch.linalg.solve_triangular(rows[:, :n], rows[:, n:], upper=True).T
