"""Tell library code, which is known to keep no state in Python, from a user's."""

from functools import cache, partial
from typing import Any

_LIBRARIES = {
    *("rl_plugins", "stable_baselines3", "tensordict", "torch", "torchrl", "gymnasium", "numpy"),
    *("abc", "builtins", "collections", "functools"),
}


def is_library_code(value: Any) -> bool:
    """Whether a class, a function or an object's class was defined in one of the libraries."""
    if isinstance(value, partial):
        return is_library_code(value.func)
    home = getattr(value if callable(value) else type(value), "__module__", None) or "builtins"
    return home.partition(".")[0] in _LIBRARIES


@cache
def are_library_code(*classes_or_functions: Any) -> bool:
    return all(map(is_library_code, classes_or_functions))


def is_untouched(value: Any, kind: Any) -> bool:
    """Whether ``value`` is a ``kind`` itself, with none of its methods replaced."""
    methods = _methods(kind)
    return type(value) is kind and vars(value).keys().isdisjoint(methods)


@cache
def _methods(kind: type) -> frozenset[str]:
    return frozenset(name for name, member in vars(kind).items() if callable(member))
