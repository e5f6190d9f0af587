"""Searching by going to rarely seen states, and heading for those that have paid."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from rl_plugins.functional import greedy_value, masked_argmax
from rl_plugins.functional.options import Advice, all_choices, joined
from rl_plugins.modules.agents.options import OptionValueAgent, happens
from rl_plugins.modules.agents.protocol import Decision, Layout, Mask, State
from rl_plugins.modules.options.goals import Goals
from rl_plugins.modules.options.memory import GoalMemory

_NOT_SEARCHING, _WANDERING = 0, -1  # any other goal is 1 + a row of the memory
_LONGEST_STRETCH = 500  # steps after which a long episode decides anew whether to search
_UNPAID_SEARCH_SHARE = 0.9
_PATIENCE, _SPARE_STEPS = 1.5, 10  # a trip is given up after its expected steps times the one, plus the other
_WANDERING_STEPS = 10
_SLIP_CHANCE = 0.1  # of a random action where the network leads, which may be in a loop


@dataclass(unsafe_hash=True)
class GoalAgent(OptionValueAgent):
    """Has one more option after the given ones, which heads for the best state that has paid.

    A share ε of the episodes, or most while nothing has paid, search instead (Ecoffet et al. 2021): they go
    to a rarely seen state, wander from there, and pick the next. ``network`` gives the flattened observation
    in place of the discovered options' values.
    """

    goals: Goals = field(kw_only=True)
    memory: GoalMemory = field(kw_only=True)
    column_keys = (*OptionValueAgent.column_keys, "goal")  # type: ignore[assignment]

    def state_layout(self) -> Layout:
        return super().state_layout() | dict.fromkeys(
            ("goal", "trip_steps", "stretch_steps"), ((), torch.long)
        )

    def _choices(self, outputs: Any, mask: Mask) -> tuple[Tensor, Advice]:
        values, given, here = outputs
        own, worth = self.goals.advice(here, mask)
        options = joined(given, own)
        n_options = options.termination.shape[-1]
        values = values + worth - self.goals.choice_costs(values.shape[-1], n_options - 1)
        return values, all_choices(options, None, 1.0, values[..., n_options:], mask)

    def act(
        self, observation: Any, state: State, is_first: Tensor, deterministic: bool = False, mask: Mask = None
    ) -> Decision:
        outputs = self.network(observation)
        action, (option,), columns = self._decide(outputs, state, is_first, deterministic, mask)
        if deterministic or self.forced is not None:
            none = torch.zeros_like(option)
            return Decision(action, (option, none, none, none), columns | {"goal": none})
        goal, trip_steps, stretch_steps = state[1:]
        is_due = is_first | (stretch_steps <= 0)
        share = self.epsilon if self.goals.worth.any() else self.epsilon.clamp(min=_UNPAID_SEARCH_SHARE)
        goal = goal.where(~is_due, torch.where(happens(share, goal), _WANDERING, _NOT_SEARCHING))
        trip_steps, stretch_steps = trip_steps * ~is_due, stretch_steps.where(~is_due, _LONGEST_STRETCH)
        if (searches := goal != _NOT_SEARCHING).any():
            own = outputs[0].shape[-1] - self.goals.n_actions - 1
            found, next_goal, trip_steps = self._search(outputs[2], goal, trip_steps, mask)
            goal, action = next_goal.where(searches, goal), found.where(searches, action)
            chosen = torch.where(goal == _WANDERING, own + 1 + action, own).where(searches, option)
            switched = torch.where(searches, (chosen != state[0]) & ~is_first, columns["option_switched"])
            option, columns = chosen, {"option": chosen, "option_switched": switched}
        return Decision(action, (option, goal, trip_steps - 1, stretch_steps - 1), columns | {"goal": goal})

    def _search(self, here: Tensor, goal: Tensor, steps: Tensor, mask: Mask) -> tuple[Tensor, Tensor, Tensor]:
        """The action, the goal and the steps that remain for it. Wandering tries new actions first."""
        goals, memory, goal = self.goals, self.memory, goal.clone()
        sets_out = (goal == _WANDERING) & (steps <= 0) & (memory.size > 0)
        for env in sets_out.nonzero()[:, 0]:
            goal[env] = 1 + memory.rare_row(goals.weights)
        there = memory.next_state[(goal - 1).clamp(min=0)]
        routes = torch.stack([memory.route(state) for state in there])
        values, has_route = (x[:, 0] for x in goals(here, there.unsqueeze(1), routes.unsqueeze(1)))
        expected = -greedy_value(values, mask=mask)
        steps = steps.where(
            ~sets_out, (_PATIENCE * expected).long().clamp(0, _LONGEST_STRETCH) + _SPARE_STEPS
        )
        ends = (goal > 0) & (goals.has_arrived(here, there, values) | (steps <= 0))
        goal, steps = goal.where(~ends, _WANDERING), steps.where(~ends, _WANDERING_STEPS)
        is_random = (goal == _WANDERING) | (~has_route & happens(_SLIP_CHANCE, goal))
        random = torch.rand_like(values) + (goals.index(here) < 0)
        return masked_argmax(random.where(is_random.unsqueeze(-1), values), mask), goal, steps
