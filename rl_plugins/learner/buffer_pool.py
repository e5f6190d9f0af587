"""Keep the small tensors that a compiled graph makes on the CPU from one call to the next."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from rl_plugins._torch_internals import GeneratedCode

_LARGEST_KEPT = 2**17  # bytes; for a larger tensor, allocating is cheap beside the work on it


class PooledCode:
    """``code``, reusing its first call's buffers and views. A small update makes hundreds of them.

    The code has no branches, so every call asks for the same tensors in the same order. The first
    ``n_scratch`` outputs are overwritten by the next call; the others are the caller's to keep.

    Args:
        constant: the inputs that are the same objects in every call.
    """

    def __init__(self, code: GeneratedCode, constant: Sequence[Tensor], n_scratch: int) -> None:
        self._code, self._constant, self._n_scratch = code, constant, n_scratch
        self._run: Callable[[list[Tensor]], Sequence[Tensor]] = self._first_call

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        return self._run(list(inputs))

    def _first_call(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        made: list[tuple[Tensor, Tensor | None]] = []

        def allocate(*arguments: Any) -> Tensor:
            made.append((self._code.allocate(*arguments), None))
            return made[-1][0]

        def view(base: Tensor, *arguments: Any) -> Tensor:
            made.append((self._code.view(base, *arguments), base))
            return made[-1][0]

        outputs = self._code.using(allocate, view)(inputs)
        given_away = {_address(tensor) for tensor in outputs[self._n_scratch :]}
        lasting, kept = set(map(id, self._constant)), []
        for tensor, base in made:
            stays = tensor.nbytes <= _LARGEST_KEPT if base is None else id(base) in lasting
            keep = stays and _address(tensor) not in given_away
            kept.append(tensor if keep else None)
            if keep:
                lasting.add(id(tensor))
        self._run = self._code.reusing(kept)
        return outputs


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
