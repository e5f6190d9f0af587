"""OptionDQN's networks."""

from collections.abc import Sequence
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from stable_baselines3.common.torch_layers import CombinedExtractor, NatureCNN
from stable_baselines3.common.type_aliases import Schedule
from torch import nn

from rl_plugins.functional.laplacian import representation_size
from rl_plugins.modules import Option, q_network
from rl_plugins.modules.agents.options import OptionValueAgent
from rl_plugins.modules.q_layout import QNetwork
from rl_plugins.sb3.common.policy import set_mode
from rl_plugins.sb3.dqn import policies
from rl_plugins.sb3.options.features import make_features
from rl_plugins.sb3.options.holding import OptionPolicy
from rl_plugins.sb3.options.units import OwnUnits


class MlpPolicy(OptionPolicy, policies.MlpPolicy):
    """``q_net`` rates the given options, the discovered ones and the actions, in that order.

    Discovery adds ``representation`` and ``eigenoptions``, each with a features extractor of its own.
    ``chances`` are the model's ``option_probability``, ``action_noise_probability`` and
    ``discovered_termination``.
    """

    action_mask = policies.MlpPolicy.action_mask

    def __init__(
        self,
        *args: Any,
        options: Sequence[Option] = (),
        units: OwnUnits | None = None,
        n_discovered: int = 0,
        chances: tuple[float, float, float] = (0.9, 0.2, 0.1),
        **kwargs: Any,
    ) -> None:
        self.options, self.n_discovered, self.chances = tuple(options), n_discovered, chances
        super().__init__(*args, **kwargs)
        self.hold(options, units)

    @property
    def n_states(self) -> int:  # type: ignore[override]
        return len(self.options) + self.n_discovered + self._n_outputs

    def _network(self, *shape: int, dueling: bool = False) -> QNetwork:
        def make_head(size: int) -> nn.Module:
            head = q_network(
                size, torch.Size(shape).numel(), self.net_arch, self.activation_fn, dueling=dueling
            )
            return head if len(shape) == 1 else nn.Sequential(head, nn.Unflatten(-1, shape))

        plain: Any = self._make_features()
        return QNetwork(
            self.layout, make_features(plain.space, plain.extractor, self.normalize_images), make_head
        )

    def make_q_net(self) -> Any:
        return self._network(self.n_states, dueling=self.dueling)

    def _build(self, lr_schedule: Schedule) -> None:
        super()._build(lr_schedule)
        self.epsilon = nn.Buffer(torch.tensor(0.0))
        self.representation = self.eigenoptions = self.eigenoptions_target = None
        if self.n_discovered:
            self.representation = self._network(representation_size(self.n_discovered))
            self.eigenoptions = self._network(self.n_discovered, self._n_outputs)
            self.eigenoptions_target = deepcopy(self.eigenoptions).requires_grad_(False).eval()
            parameters = [*self.representation.parameters(), *self.eigenoptions.parameters()]
            self.optimizer.add_param_group({"params": parameters})

    def agent_on(self, raw_observation: Any) -> OptionValueAgent:
        network = self._outputs if raw_observation is None else partial(self._outputs, raw=raw_observation)
        return OptionValueAgent(network, self.epsilon, *self.chances, self.forced, traceable=not self.options)

    def _outputs(self, observation: Any, raw: Any = None) -> list[Any]:
        advice = self._advice_for(observation, raw) if self.options else None
        return [self.q_net(observation), advice, self.eigenoptions and self.eigenoptions(observation)]

    def set_training_mode(self, mode: bool) -> None:
        for network in (self.representation, self.eigenoptions):
            if network is not None and network.training != mode:
                set_mode(network, mode)
        super().set_training_mode(mode)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("options", "units", "n_discovered", "chances")}
        return super()._get_constructor_parameters() | own


class CnnPolicy(MlpPolicy):
    """For images."""

    default_extractor = NatureCNN


class MultiInputPolicy(MlpPolicy):
    """For Dict observations."""

    default_extractor = CombinedExtractor
