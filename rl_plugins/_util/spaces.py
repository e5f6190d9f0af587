"""Names and sizes of the parts of Gymnasium's spaces."""

import math
from collections.abc import Sequence
from typing import Any

from gymnasium import spaces

WIDEST_ACTIONS = 1e19  # wider bounds stand for none: an action's square would overflow float32


def module_name(key: Any) -> str:
    """The key of a Dict's part as the networks know it. Each part's network is a submodule of this name."""
    return str(key).replace(".", "_")


def has_channels_last(shape: Sequence[int]) -> bool:
    """Two equal sides are the grid's. Otherwise the shorter end holds the channels."""
    first, middle, last = shape
    return first == middle or (middle != last and last < first)


def action_sizes(space: spaces.Space) -> tuple[int, ...]:
    """How many values each part of a discrete action has. A mask has an entry for each of them, in turn."""
    if isinstance(space, spaces.Discrete):
        return (int(space.n),)
    if isinstance(space, spaces.MultiDiscrete):
        return tuple(space.nvec.ravel().tolist())
    return (2,) * math.prod(space.shape) if isinstance(space, spaces.MultiBinary) else ()


def mask_size(space: spaces.Space) -> int:
    if not (sizes := action_sizes(space)):
        raise ValueError(f"An action mask needs discrete actions, not {space}.")
    return sum(sizes)
