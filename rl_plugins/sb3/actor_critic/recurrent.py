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
from rl_plugins.sb3.actor_critic.policies import COLUMNS, MlpPolicy, within_masks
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

    def forward(self, obs: Any, deterministic: bool = False, action_masks: Any = None) -> Any:  # type: ignore[override]
        with within_masks(self, obs, action_masks):
            return self._act_on(self._encode(obs)[0], deterministic)

    def get_distribution(  # type: ignore[override]
        self, obs: Any, memory: Any = None, episode_starts: Any = None, action_masks: Any = None
    ) -> Any:
        """The distribution. Given ``episode_starts`` it also returns the next state, as in sb3-contrib."""
        features, following = self._encode(obs, self._given_memory(memory, episode_starts))
        with within_masks(self, obs, action_masks):
            distribution = self._distribution(features)
        return distribution if episode_starts is None else (distribution, (following,))

    def predict_values(self, obs: Any, memory: Any = None, episode_starts: Any = None) -> Tensor:
        return self._value(self._encode(obs, self._given_memory(memory, episode_starts))[0])

    def evaluate_actions(  # type: ignore[override]
        self,
        obs: Any,
        actions: Tensor,
        memory: Tensor | None = None,
        continues: Tensor | None = None,
        action_masks: Any = None,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        features = self._encode(obs, memory, continues)[0]
        with within_masks(self, obs, action_masks):
            distribution = self._distribution(features)
        return self._value(features), distribution.log_prob(actions), distribution.entropy()

    def _given_memory(self, memory: Any, episode_starts: Any) -> Tensor | None:
        """``memory`` is a tensor, or the state that ``predict`` returned."""
        if isinstance(memory, tuple | list):
            if len(memory) != 1:
                raise ValueError("Pass the state that predict() returned, not sb3-contrib's pair of states.")
            memory = torch.as_tensor(memory[0], device=self.device)
        if memory is None or episode_starts is None:
            return memory
        is_first = torch.as_tensor(episode_starts, device=self.device).bool()
        return memory.masked_fill(is_first.reshape(-1, 1), 0)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | self.memory_kwargs


class CnnLstmPolicy(MlpLstmPolicy, ActorCriticCnnPolicy):
    """For images."""


class MultiInputLstmPolicy(MlpLstmPolicy, MultiInputActorCriticPolicy):
    """For Dict observations."""
