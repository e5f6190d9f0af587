"""Option-Critic's networks, which an SB3 policy and a recipe under TorchRL build in the same way."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from rl_plugins._util.spaces import action_sizes
from rl_plugins.modules import Agent, OptionReport
from rl_plugins.modules.agents.options import OptionAgent
from rl_plugins.modules.agents.protocol import as_given
from rl_plugins.modules.agents.recurrent import RecurrentAgent
from rl_plugins.modules.memory import Memory
from rl_plugins.modules.options import growth
from rl_plugins.modules.options.option_critic import GAUSSIAN_HEAD_KEYS, HEAD_KEYS, OptionCriticHeads
from rl_plugins.modules.units import ActionScale, RewardScale
from rl_plugins.recipes.base.networks import target_of
from rl_plugins.recipes.parts.options import OptionNetworks

_PLAIN_INPUTS, _RECURRENT_INPUTS = ("observation",), ("observation", "memory", "continues")


class RecurrentNetwork(nn.Module):
    """Features, a ``Memory``, and the heads. Q reads the critic's side of the memory."""

    def __init__(self, features: nn.Module, memory: Memory, heads: nn.Module) -> None:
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


class OptionCriticNetworks(OptionNetworks):
    """``network`` gives Q, β and the action logits or, for a Box, the Gaussians' means and σ.

    Q also rates any given options, after the ``n_options`` learned ones. ``epsilon`` is the chance that the
    next option is a random one.
    """

    network: Any
    optimizer: Any
    n_options: int
    log_std_init: float

    # Building

    def make_network(
        self,
        features: Any,
        memory: Mapping[str, Any] | None,
        hidden: Sequence[int],
        activation: type[nn.Module] | None,
        state_dependent_std: bool,
    ) -> nn.Module:
        """The heads on ``features``, or on a ``Memory`` with those arguments that reads the features."""
        if isinstance(hidden, dict):
            raise TypeError("net_arch is one list of layer sizes, which the critic and the actor both use.")
        space, lstm = self.action_space, None if memory is None else Memory(features.size, **memory)
        heads = OptionCriticHeads(
            features.size if lstm is None else lstm.out_features,
            action_sizes(space) if isinstance(space, spaces.MultiDiscrete) else spaces.flatdim(space),
            self.n_options,
            hidden,
            activation,
            isinstance(space, spaces.Box),
            self.log_std_init,
            state_dependent_std,
            len(self.options),
            ActionScale(space.low, space.high) if isinstance(space, spaces.Box) else None,
        )
        return nn.Sequential(features, heads) if lstm is None else RecurrentNetwork(features, lstm, heads)

    def set_network(self, network: nn.Module, has_target: bool) -> None:
        space, self.network = self.action_space, network
        if has_target:
            self.network_target = target_of(network)
        self.epsilon, self.reward_units = nn.Buffer(torch.tensor(0.0)), RewardScale()
        self.action_sizes = action_sizes(space) if isinstance(space, spaces.MultiDiscrete) else None
        self.head_keys = GAUSSIAN_HEAD_KEYS if isinstance(space, spaces.Box) else HEAD_KEYS

    @property
    def is_recurrent(self) -> bool:
        return isinstance(self.network, RecurrentNetwork)

    @property
    def input_keys(self) -> tuple[str, ...]:
        """What ``network`` reads of a batch."""
        return _RECURRENT_INPUTS if self.is_recurrent else _PLAIN_INPUTS

    @property
    def memory(self) -> Memory | None:
        return self.network.memory if self.is_recurrent else None

    @property
    def n_states(self) -> int:
        """How many options there are, learned and given."""
        return self.n_options + len(self.options)

    def heads(self) -> list[Any]:
        """Those of the network and of any target."""
        return [module for module in self.modules() if isinstance(module, OptionCriticHeads)]

    def grow(self, n_learned: int, n_given: int) -> None:
        """Make room for more options of each kind, after those of their kind."""
        n, optimizer = self.n_options, self.optimizer
        for heads in self.heads():
            values, policies = heads.critic[-1], heads.actor[-1]
            growth.grow_layer(values, n + heads.n_given, growth.mean_of(slice(n), n_given), optimizer)
            growth.grow_layer(values, n, growth.mean_of(slice(n), n_learned), optimizer)
            zeros = growth.filled(0.0, n_learned * policies.out_features // n)
            growth.grow_layer(policies, policies.out_features, zeros, optimizer)
            if heads.log_std is not None:
                growth.insert_rows(
                    heads, "log_std", n, growth.filled(self.log_std_init, n_learned), optimizer
                )
            heads.n_options, heads.n_given = n + n_learned, heads.n_given + n_given
        self.n_options += n_learned

    # Acting

    def agent_on(self, raw_observation: Any) -> Agent:
        network, is_advised = self.network, bool(self.options)
        choosing = (self.epsilon, False, self.action_sizes, is_advised, self.forced)
        if not isinstance(network, RecurrentNetwork):
            return OptionAgent(partial(self._advised, raw_observation) if is_advised else network, *choosing)
        step = partial(self._advised_step, raw_observation) if is_advised else network.step
        return RecurrentAgent(step, network.memory.state_size, OptionAgent(as_given, *choosing))

    def _advised(self, raw_observation: Any, observation: Any) -> list[Any]:
        return [*self.network(observation), self.advice_for(observation, raw_observation)]

    def _advised_step(self, raw_observation: Any, observation: Any, memory: Tensor) -> tuple[Any, Tensor]:
        heads, following = self.network.step(observation, memory)
        return [*heads, self.advice_for(observation, raw_observation)], following

    def report(self, observation: Any, state: Any, mask: Tensor | None) -> OptionReport:
        """What each option is worth, and would do. A recurrent network reads the memory in ``state``."""
        agent: Any = OptionCriticNetworks.agent_on(self, None)
        if not self.is_recurrent:
            return agent.report(observation, mask)
        return agent.agent.report(agent.encode(observation, state[-1])[0], mask)
