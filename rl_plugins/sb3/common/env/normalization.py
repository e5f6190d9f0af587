"""Data as it was before ``VecNormalize``, and final observations."""

from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.vec_env import VecEnvWrapper, VecNormalize

from rl_plugins.sb3.common.buffers.rollout_buffers import write_at

FINAL = "terminal_observation"
ORIGINAL_FINAL = "original_terminal_observation"


def store_as_floats(buffer: RolloutBuffer, normalizer: VecNormalize) -> None:
    """A rollout holds normalized observations in the dtype of its space, which would truncate them."""
    if not normalizer.norm_obs:
        return
    space = buffer.observation_space
    if isinstance(space, spaces.Dict):
        keys = normalizer.norm_obs_keys or ()
        floats: Any = spaces.Dict([(key, _as_floats(x) if key in keys else x) for key, x in space.items()])
    else:
        floats = _as_floats(space)
    if floats != space:
        buffer.observation_space = floats
        buffer.reset()


def _as_floats(space: spaces.Space) -> spaces.Space:
    return space if np.dtype(space.dtype).kind == "f" else spaces.Box(-np.inf, np.inf, space.shape)


def normalizers(env: Any) -> list[VecNormalize]:
    """An environment's ``VecNormalize`` wrappers, outermost first."""
    inner = normalizers(env.venv) if isinstance(env, VecEnvWrapper) else []
    return [env, *inner] if isinstance(env, VecNormalize) else inner


def observation_normalizers(env: Any) -> list[VecNormalize]:
    """Those of an environment's wrappers that normalize observations."""
    return [layer for layer in normalizers(env) if layer.norm_obs]


def original_observation(normalizer: VecNormalize | None, latest: Any) -> Any:
    """The ``latest`` observation, with the parts that were normalized as they were before."""
    if normalizer is None or not normalizer.norm_obs:
        return latest
    return _with_original_parts(normalizer, latest, normalizer.get_original_obs())


def _with_original_parts(normalizer: VecNormalize, latest: Any, original: Any) -> Any:
    if isinstance(latest, dict):
        return latest | {key: original[key] for key in normalizer.norm_obs_keys or ()}
    return original


def original_reward(normalizer: VecNormalize | None, latest: np.ndarray) -> np.ndarray:
    return normalizer.get_original_reward() if normalizer is not None and normalizer.norm_reward else latest


def with_finals(observation: Any, infos: Any, normalizer: VecNormalize | None = None) -> Any:
    """Where a step led: ``observation``, but the final one where an episode ended.

    With a ``normalizer``, ``observation`` is an original one, and so is the result.
    """
    following = observation.copy() if type(observation) is np.ndarray else deepcopy(observation)
    for env, info in enumerate(infos):
        if (final := info.get(FINAL)) is not None:
            write_at(following, env, final if normalizer is None else _original_final(normalizer, info))
    return following


def _original_final(normalizer: VecNormalize, info: dict[str, Any]) -> Any:
    """Undoing the normalization, as SB3 does, cannot undo the clipping."""
    if ORIGINAL_FINAL in info and normalizer.norm_obs:
        return _with_original_parts(normalizer, info[FINAL], info[ORIGINAL_FINAL])
    return normalizer.unnormalize_obs(info[FINAL])


def require_outermost(normalizer: Any, observation: Any, rewards: np.ndarray | None = None) -> None:
    """Raise if a wrapper outside ``normalizer`` has changed the latest data that it normalized."""
    pairs = []
    if normalizer.norm_obs:
        expected, keys = normalizer.normalize_obs(normalizer.old_obs), normalizer.norm_obs_keys
        given = observation if isinstance(observation, dict) else {}
        parts = [(given.get(key, ()), expected[key]) for key in keys] if keys else [(observation, expected)]
        pairs += [("observations", *part) for part in parts]
    if normalizer.norm_reward and rewards is not None:
        pairs.append(("rewards", rewards, normalizer.normalize_reward(normalizer.old_reward)))
    for what, found, normalized in pairs:
        if np.shape(found) != normalized.shape or not np.array_equal(found, normalized, equal_nan=True):
            raise ValueError(
                f"A wrapper outside VecNormalize changes the {what}. Replay buffers and constraints take "
                "them from before VecNormalize, and so would miss that: put VecNormalize outermost, as in "
                "VecNormalize(VecFrameStack(env, n)). On the command line, replace frame_stack by "
                "env_wrapper: [{gymnasium.wrappers.FrameStackObservation: {stack_size: n}}]."
            )
