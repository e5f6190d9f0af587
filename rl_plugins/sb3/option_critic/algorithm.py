"""Option-Critic as an SB3 on-policy algorithm."""

from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule
from stable_baselines3.common.utils import FloatSchedule, LinearSchedule, obs_as_tensor
from stable_baselines3.common.vec_env import VecEnv
from torchrl.objectives import ValueEstimators

from rl_plugins.functional import anneal
from rl_plugins.learner import TargetUpdate
from rl_plugins.modules.option_critic import HEAD_KEYS
from rl_plugins.objectives import OptionCriticLoss
from rl_plugins.sb3._base import LearnerAlgorithm
from rl_plugins.sb3._bridge import as_tensordict_module, share_memory
from rl_plugins.sb3.option_critic.buffers import DictOptionRolloutBuffer, OptionRolloutBuffer
from rl_plugins.sb3.option_critic.policies import CnnPolicy, MlpPolicy, MultiInputPolicy

_FALLING_RATE = LinearSchedule(2e-3, 1e-5, 1.0)
_ROLLOUT_SIZE = 128
_FEWEST_STEPS = 5


class OptionCritic(LearnerAlgorithm, OnPolicyAlgorithm):
    """Option-Critic (Bacon, Harb and Precup 2017) with a deliberation cost (Harb et al. 2018).

    ``predict`` returns the active option as its state: pass that back in, with ``episode_start``.

    Args:
        learning_rate: a number or a schedule. The default falls linearly, which steadies the final policy.
        n_steps: steps per environment per update. By default, enough for 128 transitions, and at least 5.
        gae_lambda: λ of the returns; 1 gives plain n-step returns.
        ent_coef: weight of the entropy bonus, a number or a schedule.
        vf_coef: weight of the critic's loss.
        termination_margin: ξ, by which an option may trail the best and still be pushed to go on.
        deliberation_cost: taken from the reward wherever an option ends, and added to ξ; or a schedule.
        state_value: V in the termination advantage, ``"max"`` or ``"epsilon_greedy"``.
        exploration_fraction: the share of training over which ε, the chance of a random option, falls.
        exploration_final_eps: high by default, since an option that is never tried never improves.
        tau: how far the target network moves at each of its updates.
        target_update_interval: gradient updates between those of the target network.
        max_grad_norm: the largest gradient norm, or None.
        max_grad_value: the largest gradient entry, or None.
        compile: run each update as one compiled graph.

    The other arguments are those of SB3's ``A2C``.
    """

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
        learning_rate: float | Schedule = _FALLING_RATE,
        *,
        n_options: int = 4,
        n_steps: int | None = None,
        gamma: float = 0.99,
        gae_lambda: float = 0.9,
        ent_coef: float | Schedule = 0.001,
        vf_coef: float = 1.0,
        termination_margin: float = 0.0,
        deliberation_cost: float | Schedule = 0.0,
        state_value: str = "max",
        exploration_initial_eps: float = 1.0,
        exploration_final_eps: float = 0.3,
        exploration_fraction: float = 0.5,
        tau: float = 1.0,
        target_update_interval: int = 4,
        max_grad_norm: float | None = None,
        max_grad_value: float | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        compile: bool = False,
        _init_setup_model: bool = True,
    ) -> None:
        if n_steps is not None and n_steps < 1:
            raise ValueError(f"n_steps must be at least 1, got {n_steps}.")
        if "n_options" in (policy_kwargs or {}):
            raise ValueError("Pass n_options to OptionCritic itself, not in policy_kwargs.")
        with self._explaining_action_space():
            super().__init__(
                policy,  # type: ignore[arg-type]
                env,
                learning_rate=learning_rate,
                n_steps=n_steps or 0,
                gamma=gamma,
                gae_lambda=gae_lambda,
                ent_coef=ent_coef,  # type: ignore[arg-type]
                vf_coef=vf_coef,
                max_grad_norm=max_grad_norm,  # type: ignore[arg-type]
                use_sde=False,
                sde_sample_freq=-1,
                stats_window_size=stats_window_size,
                tensorboard_log=tensorboard_log,
                policy_kwargs=policy_kwargs,
                verbose=verbose,
                seed=seed,
                device=device,
                _init_setup_model=False,
                supported_action_spaces=(spaces.Discrete,),
            )
        self._init_learning(compile, max_grad_value)
        self.n_options = n_options
        self.termination_margin = termination_margin
        self.deliberation_cost = deliberation_cost
        self.state_value = state_value
        self.exploration_initial_eps = exploration_initial_eps
        self.exploration_final_eps = exploration_final_eps
        self.exploration_fraction = exploration_fraction
        self.tau = tau
        self.target_update_interval = target_update_interval
        self._last_options = np.zeros(0, np.int64)
        if _init_setup_model:
            self._setup_model()

    def _setup_model(self) -> None:
        self._check_setup()
        self._check_exploration(
            self.exploration_initial_eps, self.exploration_final_eps, self.exploration_fraction
        )
        self._setup_lr_schedule()
        self.set_random_seed(self.seed)
        self.n_steps = self.n_steps or max(_ROLLOUT_SIZE // self.n_envs, _FEWEST_STEPS)
        is_dict = isinstance(self.observation_space, spaces.Dict)
        kind: type[OptionRolloutBuffer] = DictOptionRolloutBuffer if is_dict else OptionRolloutBuffer
        self.rollout_buffer = kind(
            self.n_steps, self.observation_space, self.action_space, self.device, n_envs=self.n_envs
        )
        policy: Any = self.policy_class(
            self.observation_space, self.action_space, self.lr_schedule, self.n_options, **self.policy_kwargs
        )
        self.policy = policy.to(self.device)
        self.policy.epsilon.fill_(self.exploration_initial_eps)
        self._reset_learner()

    def _build_loss(self) -> tuple[OptionCriticLoss, TargetUpdate]:
        network = as_tensordict_module(self.policy.network, HEAD_KEYS)
        loss = OptionCriticLoss(network, state_value=self.state_value, **self._loss_coefficients())
        loss.make_value_estimator(ValueEstimators.TDLambda, gamma=self.gamma, lmbda=self.gae_lambda)
        updater = TargetUpdate(loss, tau=self.tau, interval=self.target_update_interval)
        updater.counter = self._n_updates % self.target_update_interval
        share_memory(self.policy.network_target, loss.target_network_params)
        return loss, updater

    def _loss_coefficients(self) -> dict[str, Any]:
        remaining = max(self._current_progress_remaining, 0.0)
        return {
            "entropy_coeff": FloatSchedule(self.ent_coef)(remaining),
            "critic_coeff": self.vf_coef,
            "termination_margin": self.termination_margin,
            "deliberation_cost": FloatSchedule(self.deliberation_cost)(remaining),
        }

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
            with self._timed("env"):
                new_obs, rewards, dones, infos = env.step(actions)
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

    @torch.no_grad()
    def _decide(self, observation: Any, starts: np.ndarray, options: np.ndarray) -> list[np.ndarray]:
        state, is_first = (torch.as_tensor(array, device=self.device) for array in (options, starts))
        decision = self.policy.act(obs_as_tensor(observation, self.device), state, is_first, False)
        return [tensor.cpu().numpy() for tensor in decision]

    def train(self) -> None:
        """One update on the rollout."""
        with self._timed("optimizing"):
            self._prepare_updates()
            for name, value in self._loss_coefficients().items():
                setattr(self.learner.loss, name, value)
            self.learner.loss.value_estimator.lmbda.fill_(self.gae_lambda)
            self._update(self.rollout_buffer.as_tensordict(float(self.policy.epsilon)))

    def _record_diagnostics(self) -> None:
        super()._record_diagnostics()
        rollout = self.rollout_buffer
        self.logger.record("rollout/exploration_rate", float(self.policy.epsilon))
        self.logger.record("rollout/buffer_size", rollout.size() * self.n_envs)
        for option in range(self.n_options):
            self.logger.record(f"options/use_{option}", float((rollout.options == option).mean()))
        starts = (rollout.switched | (rollout.episode_starts > 0)).sum()
        self.logger.record("options/mean_duration", rollout.options.size / max(int(starts), 1))

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 100,
        tb_log_name: str = "OptionCritic",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> "OptionCritic":
        return super().learn(
            total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar
        )
