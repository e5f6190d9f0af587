"""The memory that a buffer of transitions and its batches would take."""

import math
import warnings

import numpy as np
from gymnasium import spaces

from rl_plugins._util.memory import TEBIBYTE, in_units, machine_memory, require_memory

_SCALAR_BYTES = 12  # a transition's reward and end flags


def observation_bytes(space: spaces.Space) -> list[int]:
    """Of each part."""
    parts = space.values() if isinstance(space, spaces.Dict) else [space]
    return [math.prod(part.shape or ()) * np.dtype(part.dtype).itemsize for part in parts]


def transition_bytes(observations: spaces.Space, actions: spaces.Space, n_observations: int = 2) -> int:
    """A lower bound."""
    return (
        n_observations * sum(observation_bytes(observations))
        + 4 * math.prod(actions.shape or ())
        + _SCALAR_BYTES
    )


def check_batch_size(batch_size: int, observations: spaces.Space, actions: spaces.Space) -> None:
    require_memory(
        batch_size * transition_bytes(observations, actions), f"A batch of batch_size={batch_size}"
    )


def check_buffer_size(size: int, per_transition: int, largest_part: int, detail: str = "") -> None:
    """Pages are taken only as they fill, so a short run can use a buffer that is larger than memory."""
    needed, present = size * per_transition, machine_memory()
    if needed <= present:
        return
    problem = (
        f"A replay buffer of buffer_size={size}{detail} would need {in_units(needed)}; this machine has "
        f"{in_units(present)}."
    )
    if needed > TEBIBYTE or not _can_reserve(size * largest_part):
        raise MemoryError(f"{problem} Pass a smaller buffer_size.")
    warnings.warn(f"{problem} Memory will run out before it is full.", stacklevel=2)


def _can_reserve(n_bytes: int) -> bool:
    try:
        np.empty(n_bytes, np.uint8)
    except MemoryError:
        return False
    return True
