"""Actor-critic policies with a memory."""

from typing import Any

import torch
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.policies import ActorCriticCnnPolicy, MultiInputActorCriticPolicy
from stable_baselines3.common.torch_layers import MlpExtractor
from torch import Tensor

from rl_plugins.modules import Agent
from rl_plugins.modules.agents.recurrent import RecurrentAgent
from rl_plugins.modules.memory import Memory
from rl_plugins.sb3.actor_critic.policies import COLUMNS, MlpPolicy, within_mask
from rl_plugins.sb3.common.acting import PolicyAgent
from rl_plugins.sb3.common.arguments import take_arguments
from rl_plugins.sb3.common.policy import AgentPolicy


class MlpLstmPolicy(AgentPolicy, MlpPolicy):
    """``MlpPolicy`` with a ``Memory``, whose arguments it also takes, after its features extractor.

    The state of ``predict`` is the memory. A method that is given none acts as at an episode's first step.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.memory_kwargs = take_arguments(Memory, kwargs)
        super().__init__(*args, **kwargs)

    def _build_mlp_extractor(self) -> None:
        if self.memory_kwargs.get("shared_lstm") and not self.share_features_extractor:
            raise ValueError("With shared_lstm the critic's own features extractor would do nothing.")
        self.memory = Memory(self.features_dim, **self.memory_kwargs)
        self.mlp_extractor = MlpExtractor(self.memory.out_features, self.net_arch, self.activation_fn, "cpu")

    @property
    def agent(self) -> Agent:
        return RecurrentAgent(self._encode, self.memory.state_size, PolicyAgent(self._act_on, COLUMNS, self))

    def _encode(
        self, obs: Any, memory: Tensor | None = None, continues: Tensor | None = None
    ) -> tuple[tuple[Tensor, Tensor], Tensor]:
        """Observations and features have one batch dimension, even where ``memory`` has two."""
        features = self.extract_features(obs)
        pair = (features, features) if isinstance(features, Tensor) else features
        if memory is None:
            memory = pair[0].new_zeros(pair[0].shape[0], self.memory.state_size)
        actor, critic, following = self.memory(
            *(x.reshape(*memory.shape[:-1], x.shape[-1]) for x in pair), memory, continues
        )
        return (actor.flatten(0, -2), critic.flatten(0, -2)), following

    def _distribution(self, features: tuple[Tensor, Tensor]) -> Distribution:
        return self._get_action_dist_from_latent(self.mlp_extractor.forward_actor(features[0]))

    def _value(self, features: tuple[Tensor, Tensor]) -> Tensor:
        return self.value_net(self.mlp_extractor.forward_critic(features[1]))

    def _act_on(self, features: Any, deterministic: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        distribution = self._distribution(features)
        actions = distribution.get_actions(deterministic)
        shaped = torch.reshape(actions, (-1, *(self.action_space.shape or ())))
        return shaped, self._value(features), distribution.log_prob(actions)

    @within_mask
    def forward(self, obs: Any, deterministic: bool = False) -> Any:  # type: ignore[override]
        return self._act_on(self._encode(obs)[0], deterministic)

    @within_mask
    def get_distribution(self, obs: Any, memory: Tensor | None = None) -> Distribution:
        return self._distribution(self._encode(obs, memory)[0])

    def predict_values(self, obs: Any, memory: Tensor | None = None) -> Tensor:
        return self._value(self._encode(obs, memory)[0])

    @within_mask
    def evaluate_actions(
        self, obs: Any, actions: Tensor, memory: Tensor | None = None, continues: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        features = self._encode(obs, memory, continues)[0]
        distribution = self._distribution(features)
        return self._value(features), distribution.log_prob(actions), distribution.entropy()

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | self.memory_kwargs


class CnnLstmPolicy(MlpLstmPolicy, ActorCriticCnnPolicy):
    """For images."""


class MultiInputLstmPolicy(MlpLstmPolicy, MultiInputActorCriticPolicy):
    """For Dict observations."""
