"""The private names of torch and TorchRL that the lower layers use."""

from typing import Any

import torch
from torch import Tensor


def gymnasium_env(wrapper: Any) -> Any:
    """What a ``GymWrapper`` wraps, with any Gymnasium wrappers."""
    return wrapper._env


def wrap_gymnasium_env(wrapper: Any, wrap: Any) -> None:
    """Have a ``GymWrapper`` step ``wrap(env)`` in place of its ``env``."""
    wrapper._env = wrap(wrapper._env)


def assert_in_graph(holds: Tensor, problem: str) -> None:
    """Make a compiled or exported graph raise ``problem`` unless the single flag ``holds`` is true."""
    torch._assert_async(holds, problem)
