"""Option-Critic policies with a memory."""

from dataclasses import replace
from functools import partial
from typing import Any

from stable_baselines3.common.torch_layers import CombinedExtractor, NatureCNN
from torch import Tensor, nn

from rl_plugins.modules import Agent, OptionReport
from rl_plugins.modules.agents.protocol import as_given
from rl_plugins.modules.agents.recurrent import RecurrentAgent
from rl_plugins.modules.memory import Memory
from rl_plugins.sb3.common.arguments import take_arguments
from rl_plugins.sb3.common.policy import Features
from rl_plugins.sb3.option_critic.policies import MlpPolicy


class RecurrentNetwork(nn.Module):
    """Features, a ``Memory``, and the heads. Q reads the critic's side of the memory."""

    def __init__(self, features: Features, memory: Memory, heads: nn.Module) -> None:
        super().__init__()
        self.features, self.memory, self.heads = features, memory, heads

    def forward(
        self, observation: Any, memory: Tensor, continues: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        return self.step(observation, memory, continues)[0]

    def step(self, observation: Any, memory: Tensor, continues: Tensor | None = None) -> tuple[Any, Tensor]:
        """The heads' outputs, and the next memory."""
        features = self.features(observation)
        actor, critic, following = self.memory(features, features, memory, continues)
        return self.heads(actor, critic), following


class MlpLstmPolicy(MlpPolicy):
    """``MlpPolicy`` with a ``Memory``, whose arguments it also takes, after its features extractor.

    The state of ``predict`` is the option and the memory.
    """

    input_keys = ("observation", "memory", "continues")
    network: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.memory_kwargs = take_arguments(Memory, kwargs)
        super().__init__(*args, **kwargs)

    def _make_network(self, features: Features) -> nn.Module:
        memory = Memory(features.size, **self.memory_kwargs)
        return RecurrentNetwork(features, memory, self._make_heads(memory.out_features))

    @property
    def memory(self) -> Memory:  # type: ignore[override]
        return self.network.memory

    def agent_on(self, raw_observation: Any) -> Agent:
        if self._has_own_act():
            raise TypeError("act() is given no memory: in a recurrent policy, override agent instead.")
        options = replace(self._option_agent(), network=as_given)
        step = partial(self._advised_step, raw_observation) if self.options else self.network.step
        return RecurrentAgent(step, self.memory.state_size, options)

    def _advised_step(self, raw_observation: Any, observation: Any, memory: Tensor) -> tuple[Any, Tensor]:
        heads, following = self.network.step(observation, memory)
        return [*heads, self.advice_for(observation, raw_observation)], following

    def report(self, observation: Any, state: Any, mask: Tensor | None) -> OptionReport:
        agent: Any = self.agent_on(None)
        return agent.agent.report(agent.encode(observation, state[-1])[0], mask)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | self.memory_kwargs


class CnnLstmPolicy(MlpLstmPolicy):
    """For images."""

    default_extractor = NatureCNN


class MultiInputLstmPolicy(MlpLstmPolicy):
    """For Dict observations."""

    default_extractor = CombinedExtractor
