"""OptionDQN's networks."""

from collections.abc import Sequence
from typing import Any

from stable_baselines3.common.torch_layers import CombinedExtractor, NatureCNN
from stable_baselines3.common.type_aliases import Schedule
from torch import nn

from rl_plugins.modules import Option
from rl_plugins.recipes.option_dqn import OptionDQNSettings, chances_in
from rl_plugins.recipes.parts.option_values import OptionValueNetworks, option_network, plain_options
from rl_plugins.sb3.common.policy import set_mode
from rl_plugins.sb3.dqn import policies
from rl_plugins.sb3.options.features import make_features
from rl_plugins.sb3.options.policy import OptionPolicy
from rl_plugins.sb3.options.units import OwnUnits

_CHANCES = chances_in(OptionDQNSettings)


class MlpPolicy(OptionValueNetworks, OptionPolicy, policies.MlpPolicy):
    """The recipe's networks, each on one of SB3's features extractors."""

    action_mask = policies.MlpPolicy.action_mask

    def __init__(
        self,
        *args: Any,
        options: Sequence[Option] = (),
        units: OwnUnits | None = None,
        n_discovered: int = OptionDQNSettings.n_discovered,
        chances: tuple[float, float, float] = _CHANCES,
        has_goals: bool = False,
        **kwargs: Any,
    ) -> None:
        self.options, self.n_discovered, self.chances = plain_options(options), n_discovered, chances
        self.has_goals = has_goals
        super().__init__(*args, **kwargs)
        self.units = units or OwnUnits(self.observation_space, self.action_space)
        self.hold(options)
        if has_goals:
            self.add_goals(self.units.observation_space, options)

    def _network(self, shape: tuple[int, ...], dueling: bool = False) -> nn.Module:
        plain: Any = self._make_features()
        features = make_features(plain.space, plain.extractor, self)
        return option_network(
            self.layout, features, shape, self.net_arch, self.activation_fn, dueling=dueling
        )

    def make_q_net(self) -> Any:
        return self._network((self.n_states,), self.dueling)

    def _build(self, lr_schedule: Schedule) -> None:
        super()._build(lr_schedule)
        self.add_discovery(self._network)

    def set_training_mode(self, mode: bool) -> None:
        for network in (self.representation, self.eigenoptions):
            if network is not None and network.training != mode:
                set_mode(network, mode)
        super().set_training_mode(mode)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        own = {
            name: getattr(self, name) for name in ("options", "units", "n_discovered", "chances", "has_goals")
        }
        return super()._get_constructor_parameters() | own


class CnnPolicy(MlpPolicy):
    """For images."""

    default_extractor = NatureCNN


class MultiInputPolicy(MlpPolicy):
    """For Dict observations."""

    default_extractor = CombinedExtractor
