"""Keep the small tensors that a compiled graph makes on the CPU from one call to the next."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from rl_plugins.learner.graph.internals import GeneratedCode
from rl_plugins.learner.graph.products import Products, suit_this_cpu

_LARGEST_KEPT = 2**17  # bytes; for a larger tensor, allocating is cheap beside the work on it


class Pool:
    """The buffers and views of one run of ``code`` on ``example``. A small update makes hundreds.

    The code has no branches, so every call asks for the same tensors in the same order. The first
    ``n_scratch`` outputs are overwritten by the next call; the others are the caller's to keep.

    Args:
        constant: the inputs that are the same objects in every call.

    Attributes:
        kept: for each tensor that the code makes, in order, the one to reuse or None.
        scratch: for each of the first outputs, the tensor that it always is or None.
        kernels: the matrix products for the code to call.
    """

    def __init__(
        self, code: GeneratedCode, example: list[Tensor], constant: Sequence[Tensor], n_scratch: int
    ) -> None:
        products = Products(code.kernels)
        made, outputs = _run(code, products if suit_this_cpu() else code.kernels, example)
        self.kernels = products if products.found_large else code.kernels
        given_away = {_address(tensor) for tensor in outputs[n_scratch:]}
        lasting = set(map(id, constant))
        for tensor, base in made:
            stays = tensor.nbytes <= _LARGEST_KEPT if base is None else id(base) in lasting
            if stays and _address(tensor) not in given_away:
                lasting.add(id(tensor))
        self.kept = [tensor if id(tensor) in lasting else None for tensor, _ in made]
        self.scratch = [tensor if id(tensor) in lasting else None for tensor in outputs[:n_scratch]]


def _run(
    code: GeneratedCode, kernels: Any, example: list[Tensor]
) -> tuple[list[tuple[Tensor, Tensor | None]], Sequence[Tensor]]:
    """Each tensor that the code makes, with the one that it is a view of; and the outputs."""
    made: list[tuple[Tensor, Tensor | None]] = []

    def allocate(size: Any, stride: Any, dtype: Any) -> Tensor:
        made.append((code.allocate(size, stride, dtype), None))
        return made[-1][0]

    def view(base: Tensor, size: Any, stride: Any, offset: int = 0) -> Tensor:
        made.append((code.view(base, size, stride, offset), base))
        return made[-1][0]

    return made, code.using(allocate, view, kernels)(list(example))


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
