"""The on-policy loop: SB3's, with an agent's state and columns, timings, and no false transitions."""

import time
from typing import Any, Self

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from rl_plugins._util.memory import require_memory
from rl_plugins._util.tensors import as_tensors
from rl_plugins.sb3.common.algorithm import Algorithm
from rl_plugins.sb3.common.buffers.rollout_buffers import Step
from rl_plugins.sb3.common.buffers.sizes import transition_bytes
from rl_plugins.sb3.common.constraints import ConstrainedStep, priced_rewards
from rl_plugins.sb3.common.env.normalization import normalizers, store_as_floats
from rl_plugins.sb3.common.policy import clip_actions


class OnPolicy(Algorithm, OnPolicyAlgorithm):
    """Collects rollouts with the agent. A subclass stores each ``Step``, and shows the recipe its buffer."""

    def _store_step(self, buffer: Any, step: Step) -> None:
        buffer.add_step(step)

    def _start_rollout(self, buffer: Any, n_steps: int) -> None:
        buffer.reset()

    def _end_rollout(self, buffer: Any) -> dict[str, Any]:
        """Complete a full buffer. Callbacks find what this returns among their locals."""
        return {}

    def _change_gamma(self, value: float) -> None:
        self.rollout_buffer.gamma = value  # SB3's buffer computes advantages with copies of these two

    def _change_gae_lambda(self, value: float) -> None:
        self.rollout_buffer.gae_lambda = value

    def _check_setup(self) -> None:
        super()._check_setup()
        self.n_steps = self.recipe.rollout_length()
        needed = self.n_steps * self.n_envs * transition_bytes(self.observation_space, self.action_space, 1)
        require_memory(needed, f"A rollout of n_steps={self.n_steps}")

    def _restore_normalization(self, env: Any) -> None:
        if self._normalizes_observations is None and env is not None and not normalizers(env):
            raise ValueError(
                "This model trained under VecNormalize, and its file holds no statistics. Wrap the "
                "environment with VecNormalize.load."
            )
        super()._restore_normalization(env)

    def _setup_learn(self, *args: Any, **kwargs: Any) -> Any:
        if self._vec_normalize_env is not None:
            store_as_floats(self.rollout_buffer, self._vec_normalize_env)
        return super()._setup_learn(*args, **kwargs)

    def learn(self, total_timesteps: int, *args: Any, **kwargs: Any) -> Self:
        """Train for ``total_timesteps``, and return the model. The other arguments are SB3's:

        ``callback``, ``log_interval``, ``tb_log_name``, ``reset_num_timesteps`` and ``progress_bar``.
        """
        with self._interruptible():
            return super().learn(total_timesteps, *args, **kwargs)

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: Any, n_rollout_steps: int
    ) -> bool:
        """Fill the buffer. Callbacks see SB3's local names, and the agent's columns by theirs."""
        self.policy.set_training_mode(False)
        self._start_rollout(rollout_buffer, n_rollout_steps)
        self.recipe.on_rollout_start()
        self._draw_exploration_noise()
        callback.on_rollout_start()
        has_user_hooks = self._start_acting(callback)
        for n_steps in range(n_rollout_steps):
            start = time.perf_counter()
            if self.sde_sample_freq > 0 and n_steps % self.sde_sample_freq == 0:
                self._draw_exploration_noise()
            before: tuple[Any, Any, Any] = (self._last_obs, self._last_episode_starts, self._last_state)
            actions, state, columns = self._act(before[2], before[1])
            clipped_actions = self._for_environment(actions)
            if constrained := self._constraints and ConstrainedStep(self, clipped_actions, before[2]):
                clipped_actions = constrained.actions
            self._seconds["acting"] += time.perf_counter() - start
            new_obs, rewards, dones, infos = self._step_env(env, clipped_actions)
            if constrained:
                constrained.finish(new_obs, rewards, dones, infos)
            # A SubprocVecEnv passes integer rewards on, which would truncate what a timeout adds.
            rewards = rewards.astype(np.float32, copy=False)
            observed = self._observed(state, clipped_actions, new_obs, rewards, infos)
            self.num_timesteps += env.num_envs
            if has_user_hooks:
                obs_tensor = as_tensors(before[0], self.device)
                callback.update_locals(locals() | columns)
            try:
                keep_going = callback.on_step()
            finally:  # the environment has moved on, even if training stops here
                self._last_obs, self._last_episode_starts, self._last_state = new_obs, dones, observed
                self._is_mid_step = False
            self._update_info_buffer(infos, dones)
            if not keep_going:
                return False
            if constrained and constrained.prices:
                rewards = priced_rewards(self, rewards, infos)
            self._store_step(rollout_buffer, Step(*before, actions, columns, new_obs, rewards, dones, infos))
        with self._timed("optimizing"):
            callback.update_locals(locals() | self._end_rollout(rollout_buffer))
        callback.on_rollout_end()
        return True

    def _draw_exploration_noise(self) -> None:
        if self.use_sde:
            with torch.no_grad():
                self.policy.reset_noise(self.n_envs)

    def _for_environment(self, actions: np.ndarray) -> np.ndarray:
        if self.policy.squash_output and isinstance(self.action_space, spaces.Box):
            return self.policy.unscale_action(actions)
        return clip_actions(actions, self.action_space)

    def train(self) -> None:
        """The recipe's ``update``. SB3's figures are recorded at once, since callbacks read them."""
        figures, logger = self._update(), self.logger
        for name, value in figures.items():
            logger.record(f"train/{name}", value)
        logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        if self.verbose >= 1 and (kl := getattr(self.recipe, "stopping_kl", None)) is not None:
            print(f"Stopping early in epoch {figures['epochs'] - 1}: the KL reached {kl:.3g}.")

    def _record_diagnostics(self) -> None:
        super()._record_diagnostics()
        self.logger.record("rollout/buffer_size", self.rollout_buffer.size() * self.n_envs)
