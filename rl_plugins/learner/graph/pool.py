"""Keep the small tensors that a compiled graph makes on the CPU from one call to the next."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from rl_plugins.learner.graph.internals import GeneratedCode
from rl_plugins.learner.graph.products import Products, suit_this_cpu

_LARGEST_KEPT = 2**17  # bytes; for a larger tensor, allocating is cheap beside the work on it


def pooled(
    code: GeneratedCode, example: list[Tensor], constant: Sequence[Tensor], n_scratch: int
) -> Callable[[list[Tensor]], Sequence[Tensor]]:
    """``code``, reusing the buffers and views of one run on ``example``. A small update makes hundreds.

    The code has no branches, so every call asks for the same tensors in the same order. The first
    ``n_scratch`` outputs are overwritten by the next call; the others are the caller's to keep.

    Args:
        constant: the inputs that are the same objects in every call.
    """
    products = Products(code.kernels)
    kept = _worth_keeping(code, products if suit_this_cpu() else code.kernels, example, constant, n_scratch)
    new, new_view, following = code.allocate, code.view, iter(kept).__next__

    def allocate(size: Any, stride: Any, dtype: Any) -> Tensor:
        return new(size, stride, dtype) if (tensor := following()) is None else tensor

    def view(base: Tensor, size: Any, stride: Any, offset: int = 0) -> Tensor:
        return new_view(base, size, stride, offset) if (tensor := following()) is None else tensor

    function = code.using(allocate, view, products if products.found_large else code.kernels)

    def call(inputs: list[Tensor]) -> Sequence[Tensor]:
        nonlocal following
        following = iter(kept).__next__
        return function(inputs)

    return call


def _worth_keeping(
    code: GeneratedCode, kernels: Any, example: list[Tensor], constant: Sequence[Tensor], n_scratch: int
) -> list[Tensor | None]:
    made: list[tuple[Tensor, Tensor | None]] = []

    def allocate(size: Any, stride: Any, dtype: Any) -> Tensor:
        made.append((code.allocate(size, stride, dtype), None))
        return made[-1][0]

    def view(base: Tensor, size: Any, stride: Any, offset: int = 0) -> Tensor:
        made.append((code.view(base, size, stride, offset), base))
        return made[-1][0]

    outputs = code.using(allocate, view, kernels)(list(example))
    given_away = {_address(tensor) for tensor in outputs[n_scratch:]}
    lasting, kept = set(map(id, constant)), []
    for tensor, base in made:
        stays = tensor.nbytes <= _LARGEST_KEPT if base is None else id(base) in lasting
        keep = stays and _address(tensor) not in given_away
        kept.append(tensor if keep else None)
        if keep:
            lasting.add(id(tensor))
    return kept


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
