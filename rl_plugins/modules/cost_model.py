"""A GP over costs, and the margins that it leaves to a limit."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from rl_plugins._plain import plain_arguments
from rl_plugins.functional.bounds import require_beta, reward_interval
from rl_plugins.modules.reward_model import RewardModel


class CostModel(RewardModel):
    """A ``RewardModel`` of costs. A step is a violation if its cost exceeds ``limit``.

    A margin is the distance from a cost to the limit, as a share of the greatest such distance among the
    safe costs so far. So it is at most about 1, and negative for a violation, whatever the cost's units.

    If the least cost so far is the limit itself, as with 0/1 costs and a limit of 0, no GP could ever show
    a step to be safe. Margins are then measured from halfway to the mean violation.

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
        self, state_dim: int, n_actions: int, *, limit: float = 0.0, beta: float = 2.0, **kwargs: Any
    ) -> None:
        if not math.isfinite(limit):
            raise ValueError(f"The cost limit must be finite, got {limit}.")
        super().__init__(state_dim, n_actions, **kwargs)
        self.limit, self.beta = limit, require_beta(beta)
        self.least = nn.Buffer(torch.tensor(math.inf))
        # Of the costs above the least, which do not depend on the limit: it may change.
        self.n_above, self.sum_above = (nn.Buffer(torch.zeros((), dtype=torch.float64)) for _ in range(2))

    @torch.no_grad()
    def observe(self, inputs: Tensor, costs: Tensor) -> None:
        """Learn from the ``inputs`` of some transitions, and their ``costs``."""
        if not (costs := costs.to(self.least)).isfinite().all():
            raise ValueError("A cost is NaN or infinite. Nothing was learnt from these steps.")
        if not costs.numel():
            return
        seen = self.gp.n_observations
        self.gp.observe(inputs, costs)
        if costs.min() < self.least < math.inf:
            self.sum_above.add_((seen - self.n_above) * self.least)
            self.n_above.fill_(seen)
        self.least.copy_(torch.minimum(self.least, costs.min()))
        above = costs[costs > self.least]
        self.n_above.add_(len(above))
        self.sum_above.add_(above.sum())

    def margin_of(self, costs: Tensor) -> Tensor:
        """The margins of ``costs``, in float32."""
        limit = torch.full_like(self.least, self.limit)
        excess = torch.where(self.n_above > 0, self.sum_above / self.n_above - limit, 1).float()
        edge = torch.where(self.least == limit, limit + excess / 2, limit)
        unit = torch.where(self.least.isfinite(), (edge - self.least).abs(), 1)
        return (edge.to(costs.device) - costs.float()) / unit.to(costs.device)

    def margins(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The margins of μ + βσ and of μ: the lower bound, and what is expected."""
        mean, std = self.gp.predict(inputs)
        lower, expected = self.margin_of(torch.stack([reward_interval(mean, std, self.beta)[1], mean]))
        return lower, expected
