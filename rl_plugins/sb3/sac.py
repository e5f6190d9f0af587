"""SB3's SAC, trained by ``SACLoss``."""

from typing import Any

import numpy as np
import stable_baselines3
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.distributions import (
    SquashedDiagGaussianDistribution,
    StateDependentNoiseDistribution,
)
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from stable_baselines3.common.utils import FloatSchedule, update_learning_rate
from stable_baselines3.sac import policies
from stable_baselines3.sac.policies import SACPolicy
from torch import Tensor, nn

from rl_plugins.learner.graph.cache import Mode
from rl_plugins.learner.optimizer_group import OptimizerGroup
from rl_plugins.modules import Agent
from rl_plugins.objectives import SACLoss
from rl_plugins.objectives._networks import LiveNetwork
from rl_plugins.sb3.common import offline
from rl_plugins.sb3.common.acting import PolicyAgent
from rl_plugins.sb3.common.arguments import by_name, pass_on
from rl_plugins.sb3.common.defaults import Default
from rl_plugins.sb3.common.extractors import make_extractor
from rl_plugins.sb3.common.off_policy import OffPolicy
from rl_plugins.sb3.common.policy import SavablePolicy, set_mode
from rl_plugins.sb3.common.replay import require_same_gamma
from rl_plugins.sb3.common.settings import FINITE_OR_TEXT, WEIGHT, setting
from rl_plugins.sb3.common.soft import PENALTIES, parse_ent_coef, tanh_gaussian_actor

_LEARNING_RATE = Default(3e-4)
_SB3_LOG_NAMES = {"ent_coef": "alpha", "actor_loss": "loss_actor", "critic_loss": "loss_qvalue"}


class MlpPolicy(SavablePolicy, SACPolicy):
    """SB3's policy. It changes mode twice per step, so that is made cheap."""

    make_features_extractor = make_extractor

    def set_training_mode(self, mode: bool) -> None:
        set_mode(self.actor, mode)
        set_mode(self.critic, mode)
        vars(self)["training"] = mode


class CnnPolicy(MlpPolicy, policies.CnnPolicy):
    """For images."""


class MultiInputPolicy(MlpPolicy, policies.MultiInputPolicy):
    """For Dict observations."""


