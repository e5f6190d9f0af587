"""XQC as an SB3 algorithm, on the recipe of the same name."""

from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.torch_layers import (
    BaseFeaturesExtractor,
    CombinedExtractor,
    FlattenExtractor,
    NatureCNN,
)
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from torch import nn

from rl_plugins import recipes
from rl_plugins.recipes.xqc import NetArch, XQCNetworks, XQCSettings
from rl_plugins.sb3.common.arguments import by_name, saved_arguments, split_arguments
from rl_plugins.sb3.common.buffers.replay import require_same_gamma
from rl_plugins.sb3.common.offline import Offline
from rl_plugins.sb3.common.policy import AgentPolicy, Features, scale_for, set_mode
from rl_plugins.sb3.common.settings import arguments, takes_settings


class MlpPolicy(XQCNetworks, AgentPolicy):
    """The recipe's networks, each on one of SB3's features extractors.

    ``net_arch`` is one list of layer sizes, or a dict of those for ``pi`` and ``qf``.
    """

    default_extractor: ClassVar[type[BaseFeaturesExtractor]] = FlattenExtractor

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Box,
        lr_schedule: Schedule,
        net_arch: NetArch = None,
        activation_fn: type[nn.Module] = nn.ReLU,
        n_critics: int = 2,
        n_atoms: int | None = None,
        features_extractor_class: type[BaseFeaturesExtractor] | None = None,
        features_extractor_kwargs: dict[str, Any] | None = None,
        normalize_images: bool = True,
        optimizer_class: type[torch.optim.Optimizer] = torch.optim.Adam,
        optimizer_kwargs: dict[str, Any] | None = None,
        *,
        size: str = XQCSettings.size,
    ) -> None:
        features_extractor_class = features_extractor_class or self.default_extractor
        self._settings, inherited = split_arguments(MlpPolicy, locals())
        del self._settings["lr_schedule"]  # it may be a lambda, which would not pickle
        super().__init__(**inherited, squash_output=True)
        groups = self.build(self._make_features, action_space, **self._settings)
        self.optimizer = optimizer_class(groups, **{"lr": lr_schedule(1), **self.optimizer_kwargs})

    def _make_features(self) -> Features:
        space = self.observation_space
        return Features(space, self.make_features_extractor(), self.normalize_images, scale_for(self, space))

    def set_training_mode(self, mode: bool) -> None:
        if self.training != mode:
            set_mode(self.actor, mode)
            set_mode(self.critic, mode)
            vars(self)["training"] = mode

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return saved_arguments(MlpPolicy, self, **self._settings)


class CnnPolicy(MlpPolicy):
    """For images."""

    default_extractor = NatureCNN


class MultiInputPolicy(MlpPolicy):
    """For Dict observations."""

    default_extractor = CombinedExtractor


class XQC(Offline):
    """XQC (Palenicek et al. 2025): learns continuous control in a fraction of SAC's steps, in any units.

    Args:
        **settings: the fields of ``recipes.XQC.Settings``, such as ``size``, ``n_steps`` and ``compile``.
    """

    recipe_class = recipes.XQC
    policy_aliases = by_name(MlpPolicy, CnnPolicy, MultiInputPolicy)
    _name = "XQC"
    _action_space_advice = "For discrete actions, use an algorithm such as BootstrappedDQN or PPO."

    policy: MlpPolicy
    size: str
    ent_coef: str | float

    @takes_settings(XQCSettings)
    def __init__(
        self,
        policy: str | type[MlpPolicy],
        env: GymEnv | str | tuple[spaces.Space, spaces.Space],
        learning_rate: float | Schedule | None = None,
        *,
        action_noise: ActionNoise | None = None,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        _init_setup_model: bool = True,
        **settings: Any,
    ) -> None:
        require_same_gamma(settings["gamma"], replay_buffer_kwargs)
        given = arguments(locals())
        del given["_init_setup_model"]
        super().__init__(
            **given, support_multi_env=True, sde_support=False, supported_action_spaces=(spaces.Box,)
        )
        if _init_setup_model:
            self._setup_model()

    def _setup_model(self) -> None:
        if "size" in self.policy_kwargs:
            raise ValueError("Pass size to XQC itself, not in policy_kwargs.")
        super()._setup_model()
        self.policy.start_alpha(self.ent_coef)

    def _policy_arguments(self) -> dict[str, Any]:
        return {"size": self.size}

    def _acting_module(self) -> nn.Module:
        return self.policy.actor

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        return self._squashed_actions(learning_starts, action_noise, n_envs)

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Take ``gradient_steps`` updates, each on a new sample."""
        self._record_means(self._update(gradient_steps, batch_size), {"critic_loss": "loss_qvalue"})

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        names, variables = super()._get_torch_save_params()
        return [*names, "policy.optimizer"], variables
