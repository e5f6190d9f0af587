"""Keep the small tensors that a compiled graph makes on the CPU from one call to the next."""

import ast
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from rl_plugins.learner.graph.internals import GeneratedCode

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
    tree, inliner = ast.parse(code.source), _Inliner(_worth_keeping(code, example, constant, n_scratch))
    inliner.visit(tree)
    if inliner.n_calls != len(inliner.tensors):
        raise RuntimeError("Inductor's code allocates in a loop or a branch")
    return code.variant(tree, inliner.names)


class _Inliner(ast.NodeTransformer):
    """Puts each tensor in the place of the call that made it. A call whose tensor is None stays."""

    def __init__(self, tensors: list[Tensor | None]) -> None:
        self.tensors, self.n_calls, self.names = dict(enumerate(tensors)), 0, dict[str, Tensor]()

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)  # its arguments are evaluated first
        if getattr(node.func, "id", None) not in GeneratedCode.NAMES:
            return node
        tensor, self.n_calls = self.tensors.get(self.n_calls), self.n_calls + 1
        if tensor is None:
            return node
        self.names[name := f"kept_{self.n_calls}"] = tensor
        return ast.copy_location(ast.Name(name, ast.Load()), node)


def _worth_keeping(
    code: GeneratedCode, example: list[Tensor], constant: Sequence[Tensor], n_scratch: int
) -> list[Tensor | None]:
    made: list[tuple[Tensor, Tensor | None]] = []

    def allocate(size: Any, stride: Any, dtype: Any) -> Tensor:
        made.append((code.allocate(size, stride, dtype), None))
        return made[-1][0]

    def view(base: Tensor, size: Any, stride: Any, offset: int = 0) -> Tensor:
        made.append((code.view(base, size, stride, offset), base))
        return made[-1][0]

    names = dict(zip(code.NAMES, (allocate, view), strict=True))
    outputs = code.variant(ast.parse(code.source), names)(list(example))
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