class SAC(OffPolicy, stable_baselines3.SAC):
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
        compile: True runs updates and acting as compiled graphs, and ``"trace"`` as traced ones.
            ``"background"`` trains eagerly while it compiles.
    """

    policy_aliases = by_name(MlpPolicy, CnnPolicy, MultiInputPolicy)
    _name = "SAC"
    _added_policy_kwargs = ("use_sde",)
    _action_spaces = (spaces.Box,)
    _action_space_advice = "For discrete actions, use an algorithm such as DQN or PPO."
    _unsaved = ("_group",)
    _group: OptimizerGroup | None = None

    ent_coef = setting(FINITE_OR_TEXT)
    target_entropy = setting(FINITE_OR_TEXT)
    critic_learning_rate: float | Schedule | None = setting(WEIGHT)
    ent_coef_learning_rate: float | Schedule | None = setting(WEIGHT)
    reward_scale: float = setting(WEIGHT)
    mean_penalty: float = setting(WEIGHT)
    log_std_penalty: float = setting(WEIGHT)
    pre_tanh_penalty: float = setting(WEIGHT)
    # For code that reads these of any off-policy model. SAC samples uniformly.
    prioritized, prioritized_beta = property(lambda _: False), property(lambda _: 1.0)

    def __init__(
        self,
        policy: str | type[SACPolicy],
        env: GymEnv | str | tuple[spaces.Space, spaces.Space],
        learning_rate: float | Schedule = _LEARNING_RATE,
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
        compile: Mode = False,
    ) -> None:
        if not parse_ent_coef(ent_coef)[1] and ent_coef_learning_rate is not None:
            raise ValueError(f"ent_coef={ent_coef!r} is fixed, so ent_coef_learning_rate would do nothing.")
        require_same_gamma(gamma, replay_buffer_kwargs)
        self._default_rate = None
        if isinstance(learning_rate, Default):  # learn_offline has a default of its own
            self._default_rate = learning_rate = float(learning_rate)
        super().__init__(**pass_on(SAC, locals()))

    def _setup_model(self) -> None:
        super()._setup_model()
        if self.ent_coef_optimizer is not None and self.log_ent_coef is not None:  # so that the loss lists it
            self.log_ent_coef = nn.Parameter(self.log_ent_coef)
            self.ent_coef_optimizer.param_groups[0]["params"] = [self.log_ent_coef]

    def _optimizer(self) -> OptimizerGroup:
        optimizers = [self.actor.optimizer, self.critic.optimizer, self.ent_coef_optimizer]
        present = [optimizer for optimizer in optimizers if optimizer is not None]
        if self._group is None or self._group.optimizers != present:
            self._group = OptimizerGroup(present)
        return self._group

    def _loss_parts(self) -> dict[str, Any]:
        networks = {name: getattr(self, name) for name in ("actor", "critic", "critic_target")}
        log_alpha = None if self.ent_coef_optimizer is None else self.log_ent_coef
        return networks | {"log_alpha": log_alpha, "pessimism": self._pessimism}

    @staticmethod
    def _build_loss(  # type: ignore[override]
        actor: Any, critic: Any, critic_target: Any, log_alpha: Any, pessimism: float = 0.0
    ) -> SACLoss:
        inputs = ["observation", "action"]
        loss = SACLoss(
            tanh_gaussian_actor(actor, ["observation"], _mean_and_std),
            LiveNetwork(critic, inputs, ["state_action_value"], critic_target, call=_all_critics),
            num_qvalue_nets=None,
            qvalue_coeff=0.5,
            fixed_alpha=log_alpha is None,
            target_entropy=0.0,
            pessimism=pessimism,
        )
        if log_alpha is not None:
            del loss.log_alpha
            loss.log_alpha = log_alpha
        return loss

    def _loss_coefficients(self) -> dict[str, float]:
        own = {name: getattr(self, name) for name in ("reward_scale", "target_entropy", *PENALTIES)}
        if self.ent_coef_optimizer is None:
            own["log_alpha"] = float(self.ent_coef_tensor.log())
        return super()._loss_coefficients() | own

    def _target_timetable(self) -> tuple[float, int]:
        return self.tau, self.target_update_interval

    def _update_learning_rate(self, optimizers: Any) -> None:
        super()._update_learning_rate(optimizers)
        for optimizer, rate in (
            (self.critic.optimizer, self.critic_learning_rate),
            (self.ent_coef_optimizer, self.ent_coef_learning_rate),
        ):
            if optimizer is not None and rate is not None:
                update_learning_rate(optimizer, FloatSchedule(rate)(self._current_progress_remaining))

    def _agent(self) -> Agent:
        return PolicyAgent(self.policy.actor)

    def _acting_module(self) -> nn.Module:
        return self.policy.actor

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        if self.num_timesteps < learning_starts or not self._has_stock_acting():
            return super()._sample_action(learning_starts, action_noise, n_envs)
        scaled = self._agent_actions().reshape(-1, *(self.action_space.shape or ()))
        if action_noise is not None:
            scaled = np.clip(scaled + action_noise(), -1, 1)
        return self.policy.unscale_action(scaled), scaled

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        """Take ``gradient_steps`` updates, each on a new sample."""
        alpha = {} if self.ent_coef_optimizer is None else {"ent_coef_loss": "loss_alpha"}
        self._record_means(self._train_on_replay(gradient_steps, batch_size), _SB3_LOG_NAMES | alpha)
        if self.tau == 0:  # SB3 still copies running statistics
            self.learner.update_targets(0.0)

    learn_offline = offline.learn_offline

    def _record_diagnostics(self) -> None:
        super()._record_diagnostics()
        if self._last_batch is not None:
            self._record("train", self.learner.loss.statistics(self._last_batch))


def _mean_and_std(actor: Any, observation: Any) -> tuple[Tensor, Tensor]:
    if type(actor.action_dist) not in (SquashedDiagGaussianDistribution, StateDependentNoiseDistribution):
        raise TypeError(
            f"SAC trains a tanh-Gaussian policy by formula, not a {type(actor.action_dist).__name__}."
        )
    mean, log_std, extra = actor.get_action_dist_params(observation)
    if not actor.use_sde:
        return mean, log_std.exp()
    # For any one state, gSDE's noise is Gaussian with this variance.
    variance = extra["latent_sde"].square() @ actor.action_dist.get_std(log_std).square()
    return mean, (variance + actor.action_dist.epsilon).sqrt()


def _all_critics(critic: nn.Module, *inputs: Any) -> Tensor:
    return torch.stack(critic(*inputs), -2)
