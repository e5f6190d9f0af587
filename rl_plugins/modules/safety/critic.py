"""Which actions are safe, by a GP over costs and a head that looks ahead."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from tensordict import NestedKey
from torch import Tensor, nn

from rl_plugins._migrations.state_dicts import upgrade_pickled_critic, upgrade_safety_critic
from rl_plugins._util.gradients import without_gradients
from rl_plugins._util.plain import plain_arguments
from rl_plugins.functional.safety import safe_or_best, safe_set, safety_discount, safety_values
from rl_plugins.modules.graph_checks import NOT_FINITE, checked
from rl_plugins.modules.safety.cost_model import CostModel
from rl_plugins.modules.units import ColumnScale
from rl_plugins.modules.values.ensemble import EnsembleMLP

_WORST_MARGIN = -2.0  # how far a violation goes matters little, and would drown the margins that do
_MILDEST_VIOLATION = -1.0
# The agent presses against the head's error, which adds up over the steps that it looks ahead.
_ERRORS_IN_RESERVE, _LARGEST_RESERVE = 30.0, 0.5
_ROWS_AT_ONCE = 2**17
_TRIES = 4  # of an action, before the head's output for it means anything
_FEWEST_UPDATES, _MOST_UPDATES = 300, 6000  # to learn a new limit, or a dataset
_STALE = (
    "The cost limit has changed, and the safety head still looks ahead for the old one. Retrain it with "
    "SafetyLearner.retrain(lambda: buffer.sample(128)) before it acts."
)


def updates_to_relearn(n_steps: int) -> int:
    """How many updates a safety critic needs to learn so many steps, or to learn them under a new limit."""
    return min(max(n_steps, _FEWEST_UPDATES), _MOST_UPDATES)


class Verdict(NamedTuple):
    """On each action of some states, ``[*, actions]``.

    Attributes:
        values: the worst margin to come, as far as the critic looks.
        safe: the valid actions whose cost is bounded within the limit and whose value reaches the reserve.
            A state may have none.
        allowed: those or, with none, the least bad.
        doubt: how far the value might be too low.
    """

    values: Tensor
    safe: Tensor
    allowed: Tensor
    doubt: Tensor


class SafetyHead(nn.Module):
    """From a ``CostModel``'s ``action_inputs`` to each member's worst margin, ``[*, members, actions]``."""

    def __init__(self, costs: CostModel, n_members: int, hidden: Sequence[int]) -> None:
        super().__init__()
        self.per_action = bool(costs.candidate_dim)
        self.size = costs.gp.input_dim if self.per_action else costs.state_dim
        n_outputs = 1 if self.per_action else costs.require_action_bounds()
        self.members = EnsembleMLP(self.size, n_outputs, n_members, hidden)

    def forward(self, inputs: Tensor) -> Tensor:
        if self.per_action:
            blocks: Sequence[Tensor] = [inputs]
            if not torch.compiler.is_exporting() and (rows := math.prod(inputs.shape[:-1])) > _ROWS_AT_ONCE:
                blocks = inputs.chunk(rows // _ROWS_AT_ONCE + 1, -2)
            return torch.cat([self.members(block) for block in blocks], -3).squeeze(-1).transpose(-1, -2)
        return self.members(inputs[..., 0, : self.size])


class SafetyCritic(nn.Module):
    """Judges each action by its margin and, with a ``head``, by the worst margin that must follow it.

    The GP's bound guards the step itself. The head learns from the costs that were seen, and not from that
    bound: the worst of many wide bounds is a violation whatever the agent does.

    After a change of ``costs.limit`` the head is stale, and the critic refuses to judge by it until it has
    had one update for each step observed: at least 300, and at most 6,000. See ``SafetyLearner.retrain``.

    Args:
        costs: the GP over costs. The head sees of an observation what that sees.
        look_ahead: whether there is a head. Without one, an action is safe if its own margin is positive.
        n_members: the head's members, of which the least counts.
        reserve: the least value that is safe, as a share of the greatest margin. By default it follows the
            head's error.
    """

    _retraining = (math.nan, 0)  # the limit that a stale head is learning, and its updates so far

    @plain_arguments
    def __init__(
        self,
        costs: CostModel,
        *,
        look_ahead: bool = True,
        n_members: int = 3,
        hidden: Sequence[int] = (64, 64),
        reserve: float | None = None,
    ) -> None:
        if reserve is not None and not 0 <= reserve < 1:
            raise ValueError(f"reserve is a share of the greatest margin, in [0, 1); got {reserve}.")
        super().__init__()
        self.costs, self.fixed_reserve = costs, reserve
        self.head = SafetyHead(costs, n_members, hidden) if look_ahead else None
        self.scale = ColumnScale([costs.gp.input_dim], std=1.0)
        self.scale.hide_until_measured()
        self.input_sum = nn.Buffer(
            torch.zeros(costs.gp.input_dim, dtype=torch.float64)
        )  # it counts the actions
        self.n_observed = nn.Buffer(torch.tensor(0))
        self.error = nn.Buffer(torch.tensor(0.0))
        self.trained_limit = nn.Buffer(torch.tensor(math.nan, dtype=torch.float64))

    @property
    def reserve(self) -> Tensor | float:
        if self.fixed_reserve is not None:
            return self.fixed_reserve
        return (_ERRORS_IN_RESERVE * self.error).clamp(max=_LARGEST_RESERVE)

    @property
    def discount(self) -> float:
        """g, which rises with the data so that the head learns the near future first."""
        return safety_discount(int(self.n_observed))

    @torch.no_grad()
    def observe(self, inputs: Tensor, costs: Tensor) -> None:
        """Learn from the ``inputs`` of some transitions, ``[n, inputs]``, and their ``costs``."""
        self.costs.observe(inputs, costs)
        if not len(inputs):
            return
        self.scale.measure(inputs)
        self.input_sum.add_(inputs.to(self.input_sum).sum(0))
        self.n_observed.add_(len(inputs))

    @torch.no_grad()
    def note_errors(self, errors: Tensor) -> None:
        """Take in the head's TD errors on a batch. ``rl_plugins.learner.SafetyLearner`` calls this."""
        error = errors.square().mean().sqrt().to(self.error)
        self.error.lerp_(torch.where(error.isfinite(), error, self.error), 0.01)
        limit, n_updates = self._retraining
        n_updates = n_updates + 1 if limit == self.costs.limit else 1
        if self.is_stale and n_updates < updates_to_relearn(int(self.n_observed)):
            self._retraining = self.costs.limit, n_updates
            self.trained_limit.fill_(math.inf)  # a head that is between two limits serves neither
        else:
            self._retraining = math.nan, 0
            self.trained_limit.fill_(self.costs.limit)

    @property
    def is_stale(self) -> Tensor:
        """Whether the head has learnt to look ahead for another limit than the present one."""
        return ~self.trained_limit.isnan() & (self.trained_limit != self.costs.limit)

    @without_gradients
    def forward(
        self,
        observation: Any,
        shape: Sequence[int],
        mask: Tensor | None = None,
        *,
        look_ahead: bool = True,
        exploring: bool = False,
        acting: bool = True,
    ) -> Verdict:
        """The verdict on a batch of observations of ``shape``, whose valid actions ``mask`` marks.

        Only a verdict that is for a loss, and not for ``acting``, may come from a stale head.
        """
        inputs = self.costs.action_inputs(observation, torch.Size(shape))
        inputs = checked(inputs, inputs.isfinite(), NOT_FINITE)
        lower, expected = self.costs.margins(inputs)
        mask = None if mask is None else mask.to(lower.device)
        if look_ahead and self.head is not None:
            members = self.head(self._head_inputs(inputs)).to(lower)
            if acting:
                members = checked(members, ~self.is_stale, _STALE)
            values, doubt = safety_values(members, expected), members.amax(-2) - members.amin(-2)
            if exploring and not self.head.per_action:  # or an action would stay unsafe for being untried
                tries = self.input_sum[self.head.size :].round().to(lower.device)
                values = torch.where(tries < _TRIES, expected, values)
            safe = safe_set(values, self.reserve, safe_set(lower, 0.0, mask))
        else:
            values, doubt = lower, 2 * (expected - lower)
            safe = safe_set(values, self.fixed_reserve or 0.0, mask)
        scores = values
        if exploring:  # where every action looks doomed, the way out can only be one that is little known
            scores = values + doubt * ~safe_set(values, 0.0, mask).any(-1, keepdim=True)
        return Verdict(values, safe, safe_or_best(safe, scores, mask), doubt)

    @torch.no_grad()
    def loss_inputs(self, observation: Any, next_observation: Any, cost: Tensor) -> dict[NestedKey, Tensor]:
        """What ``SafetyLoss`` reads of some transitions, beside their actions, end flags and masks."""
        now, following = (self.costs.action_inputs(x, cost.shape) for x in (observation, next_observation))
        return self.loss_inputs_at(now, following, cost)

    @torch.no_grad()
    def loss_inputs_at(self, now: Tensor, following: Tensor, cost: Tensor) -> dict[NestedKey, Tensor]:
        """The same, from both observations' ``action_inputs``. The GP may not have seen ``cost`` yet."""
        margin, expected = self.costs.margin_of(cost).clamp(max=1), self.costs.margins(following)[1]
        # The slightest violation counts as a large one, or the head's error would hide it.
        margin = torch.where(cost > self.costs.limit, margin.clamp(_WORST_MARGIN, _MILDEST_VIOLATION), margin)
        return {
            "safety_input": self._head_inputs(now),
            "safety_discount": torch.full_like(margin, self.discount),
            ("next", "safety_input"): self._head_inputs(following),
            ("next", "margin"): margin.unsqueeze(-1),
            ("next", "action_margins"): expected.clamp(min=_WORST_MARGIN),
        }

    def _head_inputs(self, inputs: Tensor) -> Tensor:
        return self.scale(inputs.to(self.input_sum.device))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        upgrade_safety_critic(ColumnScale, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(upgrade_pickled_critic(ColumnScale, state))
