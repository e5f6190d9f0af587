"""SB3's SAC, trained by ``SACLoss``."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import stable_baselines3
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from stable_baselines3.common.utils import FloatSchedule, update_learning_rate
from stable_baselines3.sac import policies
from stable_baselines3.sac.policies import SACPolicy
from tensordict.nn import TensorDictModule
from torch import Tensor, nn

from rl_plugins._torch_internals import set_mode
from rl_plugins.learner import TargetUpdate
from rl_plugins.learner.optimizer_group import OptimizerGroup
from rl_plugins.objectives import SACLoss
from rl_plugins.sb3._bridge import PlainInputs, share_memory
from rl_plugins.sb3._collection import OffPolicyCollection
from rl_plugins.sb3._replay import ReplayTraining
from rl_plugins.sb3._soft import PENALTIES, parse_ent_coef, tanh_gaussian_actor

_SB3_LOG_NAMES = {
    "alpha": "ent_coef",
    "loss_actor": "actor_loss",
    "loss_qvalue": "critic_loss",
    "loss_alpha": "ent_coef_loss",
}


class MlpPolicy(SACPolicy):
    """SB3's policy. It changes mode twice per step, so that is made cheap."""

    def set_training_mode(self, mode: bool) -> None:
        set_mode(self.actor, mode)
        set_mode(self.critic, mode)
        vars(self)["training"] = mode


class CnnPolicy(MlpPolicy, policies.CnnPolicy):
    """For images."""


class MultiInputPolicy(MlpPolicy, policies.MultiInputPolicy):
    """For Dict observations."""


