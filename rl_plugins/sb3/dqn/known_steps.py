"""Putting logged steps into a model's replay buffer."""

from typing import Any

import numpy as np
from gymnasium import spaces

from rl_plugins.sb3.common import replay
from rl_plugins.sb3.common.spaces import tidy_action


def store_steps(model: Any, log: dict[str, Any]) -> int:
    """Store all of ``log`` or, if any of it is malformed, none. Returns the number of steps."""
    buffer, n = model._own_buffer(), len(np.atleast_1d(log["actions"]))
    if model.optimize_memory_usage:
        raise ValueError("With optimize_memory_usage=True, a buffer cannot hold separate steps.")
    if not 0 < n <= buffer.buffer_size * buffer.n_envs:
        raise ValueError(f"The log has {n} steps; it needs from 1 to buffer_size={model.buffer_size}.")
    if model._original_spaces is not None:
        log = {**log, "actions": tidy_action(np.asarray(log["actions"]), model._original_spaces[1])}
    steps = {name: _checked(model, name, value, n) for name, value in log.items()}
    if len(bad := np.flatnonzero(~np.isin(steps["actions"], np.arange(model.action_space.n)))):
        raise ValueError(f"The log's actions hold one that the environment lacks, in row {bad[0]}.")
    replay.cut_trajectories(buffer)
    for start in range(0, n, buffer.n_envs):
        rows = np.arange(start, start + buffer.n_envs) % n  # the buffer takes a step of each environment
        row = {name: _rows(value, rows) for name, value in steps.items()}
        # Each step ends a trajectory of its own, so that no n-step return joins it to the next.
        infos: Any = [{"TimeLimit.truncated": not ended} for ended in row["terminated"]]
        for info, cost in zip(infos, row.get("costs", ()), strict=False):
            info[model.cost_key] = cost
        step = [row[name] for name in ("observations", "next_observations", "actions", "rewards")]
        buffer.add(*step, np.ones(len(rows), bool), infos)
    return n


def _checked(model: Any, name: str, value: Any, n: int) -> Any:
    if not name.endswith("observations"):
        return _finite(name, _shaped(name, value, (n,)))
    space, value = model.observation_space, model._tidy(value)
    if not isinstance(space, spaces.Dict):
        return _finite(name, _shaped(name, value, (n, *space.shape)))
    parts = {key: _shaped(f"{name}[{key!r}]", value[key], (n, *(x.shape or ()))) for key, x in space.items()}
    if (padded := model._candidate_key) is not None:
        parts[padded] = np.where(parts[model._mask_key][..., None] != 0, parts[padded], 0)
    return {key: _finite(f"{name}[{key!r}]", part) for key, part in parts.items()}


def _shaped(name: str, value: Any, shape: tuple[int, ...]) -> np.ndarray:
    if (array := np.asarray(value)).shape not in (shape, (*shape, 1)):
        raise ValueError(f"The log's {name} have the shape {array.shape}; expected {shape}.")
    return array.reshape(shape)


def _finite(name: str, array: np.ndarray) -> np.ndarray:
    if len(bad := np.argwhere(~np.isfinite(array.astype(np.float32)))):
        raise ValueError(f"The log's {name} are not finite in row {bad[0, 0]}.")
    return array


def _rows(value: Any, rows: np.ndarray) -> Any:
    return {key: part[rows] for key, part in value.items()} if isinstance(value, dict) else value[rows]
