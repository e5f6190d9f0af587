"""One network that leads to any goal, the goals that have paid, and options made of it."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rl_plugins.functional import greedy_value
from rl_plugins.functional.goals import ranked_policy, steps_to_goal
from rl_plugins.functional.options import Advice
from rl_plugins.functional.tensors import pick_row
from rl_plugins.modules.options.memory import NO_ROUTE, GoalMemory, StateIndex
from rl_plugins.modules.options.option import Frozen, Head, Option
from rl_plugins.modules.units import ColumnScale, forget_readings

GOAL_GAMMA = 0.99
_LARGEST_STATE = 2048  # numbers in an observation, with indices as one-hot vectors
_N_PAYING = 4
_VALUE_STEPS, _GAP_STEPS, _FIRST_GUESS = 10.0, 3.0, 30.0  # the outputs' units and offset, in steps
_NEAR = 2.0  # steps: where states do not repeat exactly, a goal counts as reached this close to it
_OFF_ROUTE = 1e4  # steps, added to those of an action that leaves the route
_WORTH_RATE, _FADING = 0.2, 0.98


class GoalNetwork(nn.Module):
    """Q(s, ·, g) in steps, from an observation and a goal that are both ``[*, in_features]``.

    Examples:
        >>> GoalNetwork(3, n_actions=2)(torch.zeros(5, 3), torch.ones(5, 3)).shape
        torch.Size([5, 2])
    """

    def __init__(self, in_features: int, n_actions: int, hidden: Sequence[int] = (128, 128)) -> None:
        super().__init__()
        sizes, layers = [3 * in_features, *hidden], list[nn.Module]()
        for inputs, outputs in zip(sizes, hidden, strict=False):
            layers += [nn.Linear(inputs, outputs), nn.LayerNorm(outputs), nn.ReLU()]
        self.layers = nn.Sequential(*layers, nn.Linear(sizes[-1], 1 + n_actions))

    def forward(self, observation: Tensor, goal: Tensor) -> Tensor:
        outputs = self.layers(torch.cat([observation, goal, (observation - goal).abs()], -1))
        value, gaps = outputs[..., :1], outputs[..., 1:]
        return _VALUE_STEPS * value - _FIRST_GUESS + _GAP_STEPS * (gaps - gaps.mean(-1, keepdim=True))


def state_size(space: spaces.Space) -> int:
    """How many numbers a ``flattened`` observation has."""
    if (size := spaces.flatdim(space)) > _LARGEST_STATE:
        raise ValueError(
            f"discover='goals' takes observations of up to {_LARGEST_STATE} numbers, counting an index as "
            f"one for each of its values, and these have {size}. Make them smaller."
        )
    return size


def flattened(space: Any, observation: Any) -> Tensor:
    """A batch of observations as ``[batch, numbers]``, with indices as one-hot vectors."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        keys: Any = sorted(space) if isinstance(space, spaces.Dict) else range(len(space))
        return torch.cat([flattened(space[key], observation[key]) for key in keys], -1)
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return observation.reshape(-1, spaces.flatdim(space)).float()
    sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()
    indices = zip(observation.reshape(-1, len(sizes)).unbind(-1), np.ravel(space.start), sizes, strict=True)
    ones = [x.unsqueeze(-1) == int(start) + torch.arange(n, device=x.device) for x, start, n in indices]
    return torch.cat(ones, -1).float()


def _as_batch(space: Any, observation: Any) -> Any:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        keys: Any = space if isinstance(space, spaces.Dict) else range(len(space))
        return {key: _as_batch(space[key], observation[key]) for key in keys}
    array = np.array(observation.cpu() if isinstance(observation, Tensor) else observation, np.float64)
    is_index = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
    if array.shape != space.shape:
        raise ValueError(f"got the shape {array.shape}")
    if not np.isfinite(array).all() or (is_index and ((array % 1).any() or array.astype(int) not in space)):
        raise ValueError(f"got {array}")
    return torch.from_numpy(array)


