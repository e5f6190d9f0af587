"""Putting a checked dataset into a replay buffer."""

from typing import Any

import numpy as np

from rl_plugins.data.transitions import Transitions
from rl_plugins.recipes.offline.checking import Steps


def require_room(buffer: Transitions, steps: Steps, stores_masks: bool) -> None:
    """Raise unless ``buffer`` can take all of ``steps``."""
    if (n := len(steps["actions"])) > (size := buffer.buffer_size * buffer.n_envs):
        raise ValueError(f"The dataset has {n} steps, which is more than buffer_size={size}.")
    if stores_masks and "next_action_masks" not in steps:
        raise ValueError(
            "This agent learns with action masks, and the dataset has no ('next', 'action_mask'). Give the "
            "dataset its masks, or set use_masking=False."
        )


def store_steps(buffer: Transitions, steps: Steps) -> None:
    """An n-step return joins a step to the next only if that starts where it ended."""
    n, done = len(steps["actions"]), trajectory_ends(steps)
    # The buffer takes a step of each environment at once, so each gets a stretch of the dataset.
    table = np.arange(-(-n // buffer.n_envs) * buffer.n_envs).reshape(buffer.n_envs, -1).T % n
    done[table[-1]] = True
    reported = steps["infos"] | {"TimeLimit.truncated": done & ~steps["terminated"]}
    if "reward_observed" in steps:
        reported["reward_observed"] = steps["reward_observed"]
    masks = {"action_masks", "next_action_masks"} & steps.keys() & set(getattr(buffer, "columns", ()))
    for rows in table:
        before, after = (rows_of(steps[name], rows) for name in ("observations", "next_observations"))
        infos = [{key: values[row] for key, values in reported.items()} for row in rows]
        buffer.add(before, after, steps["actions"][rows], steps["rewards"][rows], done[rows], infos)
        for name in masks:
            getattr(buffer, name)[buffer.pos - 1] = steps[name][rows]


def trajectory_ends(steps: Steps) -> np.ndarray:
    """Where an episode ends, or the next row does not start at the observation that this one reached."""
    ends = steps["terminated"] | steps.get("done", True)
    reached, starts = steps["next_observations"], steps["observations"]
    for one, other in zip(
        *[x.values() if isinstance(x, dict) else [x] for x in (reached, starts)], strict=True
    ):
        ends[:-1] |= (one[:-1] != other[1:]).any(tuple(range(1, one.ndim)))
    ends[-1] = True
    return ends


def rows_of(value: Any, rows: np.ndarray) -> Any:
    return (
        {key: rows_of(part, rows) for key, part in value.items()} if isinstance(value, dict) else value[rows]
    )
