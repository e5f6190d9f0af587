"""Which points a GP keeps when it has more than its capacity, and factorizations that torch lacks."""

import torch
from scipy.linalg.lapack import dpstrf, dtpqrt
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
    factor, pivots, rank, _ = dpstrf(scaled, tol=_EXPLAINED * scaled.diagonal().max())
    n = min(rank, capacity)
    order = torch.from_numpy(pivots - 1).to(kernel.device, torch.long)
    rows = torch.from_numpy(factor[:n]).to(kernel) / scale[order]
    return order[:n], order[n:], torch.linalg.solve_triangular(rows[:, :n], rows[:, n:], upper=True).T


def with_rows(upper: Tensor, rows: Tensor) -> Tensor:
    """The triangular T with TᵀT = upperᵀupper + rowsᵀrows, far quicker than a QR factorization of both."""
    factor = dtpqrt(0, min(len(upper), 16), upper.cpu().numpy(), rows.cpu().numpy())[0]
    return torch.from_numpy(factor).to(upper)
