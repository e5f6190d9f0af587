"""Integer observations under ``VecNormalize``, which SB3's buffers would truncate once normalized."""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer, RolloutBuffer
from stable_baselines3.common.vec_env import VecNormalize

from rl_plugins.sb3.common.sizes import stores_plain_arrays


def store_as_floats(buffer: RolloutBuffer, normalizer: VecNormalize) -> None:
    """A rollout holds normalized observations, in the dtype of its space."""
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


def mend_final_observations(
    buffer: ReplayBuffer, normalizer: VecNormalize, infos: list[dict[str, Any]]
) -> None:
    """Rewrite those of the newest row, which SB3 has passed through an array of the environment's dtype."""
    if not normalizer.norm_obs or buffer.optimize_memory_usage or not stores_plain_arrays(type(buffer)):
        return
    for env, info in enumerate(infos):
        if (final := info.get("terminal_observation")) is None:
            continue
        arrays: Any = (buffer.next_observations, normalizer.unnormalize_obs(final), normalizer.old_obs)
        parts = [[x[key] for x in arrays] for key in final] if isinstance(final, dict) else [arrays]
        for store, value, given in parts:
            if given.dtype.kind != "f":
                store[buffer.pos - 1, env] = np.rint(value)
