"""Large matrix products for AMD's CPUs, on which MKL leaves AVX-512 unused and oneDNN is twice as fast."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from rl_plugins.learner.graph import internals

_LARGE_PRODUCT = 1_500_000  # multiplications; a smaller one does not repay oneDNN's slower call
_LONG_SUM = 48


@cache
def suit_this_cpu() -> bool:
    cpu: Any = getattr(torch.cpu, "get_capabilities", dict)()  # an older PyTorch does not say
    has_onednn = torch.backends.mkldnn.is_available() and internals.onednn_linear() is not None
    return has_onednn and "AMD" in cpu.get("cpu_name", "") and cpu.get("avx512_f", False)


class Products:
    """Takes the place of the library ``kernels`` that Inductor's code calls.

    Attributes:
        found_large: whether any product has gone to oneDNN.
    """

    def __init__(self, kernels: Any) -> None:
        self._kernels, self._linear, self.found_large = kernels, internals.onednn_linear(), False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernels, name)

    def mm(self, left: Tensor, right: Tensor, out: Tensor) -> None:
        if _is_large(left, right):
            out.copy_(self._product(left, right))
        else:
            torch.mm(left, right, out=out)

    def addmm(
        self, bias: Tensor, left: Tensor, right: Tensor, alpha: float, beta: float, out: Tensor
    ) -> None:
        if beta == 1 and _is_large(left, right):
            torch.add(bias, self._product(left, right), alpha=alpha, out=out)
        else:
            torch.addmm(bias, left, right, alpha=alpha, beta=beta, out=out)

    def bmm(self, left: Tensor, right: Tensor, out: Tensor) -> None:
        if _is_large(left, right):
            for i in range(len(out)):
                out[i] = self._product(left[i], right[i])
        else:
            torch.bmm(left, right, out=out)

    def baddbmm(
        self, bias: Tensor, left: Tensor, right: Tensor, alpha: float, beta: float, out: Tensor
    ) -> None:
        if beta == 1 and _is_large(left, right):
            for i, part in enumerate(bias.expand_as(out)):
                torch.add(part, self._product(left[i], right[i]), alpha=alpha, out=out[i])
        else:
            torch.baddbmm(bias, left, right, alpha=alpha, beta=beta, out=out)

    def _product(self, left: Tensor, right: Tensor) -> Tensor:
        self.found_large = True
        # With gaps between the weight's rows, oneDNN runs a plain loop that is a hundred times slower.
        weight = right.T if right.is_contiguous() else right.T.contiguous()
        return self._linear(left, weight)  # type: ignore[misc]


def _is_large(left: Tensor, right: Tensor) -> bool:
    rows, inner = left.shape[-2:]
    return (
        inner >= _LONG_SUM
        and rows * inner * right.shape[-1] >= _LARGE_PRODUCT
        and left.dtype is torch.float32
    )
