"""What ``PPO`` and ``A2C`` share: collecting into SB3's rollout buffer, and reading batches from it."""

import time
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor
from torch.distributions import Distribution
from torchrl.modules.distributions.utils import has_analytic_kl

from rl_plugins.learner.batch import FlatBatch
from rl_plugins.sb3._bridge import clip_actions, observation_leaves
from rl_plugins.sb3._policy_gradient import AdvantageTraining
from rl_plugins.sb3.actor_critic.policies import CnnPolicy, MlpPolicy, MultiInputPolicy


class ActorCriticRollouts(AdvantageTraining, OnPolicyAlgorithm):
    """SB3's on-policy loop, with timings, and safe to resume after a callback stops it."""

    _action_spaces = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
    _action_space_advice = "Wrap the environment so that it takes one of those."
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": MlpPolicy,
        "CnnPolicy": CnnPolicy,
        "MultiInputPolicy": MultiInputPolicy,
    }
    normalize_advantage: bool

    def _setup_model(self) -> None:
        self._check_setup()
        if self.n_steps < 1:
            raise ValueError(f"n_steps must be at least 1, got {self.n_steps}.")
        super()._setup_model()
        self._reset_learner()

    def _reset_learner(self) -> None:
        super()._reset_learner()
        self._update_loss_settings()

    def _update_loss_settings(self) -> None:
        self._set_coefficients(entropy_coeff=self.ent_coef, critic_coeff=self.vf_coef)
        vars(self.learner.loss)["normalize_advantage"] = self.normalize_advantage

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RolloutBuffer, n_rollout_steps: int
    ) -> bool:
        """Fill the buffer. Callbacks see the local names and the ``_last_obs`` that they would under SB3."""
        self.policy.set_training_mode(False)
        rollout_buffer.reset()
        self._draw_exploration_noise()
        callback.on_rollout_start()
        for n_steps in range(n_rollout_steps):
            start = time.perf_counter()
            if self.sde_sample_freq > 0 and n_steps % self.sde_sample_freq == 0:
                self._draw_exploration_noise()
            obs_tensor = obs_as_tensor(self._last_obs, self.device)  # type: ignore[arg-type]
            chosen, values, log_probs = self._act(self._last_obs)
            actions = chosen.cpu().numpy()
            clipped_actions = self._for_environment(actions)
            acted = time.perf_counter()
            new_obs, rewards, dones, infos = env.step(clipped_actions)
            self._seconds["acting"] += acted - start
            self._seconds["env"] += time.perf_counter() - acted
            # A SubprocVecEnv passes integer rewards on, which would truncate what a timeout adds.
            rewards = rewards.astype(np.float32, copy=False)
            self._check_step(new_obs, rewards, infos)
            self.num_timesteps += env.num_envs
            callback.update_locals(locals())
            try:
                keep_going = callback.on_step()
            finally:  # the environment has moved on, even if training stops here
                before: tuple[Any, Any] = (self._last_obs, self._last_episode_starts)
                self._last_obs, self._last_episode_starts = new_obs, dones  # type: ignore[assignment]
            self._update_info_buffer(infos, dones)
            if not keep_going:
                return False
            self._bootstrap_timeouts(rewards, dones, infos)
            rollout_buffer.add(before[0], actions, rewards, before[1], values, log_probs)
        with self._timed("optimizing"), torch.no_grad():
            values = self.policy.predict_values(self.policy.obs_to_tensor(new_obs)[0])  # type: ignore[arg-type]
            rollout_buffer.compute_returns_and_advantage(last_values=values, dones=dones)
        callback.update_locals(locals())
        callback.on_rollout_end()
        return True

    def _acting_step(self, observation: Any, *state: Tensor) -> Sequence[Tensor]:
        return self.policy(observation)

    def _draw_exploration_noise(self) -> None:
        if self.use_sde:
            with torch.no_grad():
                self.policy.reset_noise(self.n_envs)

    def _for_environment(self, actions: np.ndarray) -> np.ndarray:
        if self.policy.squash_output and isinstance(self.action_space, spaces.Box):
            return self.policy.unscale_action(actions)
        return clip_actions(actions, self.action_space)

    def _bootstrap_timeouts(
        self, rewards: np.ndarray, dones: np.ndarray, infos: list[dict[str, Any]]
    ) -> None:
        """SB3's buffer treats every end as terminal, so it expects γV(final observation) in the reward."""
        for env in dones.nonzero()[0]:
            final = infos[env].get("terminal_observation")
            if final is not None and infos[env].get("TimeLimit.truncated", False):
                with self._timed("acting"), torch.no_grad():
                    value = self.policy.predict_values(self.policy.obs_to_tensor(final)[0])
                rewards[env] += (self.gamma * value).item()

    def _batches(self, size: int | None) -> Iterator[FlatBatch]:
        for sample in self.rollout_buffer.get(size):
            entries = {
                **observation_leaves(sample.observations),
                "action": self._as_scored(sample.actions),
                "action_log_prob": sample.old_log_prob,
                "state_value": sample.old_values,
                "advantage": sample.advantages,
                "value_target": sample.returns,
            }
            yield FlatBatch(entries, (len(sample.actions),))

    def _as_scored(self, actions: Tensor) -> Tensor:
        """The buffer's actions as ``evaluate_actions`` takes them."""
        return actions.long().flatten() if isinstance(self.action_space, spaces.Discrete) else actions

    def _policy_parts(self, observations: Any, rows: slice) -> Sequence[Distribution]:
        buffer = self.rollout_buffer
        actions = buffer.to_torch(buffer.actions.reshape(-1, buffer.action_dim)[rows]).float()
        self._take_distribution()
        self.policy.evaluate_actions(observations, self._as_scored(actions))
        found = self._take_distribution()
        parts = found if isinstance(found, list) else [found]
        # A custom policy may use a distribution for which torch knows no KL.
        return parts if all(isinstance(x, Distribution) and has_analytic_kl(x, x) for x in parts) else []

    def __getstate__(self) -> dict[str, Any]:
        self._take_distribution()  # it holds the last update's graph, which cannot be copied
        return super().__getstate__()
