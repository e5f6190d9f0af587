"""What both forms of Option-Critic share: setting up, collecting with options, and their logs."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from stable_baselines3.common.utils import FloatSchedule
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor

from rl_plugins.functional import anneal
from rl_plugins.sb3._base import LearnerAlgorithm
from rl_plugins.sb3._bridge import clip_actions
from rl_plugins.sb3.option_critic.buffers import DictOptionRolloutBuffer, OptionRolloutBuffer
from rl_plugins.sb3.option_critic.policies import CnnPolicy, MlpPolicy, MultiInputPolicy

_FEWEST_STEPS = 5


class OptionCollection(LearnerAlgorithm, OnPolicyAlgorithm):
    """An on-policy algorithm that acts through options. A subclass adds the loss and ``train``."""

    _action_spaces = (spaces.Discrete, spaces.Box)
    _action_space_advice = "Flatten the choices into one Discrete action, or use PPO."
    _rollout_size: ClassVar[int]  # transitions per rollout when n_steps is not given
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": MlpPolicy,
        "CnnPolicy": CnnPolicy,
        "MultiInputPolicy": MultiInputPolicy,
    }
    policy: MlpPolicy  # type: ignore[assignment]
    rollout_buffer: OptionRolloutBuffer

    def __init__(
        self,
        policy: str | type[MlpPolicy],
        env: GymEnv | str,
        *,
        n_options: int,
        n_steps: int | None,
        termination_margin: float,
        deliberation_cost: float | Schedule,
        state_value: str,
        exploration: tuple[float, float, float],
        **kwargs: Any,
    ) -> None:
        if n_steps is not None and n_steps < 1:
            raise ValueError(f"n_steps must be at least 1, got {n_steps}.")
        if "n_options" in (kwargs["policy_kwargs"] or {}):
            raise ValueError(f"Pass n_options to {type(self).__name__} itself, not in policy_kwargs.")
        if "has_target" in (kwargs["policy_kwargs"] or {}):
            raise ValueError(f"{type(self).__name__} sets has_target itself; leave it out of policy_kwargs.")
        with self._explaining_action_space():
            super().__init__(
                policy,  # type: ignore[arg-type]
                env,
                n_steps=n_steps or 0,
                use_sde=False,
                sde_sample_freq=-1,
                _init_setup_model=False,
                supported_action_spaces=self._action_spaces,
                **kwargs,
            )
        self.n_options = n_options
        self.termination_margin = termination_margin
        self.deliberation_cost = deliberation_cost
        self.state_value = state_value
        self.exploration_initial_eps, self.exploration_final_eps, self.exploration_fraction = exploration
        self._last_options = np.zeros(0, np.int64)

    def _setup_model(self) -> None:
        self._check_setup()
        self._check_exploration(
            self.exploration_initial_eps, self.exploration_final_eps, self.exploration_fraction
        )
        self._setup_lr_schedule()
        self.set_random_seed(self.seed)
        self.n_steps = self.n_steps or max(self._rollout_size // self.n_envs, _FEWEST_STEPS)
        is_dict = isinstance(self.observation_space, spaces.Dict)
        kind: type[OptionRolloutBuffer] = DictOptionRolloutBuffer if is_dict else OptionRolloutBuffer
        self.rollout_buffer = kind(
            self.n_steps, self.observation_space, self.action_space, self.device, n_envs=self.n_envs
        )
        policy: Any = self.policy_class(
            self.observation_space,
            self.action_space,
            self.lr_schedule,
            self.n_options,
            **self._policy_arguments(),
        )
        self.policy = policy.to(self.device)
        self.policy.epsilon.fill_(self.exploration_initial_eps)
        self._reset_learner()

    def _policy_arguments(self) -> dict[str, Any]:
        return self.policy_kwargs

    def _loss_coefficients(self) -> dict[str, Any]:
        remaining = max(self._current_progress_remaining, 0.0)
        return {
            "entropy_coeff": FloatSchedule(self.ent_coef)(remaining),
            "critic_coeff": float(self.vf_coef),
            "termination_margin": float(self.termination_margin),
            "deliberation_cost": FloatSchedule(self.deliberation_cost)(remaining),
        }

    def _update_loss_settings(self) -> None:
        super()._update_loss_settings()
        self.learner.loss.value_estimator.lmbda.fill_(self.gae_lambda)
        self._set_coefficients(**self._loss_coefficients())

    def collect_rollouts(  # type: ignore[override]
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: OptionRolloutBuffer, n_rollout_steps: int
    ) -> bool:
        """Fill the buffer. SB3's own loop carries no state, and adds V, not U, to the reward at a timeout."""
        assert self._last_obs is not None and self._last_episode_starts is not None
        if len(self._last_options) != env.num_envs:
            self._last_options = np.zeros(env.num_envs, np.int64)
        self.policy.set_training_mode(False)
        progress = self.num_timesteps / self._total_timesteps / self.exploration_fraction
        self.policy.epsilon.fill_(anneal(self.exploration_initial_eps, self.exploration_final_eps, progress))
        rollout_buffer.reset()
        callback.on_rollout_start()
        for n_steps in range(n_rollout_steps):  # noqa: B007  (callbacks read SB3's usual local names)
            before: tuple[Any, Any, Any] = (self._last_obs, self._last_episode_starts, self._last_options)
            with self._timed("acting"):
                actions, options, switched = self._decide(*before)
                clipped_actions = clip_actions(actions, self.action_space)
            with self._timed("env"):
                new_obs, rewards, dones, infos = env.step(clipped_actions)
            self._check_step(new_obs, rewards, infos)
            self.num_timesteps += env.num_envs
            # Before the callback, so that stopping or saving there leaves the model in step with the env.
            self._last_obs, self._last_episode_starts, self._last_options = new_obs, dones, options  # type: ignore[assignment]
            callback.update_locals(locals())
            keep_going = callback.on_step()
            self._update_info_buffer(infos, dones)
            if not keep_going:
                return False
            rollout_buffer.add_step(*before, (actions, options, switched), (new_obs, rewards, dones, infos))
        callback.update_locals(locals())
        callback.on_rollout_end()
        return True

    def _decide(self, observation: Any, starts: np.ndarray, options: np.ndarray) -> list[np.ndarray]:
        return [tensor.cpu().numpy() for tensor in self._act(observation, options, starts)]

    def _acting_step(self, observation: Any, *state: Tensor) -> Sequence[Tensor]:
        options, is_first = state
        return self.policy.act(observation, options, is_first, False)

    def _record_diagnostics(self) -> None:
        super()._record_diagnostics()
        rollout = self.rollout_buffer
        self.logger.record("rollout/exploration_rate", float(self.policy.epsilon))
        self.logger.record("rollout/buffer_size", rollout.size() * self.n_envs)
        for option in range(self.n_options):
            self.logger.record(f"options/use_{option}", float((rollout.options == option).mean()))
        starts = (rollout.switched | (rollout.episode_starts > 0)).sum()
        self.logger.record("options/mean_duration", rollout.options.size / max(int(starts), 1))
