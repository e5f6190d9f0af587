"""Gymnasium spaces in the forms that SB3's networks and buffers take, and values converted to and fro."""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper

ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def parts_of(space: spaces.Space) -> dict[Any, spaces.Space] | None:
    if isinstance(space, spaces.Tuple):
        return dict(enumerate(space.spaces))
    return dict(space.spaces) if isinstance(space, spaces.Dict) else None


def tidy_observation_space(space: spaces.Space) -> spaces.Space:
    """``space`` itself if SB3 takes it. A Tuple becomes a Dict, indices start at 0, a scalar gets an axis."""
    if (parts := parts_of(space)) is None:
        return _tidy_array_space(space)
    tidy = {_module_name(key): _tidy_array_space(part) for key, part in parts.items()}
    if all(tidy.get(key) is part for key, part in parts.items()):
        return space
    return spaces.Dict(list(tidy.items()))


def only_lacks_axes(space: Any) -> bool:
    """Whether ``space`` would be tidy if its scalar Boxes had an axis."""
    parts = dict(space.spaces) if isinstance(space, spaces.Dict) else {"": space}
    return all(
        key == _module_name(key) and (isinstance(part, spaces.Box) or tidy_observation_space(part) is part)
        for key, part in parts.items()
    )


def tidy_action_space(space: spaces.Space, rescaled: bool) -> spaces.Space:
    """Likewise. An agent whose actions are ``rescaled`` divides by a Box's width, which must not be 0."""
    if isinstance(space, spaces.MultiBinary) and not isinstance(space.n, int):
        return spaces.MultiBinary(int(np.prod(space.shape)))
    if isinstance(space, spaces.Box):
        padding = rescaled & (space.low == space.high)
        if space.dtype is not None and (space.dtype.kind != "f" or padding.any()):
            low, high = (np.atleast_1d(bound).astype(np.float32) for bound in (space.low, space.high))
            return spaces.Box(low - padding, high + padding)
    return _tidy_array_space(space)


def _tidy_array_space(space: spaces.Space) -> spaces.Space:
    if isinstance(space, spaces.Discrete) and space.start:
        return spaces.Discrete(int(space.n))
    if isinstance(space, spaces.MultiDiscrete) and (space.start.any() or space.nvec.ndim != 1):
        return spaces.MultiDiscrete(space.nvec.flatten())
    if isinstance(space, spaces.Box) and not space.shape:
        return spaces.Box(space.low.reshape(1), space.high.reshape(1), dtype=space.dtype)  # type: ignore[arg-type]
    return space


def _module_name(key: Any) -> str:
    """Each part's network is a submodule of this name."""
    return str(key).replace(".", "_")


def tidy_observation(observation: Any, space: spaces.Space) -> Any:
    """An observation of ``space``, or a batch of them, as one of ``tidy_observation_space(space)``."""
    if (parts := parts_of(space)) is not None:
        return {_module_name(key): tidy_observation(observation[key], part) for key, part in parts.items()}
    array = np.array(observation)  # a copy: tidy observations are told from the others by identity
    if isinstance(space, spaces.Discrete):
        return np.asarray(array.astype(np.int64) - space.start)
    if isinstance(space, spaces.MultiDiscrete):
        return (array.astype(np.int64) - space.start).reshape(*array.shape[: -space.nvec.ndim], -1)
    return array if space.shape else array[..., None]


def original_action(action: np.ndarray, space: spaces.Space) -> np.ndarray:
    """An action of ``tidy_action_space(space)``, or a batch of them, as one of ``space``."""
    if isinstance(space, spaces.Discrete):
        return np.asarray(action + space.start, space.dtype)
    if isinstance(space, spaces.Box):
        action = np.clip(action if space.shape else action[..., 0], space.low, space.high)
        return np.asarray(action if np.dtype(space.dtype).kind == "f" else np.rint(action), space.dtype)
    shaped = action.reshape(*action.shape[:-1], *(space.shape or ()))
    return np.asarray(shaped + getattr(space, "start", 0), space.dtype)


class VecTidySpaces(VecEnvWrapper):
    """``venv`` under the tidy forms of its spaces."""

    def __init__(self, venv: VecEnv, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        super().__init__(venv, observation_space, action_space)
        self.original_spaces = (venv.observation_space, venv.action_space)
        self.latest_observation: Any = None

    def reset(self) -> Any:
        self.latest_observation = tidy_observation(self.venv.reset(), self.original_spaces[0])
        return self.latest_observation

    def step_async(self, actions: np.ndarray) -> None:
        self.venv.step_async(original_action(np.asarray(actions), self.original_spaces[1]))

    def step_wait(self) -> Any:
        observation, rewards, dones, infos = self.venv.step_wait()
        space = self.original_spaces[0]
        for info in infos:
            if "terminal_observation" in info:
                info["terminal_observation"] = tidy_observation(info["terminal_observation"], space)
        self.latest_observation = tidy_observation(observation, space)
        return self.latest_observation, rewards, dones, infos
