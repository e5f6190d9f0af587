"""Settings as Python's own numbers, however a sweep gives them."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def plain(value: Any) -> Any:
    """``value`` with Python's scalars and lists for NumPy's, also inside lists, tuples and dicts."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if type(value) in (list, tuple):
        return type(value)(map(plain, value))
    return {plain(key): plain(item) for key, item in value.items()} if type(value) is dict else value


def plain_arguments(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Makes ``function`` see its arguments ``plain``."""

    @wraps(function)
    def wrapper(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        return function(*plain(args), **plain(kwargs))

    return wrapper
