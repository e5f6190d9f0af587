"""Keeping budgets: each cost has a price, which rises while episodes exceed the budget and falls otherwise.

The price is a Lagrange multiplier, under proportional-integral control (Stooke et al. 2020). The agent learns
from the reward less the priced costs (Tessler et al. 2019), so any loss will do, and no critic is added.
"""

import math
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from rl_plugins.recipes.constraints import Budget

_PROPORTIONAL, _INTEGRAL = 0.5, 0.5
_SHORT, _LONG = 0.25, 5.0  # the spans of running means, in response times
_SLACK = 0.25  # how far below the budget to aim, in spreads
_LEAST_SPREAD = 0.1  # of the budget
_HIGHEST_LEVEL = math.log(1e4)


@dataclass
class _Control:
    """One budget's price, and running means of the episodes so far."""

    price: float = 0.0
    unit: float = 0.0
    integral: float = 0.0
    episode_cost: float = 0.0
    squared_excess: float = 0.0
    reward_size: float = 0.0
    cost_size: float = 0.0
    squared_cost: float = 0.0
    n_steps: int = 0
    n_episodes: int = 0

    def on_episode(self, budget: float, n_steps: int, sums: Sequence[float], response: int) -> None:
        """``sums`` are those of |r|, c, |c| and c² over the episode."""
        rewards, cost, sizes, squares = sums
        self.n_steps += n_steps
        # Every episode counts alike in the mean of their costs, however long it is.
        self.n_episodes += 1
        usual = self.n_steps / self.n_episodes
        short, long = (min(usual / min(span * response, self.n_steps), 1) for span in (_SHORT, _LONG))
        self.episode_cost += short * (cost - self.episode_cost)
        self.squared_excess += long * ((cost - budget) ** 2 - self.squared_excess)
        by_steps = min(n_steps / min(_LONG * response, self.n_steps), 1)
        self.reward_size += by_steps * (rewards / n_steps - self.reward_size)
        self.cost_size += by_steps * (sizes / n_steps - self.cost_size)
        self.squared_cost += by_steps * (squares / n_steps - self.squared_cost)
        if self.squared_cost:
            self.unit = (self.reward_size or 1.0) * self.cost_size / self.squared_cost
        spread = max(math.sqrt(self.squared_excess), _LEAST_SPREAD * abs(budget))
        error = (self.episode_cost - budget) / spread + _SLACK if spread else 0.0
        step = _INTEGRAL * error * min(n_steps / response, 1)
        self.integral = min(max(self.integral + step, 0), _HIGHEST_LEVEL)
        level = min(max(self.integral + _PROPORTIONAL * error, 0), _HIGHEST_LEVEL)
        # At a level of log 2, a typical cost is worth a mean reward. The exponential reaches any other rate.
        self.price = math.expm1(level) * self.unit


class Prices:
    """The price of each budget's cost, in units of reward."""

    def __init__(self, budgets: Sequence[Budget]) -> None:
        self.budgets, self.controls = list(budgets), [_Control() for _ in budgets]
        self._under_way: dict[int, list[list[float]]] = {}  # for each episode: a row for each budget

    def on_step(
        self,
        rewards: np.ndarray,
        costs: np.ndarray,
        done: np.ndarray,
        response: int,
        episodes: Sequence[int] | None = None,
    ) -> None:
        """``costs`` are ``[environments, budgets]``. A policy follows a price within ``response`` steps.

        ``episodes`` says which episode each step belongs to; by default, that of its environment.
        """
        steps = zip(
            episodes or range(len(done)), rewards.tolist(), costs.tolist(), done.tolist(), strict=True
        )
        for env, reward, own, is_end in steps:
            rows = self._under_way.get(env) or self._under_way.setdefault(env, [[0.0] * 5 for _ in own])
            for row, cost in zip(rows, own, strict=True):
                row[:] = row[0] + 1, row[1] + abs(reward), row[2] + cost, row[3] + abs(cost), row[4] + cost**2
            if is_end:
                for budget, control, (n_steps, *sums) in zip(self.budgets, self.controls, rows, strict=True):
                    control.on_episode(budget.budget, int(n_steps), sums, response)
                del self._under_way[env]
            elif rows[0][0] == _LONG * response:
                warnings.warn(
                    f"An episode has lasted {rows[0][0]:.0f} steps, and a Budget only acts as episodes end. "
                    "Give the environment a time limit, as with gymnasium.wrappers.TimeLimit.",
                    stacklevel=2,
                )

    def cut(self, envs: Sequence[int]) -> None:
        """The episodes that are under way there do not go on, and so do not count."""
        for env in envs:
            self._under_way.pop(env, None)

    @property
    def are_zero(self) -> bool:
        return not any(control.price for control in self.controls)

    def priced(self, rewards: np.ndarray, costs: Sequence[np.ndarray]) -> np.ndarray:
        """``rewards`` less each budget's priced ``costs``, and shrunk to about the size that they had."""
        growth = 1 + sum(x.price * x.cost_size / (x.reward_size or 1.0) for x in self.controls)
        paid = sum(control.price * cost for control, cost in zip(self.controls, costs, strict=True))
        return ((rewards - paid) / growth).astype(np.float32, copy=False)

    def logs(self) -> dict[str, float]:
        figures: dict[str, float] = {}
        for budget, control in zip(self.budgets, self.controls, strict=True):
            if control.n_episodes:
                figures |= {f"{budget.key}_mean": control.episode_cost, f"{budget.key}_price": control.price}
        return figures

    def state_dict(self) -> dict[str, Any]:
        controls = {x.key: asdict(control) for x, control in zip(self.budgets, self.controls, strict=True)}
        under_way = [(env, [list(row) for row in rows]) for env, rows in self._under_way.items()]
        return {"controls": controls, "under_way": under_way}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A budget on another cost than the saved ones starts at a price of 0."""
        self.controls = [_Control(**state["controls"].get(x.key, {})) for x in self.budgets]
        is_same = list(state["controls"]) == [x.key for x in self.budgets]
        self._under_way = {env: [list(row) for row in rows] for env, rows in state["under_way"] if is_same}
