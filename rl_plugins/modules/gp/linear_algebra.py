"""Products and factorizations for the reward GP that torch lacks, or is slow at."""

from typing import Any

import numpy as np
import torch
from scipy.linalg.lapack import dtpqrt
from torch import Tensor

# A tensor or a NumPy array. On a few rows NumPy is quicker, since each call costs less.
Array = Any

# OpenBLAS leaves a product with fewer multiplications to one thread; more threads would fight with torch's.
_SMALL_PRODUCT = 2**19 - 1


def product(left: Array, right: Array, is_upper: bool = False) -> Array:
    """``left @ right``. NumPy works in bands of rows, and skips the zeros of an upper-triangular left."""
    if isinstance(left, Tensor):
        return left @ right
    result, row = np.empty((len(left), right.shape[1])), 0
    while row < len(left):
        first = row if is_upper else 0
        band = max(_SMALL_PRODUCT // max(right[first:].size, 1) // 4 * 4, 1)  # its kernels take four rows
        np.matmul(left[row : row + band, first:], right[first:], out=result[row : row + band])
        row += band
    return result


def exp_(x: Array) -> Array:
    torch.as_tensor(x).exp_()  # in an array's own memory, three times as fast as NumPy
    return x


def squared_norms(columns: Array) -> Array:
    return columns.square().sum(0) if isinstance(columns, Tensor) else np.einsum("ij,ij->j", columns, columns)


def stacked(*parts: Array) -> Array:
    return torch.cat(parts) if isinstance(parts[0], Tensor) else np.concatenate(parts)


def with_rows(upper: Tensor, rows: Tensor) -> Tensor:
    """The triangular T with TᵀT = upperᵀupper + rowsᵀrows, far quicker than a QR factorization of both."""
    factor = dtpqrt(0, min(len(upper), 16), upper.cpu().numpy(), rows.cpu().numpy())[0]
    return torch.from_numpy(factor).to(upper)
