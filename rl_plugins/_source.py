"""Rewrite a generated function's source."""

import ast
import inspect
import textwrap
from collections.abc import Sequence
from types import CodeType
from typing import Any


def without_calls(function: Any, callees: Sequence[str], chosen: Sequence[bool]) -> CodeType:
    """``function``'s code, where the i-th call of any of ``callees`` reads the global ``kept_i`` if chosen.

    ``chosen`` has an entry for each call of one run. If the source does not bear that out, as with a loop, or
    is gone, the code is unchanged.
    """
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except OSError:
        return function.__code__
    replacer = _CallsToNames(callees, chosen)
    module = compile(ast.fix_missing_locations(replacer.visit(tree)), "<rewritten>", "exec")
    if replacer.seen != len(chosen):
        return function.__code__
    return next(constant for constant in module.co_consts if isinstance(constant, CodeType))


class _CallsToNames(ast.NodeTransformer):
    def __init__(self, functions: Sequence[str], chosen: Sequence[bool]) -> None:
        self.functions, self.chosen, self.seen = functions, chosen, 0

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)  # a call among the arguments runs first
        if getattr(node.func, "id", None) not in self.functions:
            return node
        index, self.seen = self.seen, self.seen + 1
        is_chosen = index < len(self.chosen) and self.chosen[index]
        return ast.Name(f"kept_{index}", ast.Load()) if is_chosen else node