class SAC(ReplayTraining, OffPolicyCollection, stable_baselines3.SAC):
    """SB3's ``SAC``: the same arguments, defaults, policies and files, and these keyword additions.

    Args:
        critic_learning_rate: a number or a schedule; by default, ``learning_rate``.
        ent_coef_learning_rate: the same, for α.
        reward_scale: multiplies the rewards in the critics' target.
        mean_penalty: weight of the policy's mean μ² in its loss.
        log_std_penalty: weight of its mean (log σ)².
        pre_tanh_penalty: weight of ‖u‖², where the action is tanh(u).
        max_grad_norm: the largest norm of all gradients together, or None.
        max_grad_value: the largest gradient entry, or None.
        compile: run each update as one compiled graph.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": MlpPolicy,
        "CnnPolicy": CnnPolicy,
        "MultiInputPolicy": MultiInputPolicy,
    }
    _action_spaces: ClassVar[tuple[type[spaces.Space], ...]] = (spaces.Box,)
    _action_space_advice: ClassVar[str] = "For discrete actions, use an algorithm such as DQN or PPO."
    _group: OptimizerGroup | None = None

    def __init__(
        self,
        policy: str | type[SACPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule = 3e-4,
        buffer_size: int = 1_000_000,
        learning_starts: int = 100,
        batch_size: int = 256,
        tau: float = 0.005,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] = 1,
        gradient_steps: int = 1,
        action_noise: ActionNoise | None = None,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int = 1,
        ent_coef: str | float = "auto",
        target_update_interval: int = 1,
        target_entropy: str | float = "auto",
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        use_sde_at_warmup: bool = False,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        critic_learning_rate: float | Schedule | None = None,
        ent_coef_learning_rate: float | Schedule | None = None,
        reward_scale: float = 1.0,
        mean_penalty: float = 0.0,
        log_std_penalty: float = 0.0,
        pre_tanh_penalty: float = 0.0,
        max_grad_norm: float | None = None,
        max_grad_value: float | None = None,
        compile: bool = False,
    ) -> None:
        if not parse_ent_coef(ent_coef)[1] and ent_coef_learning_rate is not None:
            raise ValueError(f"ent_coef={ent_coef!r} is fixed, so ent_coef_learning_rate would do nothing.")
        with self._explaining_action_space():
            super().__init__(
                policy,
                env,
                learning_rate=learning_rate,
                buffer_size=buffer_size,
                learning_starts=learning_starts,
                batch_size=batch_size,
                tau=tau,
                gamma=gamma,
                train_freq=train_freq,
                gradient_steps=gradient_steps,
                action_noise=action_noise,
                replay_buffer_class=replay_buffer_class,
                replay_buffer_kwargs=replay_buffer_kwargs,
                optimize_memory_usage=optimize_memory_usage,
                n_steps=n_steps,
                ent_coef=ent_coef,
                target_update_interval=target_update_interval,
                target_entropy=target_entropy,
                use_sde=use_sde,
                sde_sample_freq=sde_sample_freq,
                use_sde_at_warmup=use_sde_at_warmup,
                stats_window_size=stats_window_size,
                tensorboard_log=tensorboard_log,
                policy_kwargs=dict(policy_kwargs or {}),  # SB3 writes into it
                verbose=verbose,
                seed=seed,
                device=device,
                _init_setup_model=False,
            )
        self._init_learning(compile, max_grad_value)
        self.max_grad_norm = max_grad_norm  # type: ignore[assignment]
        self.critic_learning_rate, self.ent_coef_learning_rate = critic_learning_rate, ent_coef_learning_rate
        self.reward_scale, self.mean_penalty = reward_scale, mean_penalty
        self.log_std_penalty, self.pre_tanh_penalty = log_std_penalty, pre_tanh_penalty
        if _init_setup_model:
            self._setup_model()

    def _setup_model(self) -> None:
        self._check_setup()
        # Our buffer takes over SB3's arrays and gives the n-step returns, for Dict observations too.
        given, self.n_steps = (self.n_steps, self.replay_buffer_class), 1
        super()._setup_model()
        self.n_steps, self.replay_buffer_class = given
        assert self.replay_buffer is not None
        self._adopt_buffer(self.replay_buffer)
        if self.ent_coef_optimizer is not None and self.log_ent_coef is not None:  # a loss needs a Parameter
            self.log_ent_coef = nn.Parameter(self.log_ent_coef)
            self.ent_coef_optimizer.param_groups[0]["params"] = [self.log_ent_coef]
        self._reset_learner()

    def _optimizer(self) -> OptimizerGroup:
        optimizers = [self.actor.optimizer, self.critic.optimizer, self.ent_coef_optimizer]
        present = [optimizer for optimizer in optimizers if optimizer is not None]
        if self._group is None or self._group.optimizers != present:
            self._group = OptimizerGroup(present)
        return self._group

    def _build_loss(self) -> tuple[SACLoss, TargetUpdate]:
        loss = SACLoss(
            tanh_gaussian_actor(_MeanAndStd(self.actor), ["observation"]),
            TensorDictModule(_AllCritics(self.critic), ["observation", "action"], ["state_action_value"]),
            num_qvalue_nets=None,
            qvalue_coeff=0.5,
            fixed_alpha=self.ent_coef_optimizer is None,
            target_entropy=self.target_entropy,
            **self._loss_coefficients(),
        )
        if self.ent_coef_optimizer is not None:
            loss.log_alpha = self.log_ent_coef
        loss.make_value_estimator(gamma=self.gamma)
        updater = self._target_updater(loss, self.tau, self.target_update_interval)
        share_memory(self.critic_target, loss.target_qvalue_network_params)
        return loss, updater

    def _loss_coefficients(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("reward_scale", *PENALTIES)}

    def _update_loss_settings(self) -> None:
        super()._update_loss_settings()
        self._set_coefficients(target_entropy=float(self.target_entropy), **self._loss_coefficients())
        if self.ent_coef_optimizer is None:
            self.learner.loss.log_alpha.copy_(self.ent_coef_tensor.log())
        self._set_target_timetable(self.tau, self.target_update_interval)

    def _update_learning_rate(self, optimizers: Any) -> None:
        super()._update_learning_rate(optimizers)
        for optimizer, rate in (
            (self.critic.optimizer, self.critic_learning_rate),
            (self.ent_coef_optimizer, self.ent_coef_learning_rate),
        ):
            if optimizer is not None and rate is not None:
                update_learning_rate(optimizer, FloatSchedule(rate)(self._current_progress_remaining))

    def _choose_action(self, learning_starts: int, *args: Any) -> tuple[np.ndarray, np.ndarray]:
        if self.num_timesteps < learning_starts or not self._has_stock_acting():
            return super()._choose_action(learning_starts, *args)
        noise, _ = args
        scaled = self._act(self._last_obs)[0].cpu().numpy().reshape(-1, *(self.action_space.shape or ()))
        if noise is not None:
            scaled = np.clip(scaled + noise(), -1, 1)
        return self.policy.unscale_action(scaled), scaled

    def _acting_module(self) -> nn.Module:
        return self.actor

    def _acting_step(self, observation: Any, *state: Tensor) -> Sequence[Tensor]:
        return [self.actor(observation)]

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        """Take ``gradient_steps`` updates, and record what SB3 does, since callbacks read that."""
        super().train(gradient_steps, batch_size)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        if self._last_update is not None:
            for ours, theirs in _SB3_LOG_NAMES.items():
                self.logger.record(f"train/{theirs}", float(self._last_update.outputs[ours]))

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_group"]


class _MeanAndStd(PlainInputs):
    def compute(self, *inputs: Any) -> tuple[Tensor, Tensor]:
        actor: Any = self.network
        mean, log_std, extra = actor.get_action_dist_params(*inputs)
        if not actor.use_sde:
            return mean, log_std.exp()
        # For any one state, gSDE's noise is Gaussian with this variance.
        variance = extra["latent_sde"].square() @ actor.action_dist.get_std(log_std).square()
        return mean, (variance + actor.action_dist.epsilon).sqrt()


class _AllCritics(PlainInputs):
    def compute(self, *inputs: Any) -> Tensor:
        return torch.stack(self.network(*inputs), -2)
