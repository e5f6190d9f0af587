"""Reading a dataset, in the forms that users have it, as arrays in a recipe's own spaces."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from tensordict import NestedKey, TensorDictBase, unravel_key

from rl_plugins._util.spaces import action_sizes
from rl_plugins.data.padding import unpadded
from rl_plugins.recipes.base.run import Problem
from rl_plugins.recording import load_recording

_NEEDED_ARRAYS = ("observations", "actions", "rewards", "next_observations")
_OPTIONAL_ARRAYS = ("terminated", "done", "infos", "reward_observed", "action_masks", "next_action_masks")


class Field(NamedTuple):
    """An array with a row for each step, and what the user calls it."""

    name: str
    rows: np.ndarray

    def refuse(self, is_bad: np.ndarray, problem: str) -> None:
        """Raise if ``is_bad`` holds anywhere. ``problem`` follows the name, and ``{}`` in it is the value."""
        if len(bad := np.argwhere(is_bad)):
            value = self.rows[tuple(bad[0])].tolist()
            raise ValueError(f"Dataset row {bad[0, 0]}: {self.name} {problem.replace('{}', str(value), 1)}.")


# By name: "observations", "next_observations", "actions", "rewards", "terminated" and, if the dataset has
# them, "done", "reward_observed", "action_masks", "next_action_masks" and "infos". A value is a Field; or
# a dict of them, for a Dict observation and for the infos.
Dataset = dict[str, Any]


class DatasetReader:
    """Reads a TensorDict, a dict of arrays, the folder of a recording or a Minari dataset.

    A host's subclass says where its environment differs from what the networks see.

    Args:
        info_keys: entries of a step's info to read, which a TensorDict has under ``next``.
        reads_masks: whether to read action masks that stand beside the observation.
    """

    action_keys: Sequence[NestedKey] = ("action",)
    reward_keys: Sequence[NestedKey] = ("reward",)
    mask_keys: Sequence[NestedKey] = ("action_mask",)
    done_keys: Sequence[NestedKey] = ("done",)
    terminated_keys: Sequence[NestedKey] = ("terminated",)

    def __init__(self, problem: Problem, info_keys: Sequence[str], reads_masks: bool) -> None:
        self.observation_space, self.action_space = problem.observation_space, problem.action_space
        self.info_keys, self.reads_masks = info_keys, reads_masks and bool(action_sizes(self.action_space))

    # What a host defines

    def observation_keys(self, part: str | None) -> Sequence[NestedKey]:
        """Where a TensorDict may have a part of a Dict observation, or with None the whole of any other."""
        return ["observation"] if part is None else [("observation", part), part]

    def from_gymnasium(self, observations: Any) -> Any:
        """Observations as a Gymnasium environment gives them, in the networks' space. A Tuple is a dict."""
        raise NotImplementedError

    def actions_from_gymnasium(self, actions: Any) -> Any:
        """The same for actions."""
        return actions

    # Reading

    def read(self, data: Any) -> Dataset:
        if isinstance(data, str | os.PathLike):
            if not os.path.isdir(data):
                raise FileNotFoundError(
                    f"{data} is not the folder of a recording. For a Minari dataset, pass "
                    "minari.load_dataset(id)."
                )
            data = load_recording(os.fspath(data))
        if isinstance(data, TensorDictBase):
            if not data.ndim:
                raise ValueError("The dataset has no batch_size. Give it one that counts the steps.")
            return self._read_tensordict(unpadded(data))
        if hasattr(data, "iterate_episodes"):
            return self._read_minari(data)
        if isinstance(data, Mapping):
            if not set(_NEEDED_ARRAYS) <= data.keys() <= {*_NEEDED_ARRAYS, *_OPTIONAL_ARRAYS}:
                raise ValueError(
                    f"A dict of arrays needs {_NEEDED_ARRAYS}, and may have {_OPTIONAL_ARRAYS}; "
                    f"got {list(data)}."
                )
            return self.read_arrays({"terminated": np.zeros(np.size(data["rewards"]), bool), **data})
        raise TypeError(
            "A dataset is a TensorDict, a dict of arrays, the folder of a recording or a Minari dataset, "
            f"not a {type(data).__name__}."
        )

    def read_arrays(self, arrays: Mapping[str, Any]) -> Dataset:
        """From arrays as a Gymnasium environment gives and takes them, under the names of a ``Dataset``."""
        if isinstance(arrays["actions"], dict):
            raise ValueError(
                f"The dataset's actions have the parts {list(arrays['actions'])}; expected none."
            )
        own = {name: self.from_gymnasium(arrays[name]) for name in ("observations", "next_observations")}
        own["actions"] = self.actions_from_gymnasium(arrays["actions"])
        return {
            name: {key: Field(f"{name}[{key!r}]", np.asarray(part)) for key, part in value.items()}
            if isinstance(value, Mapping)
            else Field(name, np.atleast_1d(value))
            for name, value in {**arrays, **own}.items()
        }

    def _read_minari(self, dataset: Any) -> Dataset:
        episodes = []
        for episode in dataset.iterate_episodes():
            n, infos = len(episode.rewards), episode.infos or {}
            arrays = {
                "observations": _slice(episode.observations, 0, n),
                "next_observations": _slice(episode.observations, 1, n + 1),
                "actions": _slice(episode.actions, 0, n),
                "rewards": episode.rewards,
                "terminated": episode.terminations,
                "done": np.arange(n) == n - 1,
                "reward_observed": np.ravel(infos.get("reward_observed", np.ones(n, bool))[-n:]),
                "infos": {key: infos[key][-n:] for key in self.info_keys if key in infos},
            }
            if self.reads_masks and (masks := infos.get("action_mask")) is not None:
                arrays["next_action_masks"] = masks[-n:]
                if len(masks) > n:  # the first info is that of the reset
                    arrays["action_masks"] = masks[:n]
            episodes.append(arrays)
        if not episodes:
            raise ValueError("The dataset has no steps.")
        return self.read_arrays(_joined(episodes))

    def _read_tensordict(self, data: TensorDictBase) -> Dataset:
        present = set(data.keys(True, True))
        if present & {"n_step_discount", "steps_to_next_obs"}:
            raise ValueError("The dataset holds n-step transitions. Pass single steps, and set n_steps.")
        if ("next", "truncated") in present and ("next", "terminated") not in present:
            raise ValueError("The dataset has ('next', 'truncated') but no ('next', 'terminated').")

        def read(keys: Sequence[NestedKey], space: spaces.Space | None = None) -> Field:
            if (key := next((key for key in keys if key in present), None)) is None:
                raise ValueError(
                    f"The dataset has no {keys[0]!r}. Its entries are {sorted(present, key=str)}."
                )
            tensor = data[key].detach().cpu()
            rows = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
            return _as_indices(Field(str(key), rows), space)

        def observations(place: Any) -> Any:
            if not isinstance(space := self.observation_space, spaces.Dict):
                return read(place(self.observation_keys(None)), space)
            return {name: read(place(self.observation_keys(name)), part) for name, part in space.items()}

        optional = {"reward_observed": _following(["reward_observed"])}
        if self.reads_masks:
            optional |= {"action_masks": [*self.mask_keys], "next_action_masks": _following(self.mask_keys)}
        return {
            "observations": observations(list),
            "next_observations": observations(_following),
            "actions": read(self.action_keys, self.action_space),
            "rewards": read(_following(self.reward_keys)),
            "terminated": read(_following([*self.terminated_keys, *self.done_keys])),
            "done": read(_following([*self.done_keys, "truncated", *self.terminated_keys])),
            "infos": {key: read([("next", key)]) for key in self.info_keys if ("next", key) in present},
            **{name: read(keys) for name, keys in optional.items() if present.intersection(keys)},
        }


