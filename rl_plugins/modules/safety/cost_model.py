"""A GP over costs, and the margins that it leaves to a limit."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from rl_plugins._util.plain import plain_arguments
from rl_plugins.functional.bounds import DEFAULT_BETA, require_beta, reward_interval
from rl_plugins.functional.safety import margin_scale
from rl_plugins.modules.gp.reward_model import RewardModel, beside

_GRADED = 10.0  # the ratio of the greatest violation to the least


class CostModel(RewardModel):
    """A ``RewardModel`` of costs. A step is a violation if its cost exceeds ``limit``.

    A margin is the distance from a cost to the limit, as a share of the greatest such distance among the
    safe costs so far. So it is at most about 1, and negative for a violation, whatever the cost's units.

    If the least cost so far is the limit itself, as with 0/1 costs and a limit of 0, no GP could ever show
    a step to be safe. Margins are then measured from halfway to the least violation.

    Until costs have varied, nothing tells how far they might, so every action is judged by the one seen.

    Args:
        limit: the greatest cost that is safe.
        beta: an action's margin is that of μ + βσ.
        **kwargs: for ``RewardModel``.

    Examples:
        >>> model = CostModel(state_dim=1, n_actions=2)
        >>> model.observe(torch.tensor([[0.0, 1, 0], [0, 0, 1]]), torch.tensor([0, 1]))
        >>> model.margin_of(torch.tensor([0.0, 1.0])).tolist()
        [1.0, -1.0]
    """

    @plain_arguments
    def __init__(
        self, state_dim: int, n_actions: int, *, limit: float = 0.0, beta: float = DEFAULT_BETA, **kwargs: Any
    ) -> None:
        if not math.isfinite(limit):
            raise ValueError(f"The cost limit must be finite, got {limit}.")
        super().__init__(state_dim, n_actions, **kwargs)
        self.limit, self.beta = limit, require_beta(beta)
        self.least = nn.Buffer(torch.tensor(math.inf))
        self.second_least, self.greatest = (nn.Buffer(torch.tensor(x)) for x in (math.inf, -math.inf))

    @torch.no_grad()
    def observe(self, inputs: Tensor, costs: Tensor) -> None:
        """Learn from the ``inputs`` of some transitions, and their ``costs``."""
        if not (costs := costs.to(self.least)).isfinite().all():
            raise ValueError("A cost is NaN or infinite. Nothing was learnt from these steps.")
        if not costs.numel():
            return
        self.gp.observe(inputs, costs)
        was_graded = self._is_graded()
        known = torch.cat([costs.flatten(), torch.stack([self.least, self.second_least])])
        self.least.copy_(known.min())
        self.second_least.copy_(torch.where(known > self.least, known, math.inf).min())
        self.greatest.copy_(torch.maximum(self.greatest, costs.max()))
        if self._is_graded() and not was_graded:
            warnings.warn(
                f"No cost has been below the limit of {self.limit}, and violations range from "
                f"{float(self.second_least):.3g} to {float(self.greatest):.3g}. A GP can seldom rule out so "
                "small a violation, so few actions will count as safe. Give a signed cost, or one of 0 or 1, "
                "or a limit that allows the small ones.",
                stacklevel=2,
            )

    def _is_graded(self) -> bool:
        smallest, largest = self.second_least - self.limit, self.greatest - self.limit
        return bool(self.least == self.limit and largest > _GRADED * smallest)

    def summary(self, observation: Any, shape: torch.Size) -> Tensor:
        """All that ``action_inputs`` reads of some observations: the state, beside any candidates."""
        return (
            self.action_inputs(observation, shape) if self.candidate_dim else self._state(observation, shape)
        )

    def inputs_from(self, summary: Tensor) -> Tensor:
        """``action_inputs``, from a ``summary``."""
        if self.candidate_dim:
            return summary
        return beside(summary, self._actions(None, summary.shape[:-1]))

    def margin_of(self, costs: Tensor) -> Tensor:
        """The margins of ``costs``, in float32."""
        edge, unit = margin_scale(torch.full_like(self.least, self.limit), self.least, self.second_least)
        return (edge.to(costs.device) - costs.float()) / unit.to(costs.device)

    def margins(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The margins of μ + βσ and of μ: the lower bound, and what is expected."""
        mean, std = self.gp.predict(inputs)
        lower, expected = self.margin_of(torch.stack([reward_interval(mean, std, self.beta)[1], mean]))
        # The σ of constant costs has no real scale, but ranks the actions by how little is known of them.
        unjudged = expected - (std / self.gp.reward_scale[1].to(std)).clamp(max=1).to(expected) / 2
        return torch.where(self.gp.is_varied.to(lower.device), lower, unjudged), expected
