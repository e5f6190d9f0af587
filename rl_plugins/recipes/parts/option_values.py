"""OptionDQN's networks, in either host."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from gymnasium import spaces
from torch import nn

from rl_plugins.functional.laplacian import representation_size
from rl_plugins.modules import Option, RewardScale, q_network
from rl_plugins.modules.agents.goals import GoalAgent
from rl_plugins.modules.agents.options import OptionValueAgent
from rl_plugins.modules.options.goals import Goals, goals_in, state_size
from rl_plugins.modules.options.memory import GoalMemory
from rl_plugins.modules.values.q_layout import ObservationLayout, QNetwork
from rl_plugins.recipes.base.networks import target_of
from rl_plugins.recipes.parts.options import OptionNetworks


def option_network(
    layout: ObservationLayout, features: Any, shape: tuple[int, ...], *layers: Any, dueling: bool = False
) -> QNetwork:
    """From an observation to ``[batch, *shape]``. ``layers`` are the hidden sizes and the activation."""

    def make_head(size: int) -> nn.Module:
        head = q_network(size, torch.Size(shape).numel(), *layers, dueling=dueling)
        return head if len(shape) == 1 else nn.Sequential(head, nn.Unflatten(-1, shape))

    return QNetwork(layout, features, make_head)


class OptionValueNetworks(OptionNetworks):
    """``q_net`` rates the given options, the discovered ones and the actions, in that order.

    ``goals`` count as one discovered option. Like given options, they read the environment's own
    observations. Eigenoptions add ``representation`` and ``eigenoptions``, each with features of its own.
    """

    q_net: Any
    q_net_target: Any
    optimizer: Any
    n_discovered: int
    has_goals = False
    chances: tuple[float, float, float]

    @property
    def n_states(self) -> int:
        """How many choices there are."""
        return len(self.options) + self.n_discovered + self.has_goals + int(self.action_space.n)

    def add_discovery(self, make_network: Callable[[tuple[int, ...]], nn.Module]) -> None:
        """The end of building, once ``q_net`` and the optimizer exist."""
        self.epsilon, self.reward_units = nn.Buffer(torch.tensor(0.0)), RewardScale()
        self.representation = self.eigenoptions = self.eigenoptions_target = None
        if self.n_discovered:
            self.representation = make_network((representation_size(self.n_discovered),))
            self.eigenoptions = make_network((self.n_discovered, int(self.action_space.n)))
            self.eigenoptions_target = target_of(self.eigenoptions)
            parameters = [*self.representation.parameters(), *self.eigenoptions.parameters()]
            self.optimizer.add_param_group({"params": parameters})

    def add_goals(self, space: spaces.Space, options: Sequence[Option]) -> None:
        """They start as a copy of those in ``options``, if one has any."""
        shape = (state_size(space), int(self.action_space.n))
        self.goal_memory = GoalMemory(*shape)
        self.goals = goals = Goals(space, shape[1], self.goal_memory.index)
        if len(known := [found for option in options if (found := goals_in(option))]) > 1:
            raise ValueError("options holds the goals of several models. Pass those of one.")
        for source in known:
            if (theirs := (state_size(source.goals.space), source.goals.n_actions)) != shape:
                raise ValueError(
                    f"These goals were learned on {source.goals.space} with {theirs[1]} actions, and this "
                    f"environment has {space} with {goals.n_actions}."
                )
            assert source.memory is not None
            goals.load_state_dict(source.goals.state_dict())
            self.goal_memory.load_state_dict(source.memory.state_dict())
            self.goal_memory.forget_task()
        self.goals_target = target_of(goals.network)

    def hold(self, options: Sequence[Option]) -> None:
        super().hold(plain_options(options))

    def set_exploration(self, epsilon: float, chances: tuple[float, float, float]) -> None:
        if self.chances != chances:  # a new tuple would make a compiled graph check everything again
            self.chances = chances
        self.epsilon.fill_(epsilon)

    def agent_on(self, raw_observation: Any) -> OptionValueAgent:
        network = self._outputs if raw_observation is None else partial(self._outputs, raw=raw_observation)
        arguments = (network, self.epsilon, *self.chances, self.forced)
        if self.has_goals:
            return GoalAgent(*arguments, traceable=False, goals=self.goals, memory=self.goal_memory)
        return OptionValueAgent(*arguments, traceable=not self.options)

    def _outputs(self, observation: Any, raw: Any = None) -> list[Any]:
        advice = self.advice_for(observation, raw) if self.options else None
        if self.has_goals:
            own = self.option_observation(observation if raw is None else raw, raw is not None)
            return [self.q_net(observation), advice, self.goals.flatten(own)]
        return [self.q_net(observation), advice, self.eigenoptions and self.eigenoptions(observation)]


def plain_options(options: Sequence[Option]) -> tuple[Option, ...]:
    """Those that stay as they were given. One with goals becomes the agent's own discovered option."""
    return tuple(option for option in options if not goals_in(option))
