"""The memory that a model's buffer and batches would take."""

import math
import warnings
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.preprocessing import get_action_dim

from rl_plugins._memory import TEBIBYTE, in_units, machine_memory, require_memory

_SCALAR_BYTES = 12  # a transition's reward and end flags


def check_sizes(model: Any) -> None:
    """Raise ``MemoryError`` for a size that cannot fit. Each estimate is a lower bound."""
    parts = _observation_bytes(model.observation_space)
    others = 4 * get_action_dim(model.action_space) + _SCALAR_BYTES
    if isinstance(model, OnPolicyAlgorithm):
        steps = int(model.n_steps) * model.n_envs
        require_memory(steps * (sum(parts) + others), f"A rollout of n_steps={model.n_steps}")
        return
    transition = 2 * sum(parts) + others
    if hasattr(model, "tasks_per_update"):  # PEARL, whose buffer grows with its data
        rows = int(model.tasks_per_update) * int(model.batch_size + model.context_size)
        require_memory(rows * transition, "A batch of tasks_per_update × (batch_size + context_size)")
        return
    require_memory(int(model.batch_size) * transition, f"A batch of batch_size={model.batch_size}")
    if model.replay_buffer is None and stores_plain_arrays(model.replay_buffer_class):
        masks = int(getattr(model, "n_members", 0))
        stored = transition + masks - model.optimize_memory_usage * sum(parts)
        _check_replay_buffer(int(model.buffer_size), stored, max(*parts, masks), masks)


def stores_plain_arrays(kind: type | None) -> bool:
    """A user's class may compress its data or keep it on disk."""
    return kind is None or kind.__module__.startswith(("stable_baselines3.", "rl_plugins."))


def _check_replay_buffer(size: int, per_transition: int, largest_part: int, n_members: int) -> None:
    """Pages are taken only as they fill, so a short run can use a buffer that is larger than memory."""
    needed, present = size * per_transition, machine_memory()
    if needed <= present:
        return
    members = f" with n_members={n_members}" if n_members else ""
    problem = (
        f"A replay buffer of buffer_size={size}{members} would need {in_units(needed)}; this machine has "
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
