"""Minimization that survives a numerically impossible trial point."""

import contextlib
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def minimize(
    objective: Callable[[], Tensor],
    parameters: Sequence[Tensor],
    starts: Sequence[Sequence[Tensor]],
    iterations: int,
) -> None:
    """Run L-BFGS from each start, and leave ``parameters`` at the best point evaluated."""
    best_value, best = math.inf, [parameter.detach().clone() for parameter in parameters]

    def evaluate() -> Tensor:
        nonlocal best_value, best
        value = objective()
        if not value.isfinite():
            raise FloatingPointError
        for parameter, gradient in zip(
            parameters, torch.autograd.grad(value, parameters, materialize_grads=True), strict=True
        ):
            parameter.grad = gradient.contiguous()
        if value.item() < best_value:
            best_value, best = value.item(), [parameter.detach().clone() for parameter in parameters]
        return value.detach()

    def assign(values: Sequence[Tensor]) -> None:
        for parameter, value in zip(parameters, values, strict=True):
            parameter.detach().copy_(value)
            parameter.grad = None

    try:
        for start in starts:
            assign(start)
            search = torch.optim.LBFGS(
                parameters, max_iter=iterations, tolerance_change=1e-5, line_search_fn="strong_wolfe"
            )
            # A line search can overshoot to where a matrix is singular; that ends this start only.
            with contextlib.suppress(torch.linalg.LinAlgError, FloatingPointError):
                search.step(evaluate)
    finally:
        assign(best)
