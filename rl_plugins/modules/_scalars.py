"""NumPy scalars, as sweeps give them, where TorchRL would make float64 tensors of them or refuse them."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec

import numpy as np

Arguments = ParamSpec("Arguments")


def python_scalar(value: Any) -> Any:
    """A NumPy scalar as Python's; anything else as it is."""
    return value.item() if isinstance(value, np.generic) else value


def with_python_scalars(constructor: Callable[Arguments, None]) -> Callable[Arguments, None]:
    """Applies ``python_scalar`` to each argument."""

    @wraps(constructor)
    def converting(*args: Any, **kwargs: Any) -> None:
        constructor(*map(python_scalar, args), **{name: python_scalar(x) for name, x in kwargs.items()})

    return converting
