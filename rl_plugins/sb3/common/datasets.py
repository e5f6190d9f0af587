"""Reading logged steps, in the forms that users have them, as arrays in a model's own spaces."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import maybe_transpose
from tensordict import NestedKey, TensorDictBase

from rl_plugins.data.padding import unpadded
from rl_plugins.recording import load_recording
from rl_plugins.sb3.common import spaces as tidy

Log = dict[str, "Field | dict[str, Field]"]


class Field(NamedTuple):
    """An array with a row for each step, and what the user calls it."""

    name: str
    rows: np.ndarray


def read_log(model: Any, data: Any, extras: Mapping[str, str]) -> Log:
    """The observations, actions, rewards and end flags of ``data``, and those ``extras`` that it has.

    Args:
        extras: the names to give to entries that a log has under ``next``, or in its infos.
    """
    if isinstance(data, str | os.PathLike):
        if not os.path.isdir(data):
            raise FileNotFoundError(
                f"{data} is not the folder of a recording. For a Minari data set, pass "
                "minari.load_dataset(id)."
            )
        data = load_recording(os.fspath(data))
    if isinstance(data, TensorDictBase):
        if not data.ndim:
            raise ValueError("The log has no batch_size. Give it one that counts the steps.")
        return _from_tensordict(model, unpadded(data), extras)
    if hasattr(data, "iterate_episodes"):
        return _from_minari(model, data, extras)
    raise TypeError(
        f"A log is a TensorDict, the folder of a recording or a Minari data set, not a {type(data).__name__}."
    )


def from_arrays(model: Any, arrays: Mapping[str, Any]) -> Log:
    """From arrays as the environment gives and takes them."""
    log: Log = {}
    for name, value in arrays.items():
        if name.endswith("observations"):
            value = model._tidy(value)
        elif name == "actions" and model._original_spaces is not None:
            value = tidy.tidy_action(value, model._original_spaces[1])
        if isinstance(value, Mapping):
            log[name] = {key: Field(f"{name}[{key!r}]", np.asarray(part)) for key, part in value.items()}
        else:
            log[name] = Field(name, np.atleast_1d(value))
    return log


def _from_minari(model: Any, dataset: Any, extras: Mapping[str, str]) -> Log:
    episodes = []
    for episode in dataset.iterate_episodes():
        n, infos = len(episode.rewards), episode.infos or {}
        _require_same_kind(model, episode.observations, episode.actions)
        arrays = {
            "observations": _slice(episode.observations, 0, n),
            "next_observations": _slice(episode.observations, 1, n + 1),
            "actions": episode.actions,
            "rewards": episode.rewards,
            "terminated": episode.terminations,
            "done": np.arange(n) == n - 1,
            "reward_observed": np.ones(n, bool),  # as online, unless the infos say otherwise
        }
        arrays |= {name: infos[key][-n:] for name, key in extras.items() if key in infos}
        if "next_action_masks" in arrays and len(masks := infos[extras["next_action_masks"]]) > n:
            arrays["action_masks"] = masks[:n]  # the first info is that of the reset
        arrays["reward_observed"] = np.ravel(arrays["reward_observed"])
        episodes.append(arrays)
    if not episodes:
        raise ValueError("The log has no steps.")
    for name in {name for arrays in episodes for name in arrays}:
        if lacking := [index for index, arrays in enumerate(episodes) if name not in arrays]:
            raise ValueError(
                f"The infos of episode {lacking[0]} lack {extras.get(name, 'action_mask')!r} at some steps, "
                "though those of other episodes have it."
            )
    return from_arrays(model, _joined(episodes))


def _require_same_kind(model: Any, observations: Any, actions: Any) -> None:
    """Raise if the log's values have parts where the model's have none, or the other way round."""
    own = model._original_spaces or (model.observation_space, model.action_space)
    for name, value, space in zip(("observations", "actions"), (observations, actions), own, strict=True):
        has_parts = isinstance(value, dict | tuple)
        if has_parts != isinstance(space, spaces.Dict | spaces.Tuple):
            found = f"the parts {list(_slice(value, 0, 0))}" if has_parts else "no parts"
            raise ValueError(f"The log's {name} have {found}, but the model's are in {space}.")


def _slice(value: Any, start: int, stop: int) -> Any:
    if isinstance(value, dict | tuple):
        parts = value.items() if isinstance(value, dict) else enumerate(value)
        return {key: _slice(part, start, stop) for key, part in parts}
    return value[start:stop]


def _joined(values: list[Any]) -> Any:
    if isinstance(values[0], dict):
        return {key: _joined([value[key] for value in values]) for key in values[0]}
    return np.concatenate(values)


def _from_tensordict(model: Any, data: TensorDictBase, extras: Mapping[str, str]) -> Log:
    present = set(data.keys(True, True))

    def read(*keys: NestedKey, space: spaces.Space | None = None) -> Field:
        if (key := next((key for key in keys if key in present), None)) is None:
            raise ValueError(f"The log has no {keys[0]!r}. Its entries are {sorted(present, key=str)}.")
        tensor = data[key].detach().cpu()
        field = Field(
            f"{key!r} entries", (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
        )
        return _as_indices(field, space)

    def observations(*group: str) -> Any:
        space = model.observation_space
        if not isinstance(space, spaces.Dict):
            return read((*group, "observation") if group else "observation", space=space)
        named = space if model._original_spaces is None else model._original_spaces[0]
        return {
            tidy.module_name(key): read(
                (*group, "observation", str(key)),
                (*group, str(key)) if group else str(key),
                space=space[tidy.module_name(key)],
            )
            for key in tidy.parts_of(named) or ()
        }

    if present & {"n_step_discount", "steps_to_next_obs"}:
        raise ValueError("The log holds n-step transitions. Give it single steps, and the model n_steps.")
    if ("next", "truncated") in present and ("next", "terminated") not in present:
        raise ValueError("The log has ('next', 'truncated') but no ('next', 'terminated').")
    has_masks = "action_mask" in extras.values() and "action_mask" in present
    return {
        **({"action_masks": read("action_mask")} if has_masks else {}),
        "observations": observations(),
        "next_observations": observations("next"),
        "actions": read("action", space=model.action_space),
        "rewards": read(("next", "reward")),
        "terminated": read(("next", "terminated"), ("next", "done")),
        "done": read(("next", "done"), ("next", "truncated"), ("next", "terminated")),
        **{name: read(("next", key)) for name, key in extras.items() if ("next", key) in present},
    }


def _as_indices(field: Field, space: spaces.Space | None) -> Field:
    """TorchRL's environments give discrete values as one-hot vectors by default."""
    sizes = np.ravel(space.nvec if isinstance(space, spaces.MultiDiscrete) else getattr(space, "n", 0))
    is_discrete = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
    if not is_discrete or field.rows.shape[1:] != (sizes.sum(),) or sizes.sum() == len(sizes):
        return field
    parts = np.split(field.rows, sizes.cumsum()[:-1], -1)
    for part in parts:
        refuse_rows(field, (part.sum(-1) != 1) | (part.max(-1) != 1), "are not one-hot")
    return field._replace(rows=np.stack([part.argmax(-1) for part in parts], -1))


def refuse_rows(field: Field, is_bad: np.ndarray, problem: str, advice: str = "") -> None:
    if len(bad := np.argwhere(is_bad)):
        raise ValueError(f"The log's {field.name} {problem} in row {bad[0, 0]}. {advice}".rstrip())


def shaped(field: Field, n: int, space: spaces.Space | tuple[int, ...] = ()) -> Field:
    """``field`` with ``n`` rows of a space, or of a shape, give or take a trailing 1."""
    rows, shape = field.rows, space if isinstance(space, tuple) else space.shape or ()
    if rows.dtype.kind not in "biuf":
        raise ValueError(f"The log's {field.name} must be numbers, not {rows.dtype}.")
    if not isinstance(space, tuple) and rows.ndim == 4:
        rows = maybe_transpose(rows, space)
    if rows.shape not in ((n, *shape), (n, *shape, 1)) and (*rows.shape, 1) != (n, *shape):
        raise ValueError(f"The log's {field.name} have the shape {field.rows.shape}; expected {(n, *shape)}.")
    return field._replace(rows=rows.reshape(n, *shape))
