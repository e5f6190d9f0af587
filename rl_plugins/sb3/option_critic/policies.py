"""Option-Critic policies."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import (
    BaseFeaturesExtractor,
    CombinedExtractor,
    FlattenExtractor,
    NatureCNN,
)
from stable_baselines3.common.type_aliases import Schedule
from torch import nn

from rl_plugins.modules import Option
from rl_plugins.recipes.option_critic import OptionSettings
from rl_plugins.recipes.parts.option_critic_networks import OptionCriticNetworks
from rl_plugins.sb3.common.arguments import saved_arguments, split_arguments
from rl_plugins.sb3.common.env.masks import check_mask_key
from rl_plugins.sb3.common.policy import set_mode
from rl_plugins.sb3.options.features import make_features
from rl_plugins.sb3.options.policy import OptionPolicy
from rl_plugins.sb3.options.units import OwnUnits


class MlpPolicy(OptionCriticNetworks, OptionPolicy):
    """The recipe's networks, on one of SB3's features extractors. The state of ``predict`` is the option."""

    default_extractor: ClassVar[type[BaseFeaturesExtractor]] = FlattenExtractor
    memory_kwargs: dict[str, Any] | None = None

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Discrete | spaces.MultiDiscrete | spaces.Box,
        lr_schedule: Schedule,
        n_options: int = OptionSettings.n_options,
        net_arch: Sequence[int] | None = None,
        activation_fn: type[nn.Module] | None = None,
        features_extractor_class: type[BaseFeaturesExtractor] | None = None,
        features_extractor_kwargs: dict[str, Any] | None = None,
        normalize_images: bool = True,
        optimizer_class: type[torch.optim.Optimizer] = torch.optim.Adam,
        optimizer_kwargs: dict[str, Any] | None = None,
        log_std_init: float = 0.0,
        state_dependent_std: bool = False,
        has_target: bool = True,
        action_mask_key: str | None = None,
        options: Sequence[Option] = (),
        units: OwnUnits | None = None,
    ) -> None:
        features_extractor_class = features_extractor_class or self.default_extractor
        super().__init__(**split_arguments(MlpPolicy, locals())[1])
        if net_arch is None:
            net_arch = [] if self.features_extractor_class is NatureCNN else [64, 64]
        self.units = units or OwnUnits(observation_space, action_space)
        self.hold(options)
        self.n_options = n_options
        self.net_arch = net_arch
        self.activation_fn = activation_fn
        self.log_std_init, self.state_dependent_std = log_std_init, state_dependent_std
        self.has_target = has_target
        check_mask_key(observation_space, action_space, action_mask_key)
        self.action_mask_key = action_mask_key
        features = make_features(observation_space, self.make_features_extractor(), self)
        network = self.make_network(
            features, self.memory_kwargs, net_arch, activation_fn, state_dependent_std
        )
        self.set_network(network, has_target)
        settings = {"lr": lr_schedule(1), **self.optimizer_kwargs}
        self.optimizer = optimizer_class(self.network.parameters(), **settings)

    def set_training_mode(self, mode: bool) -> None:
        set_mode(self.network, mode)
        if self.has_target and self.network_target.training:
            set_mode(self.network_target, False)
        vars(self)["training"] = mode

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return saved_arguments(MlpPolicy, self)


class CnnPolicy(MlpPolicy):
    """For images."""

    default_extractor = NatureCNN


class MultiInputPolicy(MlpPolicy):
    """For Dict observations."""

    default_extractor = CombinedExtractor
