"""SB3's SAC, on the recipe of the same name."""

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
from stable_baselines3.sac import policies
from stable_baselines3.sac.policies import SACPolicy
from torch import Tensor, nn

from rl_plugins import recipes
from rl_plugins.learner.optimizer_group import OptimizerGroup
from rl_plugins.modules import Agent
from rl_plugins.recipes.sac import SACSettings
from rl_plugins.sb3.common.acting import PolicyAgent
from rl_plugins.sb3.common.arguments import by_name
from rl_plugins.sb3.common.buffers.replay import require_same_gamma
from rl_plugins.sb3.common.extractors import make_extractor
from rl_plugins.sb3.common.offline import Offline
from rl_plugins.sb3.common.policy import SavablePolicy, set_mode
from rl_plugins.sb3.common.settings import arguments, takes_settings
from rl_plugins.sb3.common.views import NetworksView

Settings = SACSettings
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


class _Networks(NetworksView):
    """SB3 keeps α on the model, and has an optimizer for each network."""

    _group: OptimizerGroup | None = None

    @property
    def optimizer(self) -> OptimizerGroup:
        model = self.model
        named = {
            "actor": model.actor.optimizer,
            "critic": model.critic.optimizer,
            "ent_coef": model.ent_coef_optimizer,
        }
        present = {name: optimizer for name, optimizer in named.items() if optimizer is not None}
        for name, optimizer in present.items():
            for group in optimizer.param_groups:
                group["name"] = name
        if self._group is None or self._group.optimizers != list(present.values()):
            self._group = OptimizerGroup(list(present.values()))
        return self._group

    @property
    def log_alpha(self) -> Tensor:
        model = self.model
        return model.ent_coef_tensor.log() if model.ent_coef_optimizer is None else model.log_ent_coef

    @property
    def agent(self) -> Agent:
        return PolicyAgent(self.model.policy.actor)

    @staticmethod
    def call_actor(actor: Any, observation: Any) -> tuple[Tensor, Tensor]:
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

    @staticmethod
    def call_critic(critic: nn.Module, *inputs: Any) -> Tensor:
        return torch.stack(critic(*inputs), -2)


class SAC(Offline, stable_baselines3.SAC):
    """SB3's ``SAC``: the same arguments, defaults, policies and files.

    Args:
        **settings: the other fields of ``recipes.SAC.Settings``, such as ``reward_scale`` and ``compile``.
    """

    recipe_class = recipes.SAC
    policy_aliases = by_name(MlpPolicy, CnnPolicy, MultiInputPolicy)
    _name = "SAC"
    _networks_view = _Networks
    _added_policy_kwargs = ("use_sde",)
    _action_space_advice = "For discrete actions, use an algorithm such as DQN or PPO."

    @takes_settings(Settings)
    def __init__(
        self,
        policy: str | type[SACPolicy],
        env: GymEnv | str | tuple[spaces.Space, spaces.Space],
        learning_rate: float | Schedule = Settings.learning_rate,
        buffer_size: int = Settings.buffer_size,
        learning_starts: int = Settings.learning_starts,
        batch_size: int = Settings.batch_size,
        tau: float = Settings.tau,
        gamma: float = Settings.gamma,
        train_freq: int | tuple[int, str] = Settings.train_freq,
        gradient_steps: int = Settings.gradient_steps,
        action_noise: ActionNoise | None = None,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int = Settings.n_steps,
        ent_coef: str | float = Settings.ent_coef,
        target_update_interval: int = Settings.target_update_interval,
        target_entropy: str | float = Settings.target_entropy,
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
        **settings: Any,
    ) -> None:
        require_same_gamma(gamma, replay_buffer_kwargs)
        super().__init__(**arguments(locals()))

    def _setup_model(self) -> None:
        super()._setup_model()
        if self.ent_coef_optimizer is not None and self.log_ent_coef is not None:  # so that the loss lists it
            self.log_ent_coef = nn.Parameter(self.log_ent_coef)
            self.ent_coef_optimizer.param_groups[0]["params"] = [self.log_ent_coef]

    def _acting_module(self) -> nn.Module:
        return self.policy.actor

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        return self._squashed_actions(learning_starts, action_noise, n_envs)

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        """Take ``gradient_steps`` updates, each on a new sample."""
        alpha = {} if self.ent_coef_optimizer is None else {"ent_coef_loss": "loss_alpha"}
        self._record_means(self._update(gradient_steps, batch_size), _SB3_LOG_NAMES | alpha)
