"""The reward GP's default kernel, and quick evaluation of kernels of its form."""

from contextlib import nullcontext
from typing import Any, NamedTuple

import gpytorch
import torch
from gpytorch.constraints import Interval
from gpytorch.kernels import Kernel, RBFKernel, ScaleKernel
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rl_plugins.modules.gp.linear_algebra import Array, exp_, product, squared_norms, stacked


def default_kernel(input_dim: int) -> Kernel:
    """An RBF kernel with a length scale per input, bounded so that a few early rewards cannot collapse it.

    Standardized points lie about √(2d) apart. From length scales much below that, all covariances and their
    gradients vanish, and the fit never starts.
    """
    start = input_dim**0.5
    rbf = RBFKernel(
        ard_num_dims=input_dim, lengthscale_constraint=Interval(0.05, 50 * start, initial_value=start)
    )
    return ScaleKernel(rbf, outputscale_constraint=Interval(0.05, 50.0, initial_value=1.0))


class _Branchless(TorchFunctionMode):
    """An exported graph cannot take GPyTorch's shortcut for equal inputs, or cdist's for few rows."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.cdist:
            return torch.linalg.vector_norm(args[0].unsqueeze(-2) - args[1].unsqueeze(-3), dim=-1)
        return func is not torch.equal and func(*args, **(kwargs or {}))


def covariance(kernel: Kernel, x1: Tensor, x2: Tensor, diag: bool = False) -> Tensor:
    """The kernel between every row of ``x1`` and every row of ``x2`` or, with ``diag``, row by row."""
    branches = _Branchless() if torch.compiler.is_exporting() else nullcontext()
    with gpytorch.settings.lazily_evaluate_kernels(False), branches:
        return kernel(x1, x2, diag=diag).to_dense()


def is_scaled_rbf(kernel: Kernel) -> bool:
    return (
        type(kernel) is ScaleKernel
        and type(base := kernel.base_kernel) is RBFKernel
        and kernel.active_dims is None
        and base.active_dims is None
    )


def rbf_settings(kernel: Kernel) -> tuple[Any, ...]:
    """Differs after an edit of a scaled RBF kernel. GPyTorch's setters leave no other trace."""
    base = kernel.base_kernel
    constraints = kernel.raw_outputscale_constraint, base.raw_lengthscale_constraint
    return kernel.raw_outputscale.tolist(), base.raw_lengthscale.tolist(), *constraints


class RBFBasis(NamedTuple):
    """A scaled RBF kernel around fixed points, with all that does not depend on the query worked out."""

    centre: Array
    stretch: Array
    points: Array
    variance: Array

    @classmethod
    def around(cls, points: Tensor, kernel: Kernel, centre: Tensor, spread: Tensor) -> "RBFBasis":
        """For raw ``points``, and a kernel over ``(points - centre) / spread``."""
        stretch, variance = 1 / (spread * kernel.base_kernel.lengthscale), kernel.outputscale
        points = (points - centre) * stretch
        # Two more columns, so that one product gives the whole exponent.
        offsets = (variance.log() - 0.5 * squared_norms(points.T)).unsqueeze(-1)
        return cls(
            centre, stretch, torch.cat([points, offsets, torch.full_like(offsets, -0.5)], -1), variance
        )

    def covariance(self, x: Array) -> Array:
        """``[points, rows of x]``."""
        columns = ((x - self.centre) * self.stretch).T
        norms = squared_norms(columns)[None]
        return exp_(product(self.points, stacked(columns, 0 * norms + 1, norms)))
