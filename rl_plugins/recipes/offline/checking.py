"""Checking a dataset, and putting its values into the form that a replay buffer stores."""

from typing import Any

import numpy as np
from gymnasium import spaces

from rl_plugins._util.spaces import mask_size
from rl_plugins.recipes.base.run import Needs, Problem
from rl_plugins.recipes.offline.reading import Dataset, Field

_SLACK = 1e-5  # of an action's range, for rounding
_FLAGS = ("terminated", "done", "reward_observed")

# A Dataset's arrays, under the same names. Continuous actions lie in [-1, 1].
Steps = dict[str, Any]


def checked_steps(dataset: Dataset, problem: Problem, needs: Needs, mask_part: str | None) -> Steps:
    """Raises if any value is malformed, and names it and its row.

    Args:
        mask_part: the part of a Dict observation that marks the valid actions.
    """
    if not (n := len(dataset["actions"].rows)):
        raise ValueError("The dataset has no steps.")
    steps: Steps = {name: _flags(_shaped(dataset[name], n)) for name in _FLAGS if name in dataset}
    rewards = _shaped(dataset["rewards"], n)
    if needs.fills_rewards and "reward_observed" in steps:
        rewards = rewards._replace(rows=np.where(steps["reward_observed"], rewards.rows, 0))
    steps |= {"rewards": _finite(rewards), "actions": _actions(dataset["actions"], n, problem.action_space)}
    infos = dataset.get("infos", {})
    if missing := [key for key in needs.info_keys if key not in infos]:
        raise ValueError(f"The dataset has no {('next', missing[0])!r}, which the settings ask for.")
    steps["infos"] = {key: _finite(_shaped(infos[key], n)) for key in needs.info_keys}
    for name in ("observations", "next_observations"):
        steps[name] = _observations(name, dataset[name], n, problem.observation_space, needs)
    return steps | _masks(dataset, steps, problem.action_space, mask_part)


def require_observed_rewards(observed: Any, needs: Needs, algorithm: str, source: str) -> None:
    """Raise if ``algorithm`` would train on placeholders as if they were rewards."""
    if not (np.all(observed) or needs.fills_rewards):
        raise ValueError(
            f"The {source} marks {np.size(observed) - np.count_nonzero(observed)} rewards as not observed, "
            f"and {algorithm} cannot fill them in. Use GPBoundedDQN, or leave those steps out."
        )


def _masks(dataset: Dataset, steps: Steps, space: spaces.Space, mask_part: str | None) -> Steps:
    """The columns of masks, if the dataset has them outside its observations."""
    if mask_part is None:
        now, following = (dataset.get(name) for name in ("action_masks", "next_action_masks"))
    else:
        now, following = (dataset[name][mask_part] for name in ("observations", "next_observations"))
    n, shape, masks = len(steps["actions"]), (mask_size(space),) if now or following else (), {}
    if now is not None:
        masks["action_masks"] = _shaped(now, n, shape).rows != 0
        advice = ". To ignore the dataset's masks, set use_masking=False" if mask_part is None else ""
        Field(dataset["actions"].name, steps["actions"]).refuse(
            ~masks["action_masks"][np.arange(n), steps["actions"]], "{} is forbidden by the mask" + advice
        )
        if following is None:
            raise ValueError(
                f"The dataset has {now.name!r}, but no such mask under 'next', which targets need."
            )
    if following is not None:
        masks["next_action_masks"] = (_shaped(following, n, shape).rows != 0) | steps["terminated"][:, None]
        following.refuse(~masks["next_action_masks"].any(-1), "allows no action")
    return masks if mask_part is None else {}


def _observations(name: str, given: Any, n: int, space: spaces.Space, needs: Needs) -> Any:
    if not isinstance(space, spaces.Dict):
        if isinstance(given, dict):
            raise ValueError(f"The dataset's {name} have the parts {list(given)}; expected {space}.")
        return _within(_shaped(given, n, space), space)
    if not isinstance(given, dict) or space.keys() - given.keys():
        raise ValueError(f"The dataset's {name} must have the parts {list(space.keys())}.")
    parts = {key: _shaped(given[key], n, part) for key, part in space.items()}
    padded, mask = needs.padding
    if padded is not None and mask is not None:
        rows = np.where(parts[mask].rows[..., None] != 0, parts[padded].rows, 0)
        parts[padded] = parts[padded]._replace(rows=rows)
    return {key: _within(part, space[key]) for key, part in parts.items()}


def _actions(given: Field, n: int, space: spaces.Space) -> np.ndarray:
    rows = _within(given := _shaped(given, n, space), space)
    if not isinstance(space, spaces.Box):
        return rows
    scaled = 2.0 * ((rows - space.low) / (space.high - space.low)) - 1.0
    given.refuse(abs(scaled) > 1 + _SLACK, f"{{}} is outside {space}")
    return scaled.clip(-1, 1)


def _shaped(field: Field, n: int, space: spaces.Space | tuple[int, ...] = ()) -> Field:
    """``field`` with ``n`` rows of a space, or of a shape, give or take a trailing 1."""
    rows, shape = field.rows, space if isinstance(space, tuple) else space.shape or ()
    if rows.dtype.kind not in "biuf":
        raise ValueError(f"The dataset's {field.name} must hold numbers, not {rows.dtype}.")
    if getattr(space, "dtype", None) == np.uint8 and rows.ndim == 4 and rows.shape[1:] != shape:
        rows = rows.transpose(0, 3, 1, 2)  # an image, which SB3 keeps with its channels first
    if rows.shape not in ((n, *shape), (n, *shape, 1)) and (*rows.shape, 1) != (n, *shape):
        raise ValueError(
            f"The dataset's {field.name} has the shape {field.rows.shape}; expected {(n, *shape)}."
        )
    return field._replace(rows=rows.reshape(n, *shape))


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
    field.refuse(is_bad, f"{{}} is outside {space}")
    return rows.astype(space.dtype, copy=False)


def _finite(field: Field) -> np.ndarray:
    if field.rows.dtype.kind == "f":
        field.refuse(~(abs(field.rows) <= np.finfo(np.float32).max), "{} is not finite")
    return field.rows


def _flags(field: Field) -> np.ndarray:
    field.refuse((field.rows != 0) & (field.rows != 1), "{} is neither true nor false")
    return field.rows.astype(bool)
