"""The memory that a model's buffer and batches would take."""

import math
import warnings

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.preprocessing import get_action_dim

from rl_plugins._memory import TEBIBYTE, in_units, machine_memory, require_memory

_SCALAR_BYTES = 12  # a transition's reward and end flags


def transition_bytes(observations: spaces.Space, actions: spaces.Space, n_observations: int = 2) -> int:
    """A lower bound."""
    return (
        n_observations * sum(_observation_bytes(observations)) + 4 * get_action_dim(actions) + _SCALAR_BYTES
    )


def check_replay_sizes(model: OffPolicyAlgorithm, column_bytes: int = 0, detail: str = "") -> None:
    """Raise ``MemoryError`` for a batch or a buffer that cannot fit. ``detail`` names the columns."""
    parts, transition = (
        _observation_bytes(model.observation_space),
        transition_bytes(model.observation_space, model.action_space),
    )
    require_memory(model.batch_size * transition, f"A batch of batch_size={model.batch_size}")
    if model.replay_buffer is None and stores_plain_arrays(model.replay_buffer_class):
        stored = transition + column_bytes - model.optimize_memory_usage * sum(parts)
        _check_replay_buffer(model.buffer_size, stored, max(*parts, column_bytes), detail)


def stores_plain_arrays(kind: type | None) -> bool:
    """A user's class may compress its data or keep it on disk."""
    return kind is None or kind.__module__.startswith(("stable_baselines3.", "rl_plugins."))


def _check_replay_buffer(size: int, per_transition: int, largest_part: int, detail: str) -> None:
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


def _observation_bytes(space: spaces.Space) -> list[int]:
    parts = space.values() if isinstance(space, spaces.Dict) else [space]
    return [math.prod(part.shape or ()) * np.dtype(part.dtype).itemsize for part in parts]
