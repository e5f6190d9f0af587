"""Settings as Python's own numbers, however a sweep gives them."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def plain(value: Any, keeps_arrays: bool = False) -> Any:
    """A copy with Python's scalars and lists for NumPy's, also inside lists, tuples and dicts."""
    if isinstance(value, np.generic | np.ndarray):
        return value if keeps_arrays and value.ndim else value.tolist()
    if type(value) in (list, tuple):
        return type(value)(plain(item, keeps_arrays) for item in value)
    if type(value) is dict:
        return {plain(key): plain(item, keeps_arrays) for key, item in value.items()}
    return value


def plain_scalars(value: Any) -> Any:
    """For settings that may reach a user's own classes, which expect the arrays that they were given."""
    return plain(value, keeps_arrays=True)


def plain_arguments(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Makes ``function`` see its arguments ``plain``."""

    @wraps(function)
    def wrapper(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        return function(*plain(args), **plain(kwargs))

    return wrapper
