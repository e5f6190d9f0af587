"""DQN policies."""

from copy import copy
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
from stable_baselines3.dqn.policies import DQNPolicy
from torch import Tensor, nn

from rl_plugins.modules import Agent, q_network
from rl_plugins.modules.agents.values import GreedyAgent, NoisyAgent
from rl_plugins.modules.values.q_layout import ObservationLayout, QNetwork
from rl_plugins.sb3.common.extractors import build_extractor, make_extractor
from rl_plugins.sb3.common.policy import Features, SavablePolicy, set_mode


class MlpPolicy(SavablePolicy, DQNPolicy):
    """SB3's ``DQNPolicy``, to the letter until one of the keyword additions is used. ``DQN`` sets those."""

    default_extractor: ClassVar[type[BaseFeaturesExtractor]] = FlattenExtractor
    make_features_extractor = make_extractor

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Discrete,
        lr_schedule: Schedule,
        net_arch: list[int] | None = None,
        activation_fn: type[nn.Module] = nn.ReLU,
        features_extractor_class: type[BaseFeaturesExtractor] | None = None,
        *args: Any,
        dueling: bool = False,
        noisy: bool = False,
        action_mask_key: str | None = None,
        candidate_key: str | None = None,
        **kwargs: Any,
    ) -> None:
        if dueling and candidate_key is not None:
            raise ValueError("A dueling head needs a fixed set of actions; drop dueling or candidate_key.")
        self.dueling, self.noisy = dueling, noisy
        self.layout = ObservationLayout(
            observation_space, int(action_space.n), action_mask_key, candidate_key
        )
        extractor = features_extractor_class or self.default_extractor
        super().__init__(
            observation_space, action_space, lr_schedule, net_arch, activation_fn, extractor, *args, **kwargs
        )

    def _build(self, lr_schedule: Schedule) -> None:
        self.q_net, self.q_net_target = self.make_q_net(), self.make_q_net()
        self.q_net_target.load_state_dict(self.q_net.state_dict())
        self.q_net_target.eval()
        settings = {"lr": lr_schedule(1), **self.optimizer_kwargs}
        self.optimizer = self.optimizer_class(self.q_net.parameters(), **settings)

    def make_q_net(self) -> Any:
        if not (self.dueling or self.noisy or self.layout.mask_key):
            return super().make_q_net()

        def make_head(size: int) -> nn.Module:
            shape = (size, self._n_outputs, self.net_arch, self.activation_fn)
            return q_network(*shape, dueling=self.dueling, noisy=self.noisy)

        return QNetwork(self.layout, self._make_features(), make_head)

    @property
    def _n_outputs(self) -> int:
        return 1 if self.layout.candidate_key else int(self.action_space.n)  # type: ignore[attr-defined]

    def _make_features(self, as_index: bool = False) -> Features | None:
        if (space := self.layout.context_space) is None:
            return None
        kind, options = self.features_extractor_class, self.features_extractor_kwargs
        return Features(
            space, None if as_index else build_extractor(kind, space, options), self.normalize_images
        )

    @property
    def agent(self) -> Agent:
        """The agent on this policy's present network and settings."""
        return self._with_noise(GreedyAgent(self.q_net))

    def _with_noise(self, agent: Agent) -> Agent:
        return NoisyAgent(agent, self.q_net) if self.noisy else agent

    def obs_to_tensor(self, observation: Any) -> tuple[Any, bool]:
        """A slate of candidates may have any size."""
        space = self.layout.space_for(observation, self.observation_space)
        if space is self.observation_space:
            return super().obs_to_tensor(observation)
        view = copy(self)
        vars(view)["observation_space"] = space
        return DQNPolicy.obs_to_tensor(view, observation)

    def action_mask(self, observation: Any) -> Tensor | None:
        """The valid actions, if the observation says."""
        return self.layout.mask(observation)

    def _predict(self, obs: Any, deterministic: bool = True) -> torch.Tensor:
        no_flags: Any = None
        return self.agent.act(obs, (), no_flags, deterministic, self.action_mask(obs)).action

    def set_training_mode(self, mode: bool) -> None:
        if self.q_net.training != mode:
            set_mode(self.q_net, mode)
        vars(self)["training"] = mode

    def _get_constructor_parameters(self) -> dict[str, Any]:
        additions = {
            "dueling": self.dueling,
            "noisy": self.noisy,
            "action_mask_key": self.layout.mask_key,
            "candidate_key": self.layout.candidate_key,
        }
        return super()._get_constructor_parameters() | {name: x for name, x in additions.items() if x}


class CnnPolicy(MlpPolicy):
    """For images."""

    default_extractor = NatureCNN


class MultiInputPolicy(MlpPolicy):
    """For Dict observations."""

    default_extractor = CombinedExtractor
