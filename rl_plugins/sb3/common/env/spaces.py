"""Gymnasium spaces in the forms that SB3's networks and buffers take, and values converted to and fro."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
from gymnasium import Env, spaces
from gymnasium.vector import VectorEnv
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, unwrap_vec_normalize, unwrap_vec_wrapper

from rl_plugins._util.spaces import module_name as module_name

ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_FLATTEN = "wrap the environment in gymnasium.wrappers.FlattenObservation"
# Not an attribute, because SB3 wraps a loaded model's environment before there is a model.
_KEPT: ContextVar[bool] = ContextVar("observations_kept", default=False)


def parts_of(space: spaces.Space) -> dict[Any, spaces.Space] | None:
    if isinstance(space, spaces.Tuple):
        return dict(enumerate(space.spaces))
    return dict(space.spaces) if isinstance(space, spaces.Dict) else None


def tidy_observation_space(space: spaces.Space) -> spaces.Space:
    """``space`` itself if SB3 takes it. A Tuple becomes a Dict, indices start at 0, a scalar gets an axis."""
    if (parts := parts_of(space)) is None:
        return _tidy_array_space(space)
    tidy = {module_name(key): _tidy_array_space(part) for key, part in parts.items()}
    if len(tidy) < len(parts):
        raise ValueError(f"Two keys of {list(parts)} are the same as text with _ for each dot: rename one.")
    if all(tidy.get(key) is part for key, part in parts.items()):
        return space
    return spaces.Dict(list(tidy.items()))


def space_of_own_extractor(env: Any, policy_kwargs: dict[str, Any] | None) -> spaces.Space | None:
    """The observation space, if a user's extractor was written for its scalars and nothing else is untidy."""
    extractor = (policy_kwargs or {}).get("features_extractor_class")
    if extractor is None or getattr(extractor, "__module__", "").startswith("stable_baselines3."):
        return None
    space: Any = getattr(env, "observation_space", None)
    parts = dict(space.spaces) if isinstance(space, spaces.Dict) else {"": space}
    only_lacks_axes = all(
        key == module_name(key) and (isinstance(part, spaces.Box) or tidy_observation_space(part) is part)
        for key, part in parts.items()
    )
    return space if only_lacks_axes else None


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


def tidy_observation(observation: Any, space: spaces.Space) -> Any:
    """An observation of ``space``, or a batch of them, as one of ``tidy_observation_space(space)``."""
    if (parts := parts_of(space)) is not None:
        return {module_name(key): tidy_observation(observation[key], part) for key, part in parts.items()}
    array = np.array(observation)  # a copy: tidy observations are told from the others by identity
    if isinstance(space, spaces.Discrete):
        return np.asarray(array.astype(np.int64) - space.start)
    if isinstance(space, spaces.MultiDiscrete):
        return (array.astype(np.int64) - space.start).reshape(*array.shape[: -space.nvec.ndim], -1)
    return array if space.shape else array[..., None]


def tidy_action(action: Any, space: spaces.Space) -> np.ndarray:
    """The reverse of ``original_action``, but for the shape."""
    return np.asarray(action) - getattr(space, "start", 0)


def original_action(action: np.ndarray, space: spaces.Space) -> np.ndarray:
    """An action of ``tidy_action_space(space)``, or a batch of them, as one of ``space``."""
    if isinstance(space, spaces.Discrete):
        return np.asarray(action + space.start, space.dtype)
    if isinstance(space, spaces.Box):
        action = np.clip(action if space.shape else action[..., 0], space.low, space.high)
        return np.asarray(action if np.dtype(space.dtype).kind == "f" else np.rint(action), space.dtype)
    shaped = action.reshape(*action.shape[:-1], *(space.shape or ()))
    return np.asarray(shaped + getattr(space, "start", 0), space.dtype)


class SpacesOnly(Env):
    """Stands for an environment of which a model was given the spaces alone."""

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, **_: Any) -> Any:  # type: ignore[override]
        raise ValueError("This model was built from spaces. Give it an environment with set_env() first.")


def as_env(env: Any) -> Any:
    """A constructor takes the pair of an observation space and an action space in place of ``env``."""
    if not isinstance(env, tuple):
        return env
    if len(env) != 2 or not all(isinstance(space, spaces.Space) for space in env):
        raise TypeError(f"In place of an environment, pass (observation_space, action_space); got {env}.")
    return SpacesOnly(*env)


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


def tidy_wrapper(env: VecEnv | None) -> VecTidySpaces | None:
    return None if env is None else unwrap_vec_wrapper(env, VecTidySpaces)  # type: ignore[return-value]


def wrap_env(env: Any, verbose: int, monitor_wrapper: bool, rescales_actions: bool) -> VecEnv:
    """``env`` as SB3 wraps it, and then under tidy spaces if its own are not."""
    if isinstance(env, VectorEnv):
        raise TypeError(
            f"SB3 takes its own VecEnv, not Gymnasium's {type(env).__name__}. Build one with "
            "stable_baselines3.common.env_util.make_vec_env."
        )
    if isinstance(space := getattr(env, "observation_space", None), spaces.Space):
        _check_observation_space(space)
    wrapped = BaseAlgorithm._wrap_env(env, verbose, monitor_wrapper)
    observations = tidy_observation_space(wrapped.observation_space)
    actions = tidy_action_space(wrapped.action_space, rescales_actions)
    if (_KEPT.get() or observations is wrapped.observation_space) and actions is wrapped.action_space:
        return wrapped
    if observations is not wrapped.observation_space and unwrap_vec_normalize(wrapped) is not None:
        raise ValueError(
            f"VecNormalize would hand the model {wrapped.observation_space} unconverted. Under "
            f"VecNormalize, {_FLATTEN} first."
        )
    # Again, to transpose a Tuple's images.
    return BaseAlgorithm._wrap_env(VecTidySpaces(wrapped, observations, actions), verbose)


@contextmanager
def keeping_observations(space: spaces.Space | None) -> Iterator[None]:
    """If networks were made for ``space`` although it is untidy, environments are left as they are."""
    token = _KEPT.set(_KEPT.get() or (space is not None and tidy_observation_space(space) is not space))
    try:
        yield
    finally:
        _KEPT.reset(token)


def _check_observation_space(space: spaces.Space) -> None:
    for part in (parts_of(space) or {None: space}).values():
        if parts_of(part) is not None:
            raise ValueError(f"No SB3 algorithm takes the nested observation space {space}: {_FLATTEN}.")
        if not isinstance(part, ARRAY_SPACES):
            raise ValueError(
                f"No SB3 algorithm takes {part} as an observation. Turn it into arrays of a fixed shape, as "
                "with gymnasium.wrappers.TransformObservation."
            )
