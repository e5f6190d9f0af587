"""Turning gradients off in code that may be exported."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import torch

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def without_gradients(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """As ``torch.no_grad()``, but it leaves no mark in an exported program.

    Each ``no_grad`` becomes a subgraph there. Nested ones can leave a subgraph with no output, which
    ``torch.export.load`` refuses.
    """
    quiet = torch.no_grad()(function)

    @wraps(function)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return (function if torch.compiler.is_exporting() else quiet)(*args, **kwargs)

    return run