def _following(keys: Sequence[NestedKey]) -> list[NestedKey]:
    return [unravel_key(("next", key)) for key in keys]


def _slice(value: Any, start: int, stop: int) -> Any:
    if isinstance(value, dict | tuple):
        parts = value.items() if isinstance(value, dict) else enumerate(value)
        return {key: _slice(part, start, stop) for key, part in parts}
    return value[start:stop]


def _joined(episodes: list[Any]) -> Any:
    if not isinstance(episodes[0], dict):
        return np.concatenate(episodes)
    names = dict.fromkeys(name for arrays in episodes for name in arrays)
    for name in names:
        if lacking := [index for index, arrays in enumerate(episodes) if name not in arrays]:
            key = "action_mask" if name.endswith("action_masks") else name
            raise ValueError(
                f"The infos of episode {lacking[0]} lack {key!r} at some steps, though those of other "
                "episodes have it."
            )
    return {name: _joined([arrays[name] for arrays in episodes]) for name in names}


def _as_indices(field: Field, space: spaces.Space | None) -> Field:
    """TorchRL's environments give discrete values as one-hot vectors by default."""
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return field
    sizes = np.array(action_sizes(space))
    is_stacked = len(set(sizes)) == 1 and field.rows.shape[1:] == (len(sizes), sizes[0])
    if sizes.sum() == len(sizes) or not (is_stacked or field.rows.shape[1:] == (sizes.sum(),)):
        return field
    parts = np.split(field.rows.reshape(-1, sizes.sum()), sizes.cumsum()[:-1], -1)
    for part in parts:
        field.refuse((part.sum(-1) != 1) | (part.max(-1) != 1), "{} is not one-hot")
    return field._replace(rows=np.stack([part.argmax(-1) for part in parts], -1))
