"""Checking a log, and putting it into a model's replay buffer."""

from typing import Any

import numpy as np
from gymnasium import spaces

from rl_plugins._util.spaces import mask_size
from rl_plugins.sb3.common import replay
from rl_plugins.sb3.common.datasets import Field, Log, refuse_rows, shaped

_SLACK = 1e-5  # of an action's range, for rounding
_FLAGS = ("terminated", "done", "reward_observed")


def checked_steps(model: Any, log: Log) -> dict[str, Any]:
    """``log``'s arrays as the buffer stores them. Raises if any is malformed, naming it and the row."""
    fields: Any = log
    buffer, n = model._own_buffer(), len(fields["actions"].rows)
    if model.optimize_memory_usage or not buffer.handle_timeout_termination:
        raise ValueError(
            "With optimize_memory_usage=True or handle_timeout_termination=False, a buffer cannot hold "
            "separate steps."
        )
    if not 0 < n <= buffer.buffer_size * buffer.n_envs:
        raise ValueError(f"The log has {n} steps; it needs from 1 to buffer_size={model.buffer_size}.")
    steps = {name: _flags(shaped(fields[name], n)) for name in _FLAGS if name in fields}
    rewards = shaped(fields["rewards"], n)
    if model.recipe.needs().fills_rewards and "reward_observed" in steps:
        rewards = rewards._replace(rows=np.where(steps["reward_observed"], rewards.rows, 0))
    steps |= {"rewards": _finite(rewards), "actions": _actions(model, fields["actions"], n)}
    if (cost_key := model._log_extras().get("costs")) is not None:
        if "costs" not in fields:
            raise ValueError(f"The log has no {('next', cost_key)!r}, which is where cost_key points.")
        steps["costs"] = _finite(shaped(fields["costs"], n))
    for name in ("observations", "next_observations"):
        steps[name] = _observations(model, name, fields[name], n)
    return steps | _checked_masks(model, fields, steps)


def _checked_masks(model: Any, fields: Any, steps: dict[str, Any]) -> dict[str, Any]:
    """The columns of masks, if the log has them outside its observations."""
    n, key = len(steps["actions"]), model._mask_key
    if key is None:
        now, following = (fields.get(name) for name in ("action_masks", "next_action_masks"))
    else:
        now, following = (fields[name][key] for name in ("observations", "next_observations"))
    shape, masks = (mask_size(model.action_space),) if now or following else (), {}
    if now is not None:
        masks["action_masks"] = shaped(now, n, shape).rows != 0
        is_forbidden = ~masks["action_masks"][np.arange(n), steps["actions"]]
        advice = "To ignore the log's masks, pass use_masking=False." if key is None else ""
        refuse_rows(fields["actions"], is_forbidden, "hold one that the mask forbids", advice)
        if following is None:
            raise ValueError("The log has 'action_mask' but no ('next', 'action_mask'), which targets need.")
    if following is not None:
        allowed = (shaped(following, n, shape).rows != 0) | steps["terminated"][:, None]
        refuse_rows(following, ~allowed.any(-1), "allow no action")
        masks["next_action_masks"] = allowed
    return masks if key is None else {}


def store_steps(model: Any, steps: dict[str, Any]) -> None:
    """An n-step return joins a step to the next only if that starts where it ended."""
    buffer, n = model._own_buffer(), len(steps["actions"])
    done = trajectory_ends(steps)
    # The buffer takes a step of each environment at once, so each gets a stretch of the log.
    table = np.arange(-(-n // buffer.n_envs) * buffer.n_envs).reshape(buffer.n_envs, -1).T % n
    done[table[-1]] = True
    replay.cut_trajectories(buffer)
    for rows in table:
        row = _rows(steps, rows)
        infos: Any = [{"TimeLimit.truncated": cut} for cut in (done[rows] & ~row["terminated"]).tolist()]
        for name, key in model._log_extras().items():
            for info, value in zip(infos, row.get(name, ()), strict=False):
                info[key] = value
        step = [row[name] for name in ("observations", "next_observations", "actions", "rewards")]
        buffer.add(*step, done[rows], infos)
        for name in ("action_masks", "next_action_masks"):
            if name in row and name in getattr(buffer, "columns", ()):
                getattr(buffer, name)[buffer.pos - 1] = row[name]


def trajectory_ends(steps: dict[str, Any]) -> np.ndarray:
    ends = steps["terminated"] | steps.get("done", True)
    before, after = steps["next_observations"], steps["observations"]
    for one, other in zip(
        *[x.values() if isinstance(x, dict) else [x] for x in (before, after)], strict=True
    ):
        ends[:-1] |= (one[:-1] != other[1:]).any(tuple(range(1, one.ndim)))
    ends[-1] = True
    return ends


def _observations(model: Any, name: str, given: Any, n: int) -> Any:
    space = model.observation_space
    if not isinstance(space, spaces.Dict):
        return _within(shaped(given, n, space), space)
    if not isinstance(given, dict) or space.keys() - given.keys():
        raise ValueError(f"The log's {name} must have the parts {list(space.keys())}.")
    parts = {key: shaped(given[key], n, part) for key, part in space.items()}
    padded, mask = model.recipe.needs().padding
    if padded is not None:
        rows = np.where(parts[mask].rows[..., None] != 0, parts[padded].rows, 0)
        parts[padded] = parts[padded]._replace(rows=rows)
    return {key: _within(part, space[key]) for key, part in parts.items()}


def _actions(model: Any, given: Field, n: int) -> np.ndarray:
    space = model.action_space
    rows = _within(given := shaped(given, n, space), space)
    if not isinstance(space, spaces.Box):
        return rows
    scaled = model.policy.scale_action(rows)
    refuse_rows(given, abs(scaled) > 1 + _SLACK, f"hold one outside {space}")
    return scaled.clip(-1, 1)


def _within(field: Field, space: Any) -> np.ndarray:
    """Finite, and for a space of whole numbers, among them. Environments often overstep a real Box."""
    rows = _finite(field)
    if space.dtype.kind == "f":
        return rows
    if isinstance(space, spaces.Box):
        low, high = (0, 1) if space.dtype == bool else (np.iinfo(space.dtype).min, np.iinfo(space.dtype).max)
    elif isinstance(space, spaces.MultiBinary):
        low, high = 0, 1
    else:
        low, high = 0, (space.n if isinstance(space, spaces.Discrete) else space.nvec) - 1
    is_bad = (rows < low) | (rows > high)
    if rows.dtype.kind == "f":
        is_bad |= rows != rows.round()
    refuse_rows(field, is_bad, "hold one that the environment lacks,")
    return rows.astype(space.dtype, copy=False)


def _finite(field: Field) -> np.ndarray:
    if field.rows.dtype.kind == "f":
        refuse_rows(field, ~(abs(field.rows) <= np.finfo(np.float32).max), "are not finite")
    return field.rows


def _flags(field: Field) -> np.ndarray:
    refuse_rows(field, (field.rows != 0) & (field.rows != 1), "are neither true nor false")
    return field.rows.astype(bool)


def _rows(value: Any, rows: np.ndarray) -> Any:
    return {key: _rows(part, rows) for key, part in value.items()} if isinstance(value, dict) else value[rows]