class Goals(nn.Module):
    """Knows the way from any state to any other. States are ``flattened`` observations of ``space``.

    Where the memory is a map with a route to the goal, that route is the way. Elsewhere the network's is.

    Attributes:
        paying: the few states whose arrival was worth most in this task, with their ``worth`` and ``routes``.
        value_scale: converts a worth to the unit of the task's values.
        choice_cost: what any other choice than heading for those costs, in that unit.
    """

    def __init__(self, space: spaces.Space, n_actions: int, index: StateIndex) -> None:
        super().__init__()
        self.space, self.n_actions, self.index, size = space, n_actions, index, state_size(space)
        self.scale, self.network = ColumnScale((size,)), GoalNetwork(size, n_actions)
        self.scale.hide_until_measured()
        self.paying, self.worth = nn.Buffer(torch.zeros(_N_PAYING, size)), nn.Buffer(torch.zeros(_N_PAYING))
        self.routes = nn.Buffer(torch.full((_N_PAYING, len(index.keys)), NO_ROUTE))
        self.choice_cost, self.gamma = nn.Buffer(torch.zeros(())), nn.Buffer(torch.ones(()))
        self.n_updates, self.value_scale = nn.Buffer(torch.tensor(0)), nn.Buffer(torch.ones(()))

    def forward(self, state: Tensor, goal: Tensor, route: Tensor) -> tuple[Tensor, Tensor]:
        """Minus the steps to ``goal`` after each action, and whether a ``GoalMemory.route`` says so.

        Args:
            state: ``[batch, numbers]``.
            goal: ``[batch or 1, goals, numbers]``, and ``route`` likewise.

        Returns:
            ``[batch, goals, actions]`` and ``[batch, goals]``.
        """
        inputs = torch.broadcast_tensors(self.scale(state).unsqueeze(-2), self.scale(goal))
        learned = steps_to_goal(self.network(*inputs), GOAL_GAMMA)
        rows = self.index(state).unsqueeze(-2).expand_as(learned)
        planned = (
            route.expand(state.shape[0], -1, -1).gather(-1, rows.clamp(min=0)).where(rows >= 0, NO_ROUTE)
        )
        has_route = planned.amin(-1) < NO_ROUTE
        steps = planned.where(planned < NO_ROUTE, learned + _OFF_ROUTE).where(
            has_route.unsqueeze(-1), learned
        )
        return -steps, has_route

    @property
    def weights(self) -> Tensor:
        """Those of the columns' squared differences, in a distance that has no units."""
        return self.scale.gain.square()

    def flatten(self, observation: Any) -> Tensor:
        return flattened(self.space, observation).to(self.worth)

    def state_of(self, observation: Any) -> Tensor:
        """One observation as a user gives it."""
        try:
            state = self.flatten(_as_batch(self.space, observation))[0]
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise ValueError(f"A goal must be one observation of {self.space}: {error}.") from error
        return state

    def has_arrived(self, state: Tensor, goal: Tensor, values: Tensor) -> Tensor:
        """``values`` are this module's output for the two."""
        return (state == goal).all(-1) | (~self.index.states_repeat & (values.amax(-1) > -_NEAR))

    @torch.no_grad()
    def advice(self, state: Tensor, mask: Tensor | None) -> tuple[Advice, Tensor]:
        """One option, which heads for the paying state that is worth most after discounting for the way.

        Also that worth, ``[batch, 1]``, in the unit of the task's values.
        """
        values = self(state, self.paying[None], self.routes[None])[0]
        best = greedy_value(values, mask=None if mask is None else mask.unsqueeze(-2).expand_as(values))
        worth, chosen = (self.worth * self.gamma ** (-best - 1).clamp(0.0, _OFF_ROUTE)).max(-1)
        policy, ones = ranked_policy(pick_row(values, chosen), mask), torch.ones_like(state[:, :1])
        advice = Advice(policy.unsqueeze(-2), ones, ones * self.worth.amax(-1) > 0)
        return advice, self.value_scale * worth.unsqueeze(-1)

    def choice_costs(self, n_choices: int, own: int) -> Tensor:
        """``choice_cost`` for each choice but the one at the index ``own``, which is that of ``advice``."""
        return self.choice_cost * (torch.arange(n_choices, device=self.worth.device) != own)

    def is_paying(self, state: Tensor) -> Tensor:
        """Marks the entries of ``paying`` that hold ``state``."""
        return (self.paying == state).all(-1) & (self.worth > 0)

    def note_arrival(self, state: Tensor, worth: float) -> None:
        """A known goal's worth follows what it pays now. A better state replaces the least of them.

        Each new paying state makes the known ones fade, since a continuous one is never met again.
        """
        if (known := self.is_paying(state)).any():
            self.worth[known] += _WORTH_RATE * (worth - self.worth[known])
            self.worth.clamp_(min=0)
        elif worth > 0:
            self.worth.mul_(_FADING)
            if worth > self.worth[least := self.worth.argmin()]:
                self.paying[least], self.worth[least] = state, worth

    def forget_task(self) -> None:
        for buffer in (self.paying, self.worth, self.choice_cost):
            buffer.zero_()


class ToGoal(nn.Module):
    """An option's policy and termination for one ``goal``. With ``keeps_memory``, it knows all others."""

    def __init__(self, goals: Goals, memory: GoalMemory, goal: Tensor, keeps_memory: bool = False) -> None:
        super().__init__()
        self.goals, self.memory = deepcopy((goals, memory if keeps_memory else None))
        self.goal, self.route = nn.Buffer(goal.clone()), nn.Buffer(memory.route(goal, is_fresh=True).clone())
        self.goals.forget_task()
        if not keeps_memory:
            forget_readings(self)

    def forward(self, observation: Any) -> tuple[Tensor, Tensor]:
        state = self.goals.flatten(observation)
        values = self.goals(state, self.goal[None, None], self.route[None, None])[0][:, 0]
        return ranked_policy(values), self.goals.has_arrived(state, self.goal, values)

    def as_option(self, name: str | None) -> Option:
        """It may start anywhere but at its goal."""
        source = Frozen(self)
        return Option(*(Head(source, part) for part in (_policy, _has_arrived, _is_away)), name=name)


def _policy(outputs: tuple[Tensor, Tensor]) -> Tensor:
    return outputs[0]


def _has_arrived(outputs: tuple[Tensor, Tensor]) -> Tensor:
    return outputs[1]


def _is_away(outputs: tuple[Tensor, Tensor]) -> Tensor:
    return ~outputs[1]


def goals_in(option: Option) -> ToGoal | None:
    """What ``option`` knows of all goals, if it came from ``learned_options``."""
    module = getattr(getattr(option.policy, "source", None), "module", None)
    return module if isinstance(module, ToGoal) and module.memory is not None else None
