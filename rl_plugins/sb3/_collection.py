"""Off-policy collection through SB3's own loop, with timings and no false transitions."""

import time
import warnings
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ConvertCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import MaybeCallback, RolloutReturn
from stable_baselines3.common.vec_env import VecEnv

from rl_plugins.sb3._base import LearnerAlgorithm
from rl_plugins.sb3._normalized_integers import mend_final_observations


class _EnvClock(BaseCallback):
    """Runs first after each ``env.step``, which directly follows the choice of action."""

    def __init__(self, seconds: dict[str, float]) -> None:
        super().__init__()
        self.seconds = seconds
        self.acted_at = 0.0

    def _on_step(self) -> bool:
        self.seconds["env"] += time.perf_counter() - self.acted_at
        return True


class OffPolicyCollection(LearnerAlgorithm, OffPolicyAlgorithm):
    """Times acting and the environment, and never stores a false transition."""

    _clock: _EnvClock

    def _choose_action(self, learning_starts: int, *args: Any) -> tuple[np.ndarray, np.ndarray]:
        """The action for the environment, and that for the buffer."""
        return super()._sample_action(learning_starts, *args)

    def _sample_action(
        self, learning_starts: int, action_noise: Any = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        start = time.perf_counter()
        actions = self._choose_action(learning_starts, action_noise, n_envs)
        self._clock.acted_at = time.perf_counter()
        self._seconds["acting"] += self._clock.acted_at - start
        return actions

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: Any,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        self._check_step(new_obs, reward, infos)
        if self._vec_normalize_env is None and type(new_obs) is np.ndarray and not np.count_nonzero(dones):
            # The usual step has no final observation to put in, and so needs none of SB3's copying.
            replay_buffer.add(self._last_obs, new_obs, buffer_action, reward, dones, infos)  # type: ignore[arg-type]
            self._last_original_obs, self._last_obs = self._last_obs, new_obs
        else:
            super()._store_transition(replay_buffer, buffer_action, new_obs, reward, dones, infos)
        if self._vec_normalize_env is not None:
            mend_final_observations(replay_buffer, self._vec_normalize_env, infos)
        self._last_episode_starts = dones
        self._on_stored(infos)

    def _on_stored(self, infos: list[dict[str, Any]]) -> None:
        if not all(info.get("reward_observed", True) for info in infos):
            warnings.warn(
                f"The environment marks rewards as not observed, but {type(self).__name__} trains on them as "
                "they come. GPBoundedDQN fills them in.",
                stacklevel=2,
            )

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, *args: Any, **kwargs: Any
    ) -> RolloutReturn:
        result = super().collect_rollouts(env, callback, *args, **kwargs)
        if not result.continue_training:
            # SB3 drops the step on which a callback stops it, and would resume from the observation before.
            names = ("replay_buffer", "buffer_actions", "new_obs", "rewards", "dones", "infos")
            step = {name: callback.locals[name] for name in names}
            self._update_info_buffer(step["infos"], step["dones"])
            self._store_transition(*step.values())
            self._episode_num += int(step["dones"].sum())
            self._on_step()
        return result

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        *args: Any,
    ) -> tuple[int, BaseCallback]:
        if reset_num_timesteps or self._last_obs is None:
            self._cut_trajectories()
        return super()._setup_learn(total_timesteps, callback, reset_num_timesteps, *args)

    def _cut_trajectories(self) -> None:
        """The environments are about to be reset: keep n-step returns from running across that."""
        buffer = self.replay_buffer
        if buffer is not None and buffer.size() and getattr(buffer, "n_steps", 1) > 1:
            newest = buffer.pos - 1
            buffer.timeouts[newest] = np.maximum(buffer.timeouts[newest], 1 - buffer.dones[newest])

    def _init_callback(self, callback: MaybeCallback, progress_bar: bool = False) -> BaseCallback:
        self._clock = _EnvClock(self._seconds)
        if callback is None:
            return super()._init_callback(self._clock, progress_bar)
        listed = callback if isinstance(callback, list) else [_as_callback(callback)]
        return super()._init_callback(CallbackList([self._clock, *listed]), progress_bar)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_clock"}

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_clock"]


def _as_callback(callback: Any) -> BaseCallback:
    return callback if isinstance(callback, BaseCallback) else ConvertCallback(callback)
