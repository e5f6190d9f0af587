"""Tell library code, which is known to keep no state in Python, from a user's."""

from typing import Any

from torch import nn

_LIBRARIES = {
    *("rl_plugins", "stable_baselines3", "tensordict", "torch", "torchrl", "gymnasium", "numpy"),
    *("abc", "builtins", "collections", "functools"),
}


def is_library_code(definition: Any) -> bool:
    """Whether a class or a function was defined in one of the libraries."""
    return definition.__module__.partition(".")[0] in _LIBRARIES


def is_stock(module: nn.Module) -> bool:
    """Whether ``module`` is a library's, has no method replaced, and holds no object of a user's."""
    kind = type(module)
    return is_library_code(kind) and all(
        is_library_code(type(value)) and not callable(getattr(kind, name, None))
        for name, value in vars(module).items()
    )
