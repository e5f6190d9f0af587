"""Keeping budgets: each cost has a price, which rises while episodes exceed the budget and falls otherwise.

The price is a Lagrange multiplier, under proportional-integral control (Stooke et al. 2020). The agent learns
from the reward less the priced costs (Tessler et al. 2019), so any loss will do, and no critic is added.

The deterministic policy, which is the one that gets deployed, can cost more than the one that explores. So
some episodes of training are deterministic, and the price follows whichever kind costs more.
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
_EPISODES_PER_DETERMINISTIC = 8
_FAR_BELOW = 0.9  # of the budget; while episodes cost so much less than it, none is deterministic
_FASTEST_GAP_RATE = 0.25
# A deterministic policy can walk in circles. It explores once its episode is twice the longest recent one.
_OVERDUE, _LONGEST_DECAY = 2, 0.99


def is_deterministic_turn(episode_number: Any) -> Any:
    """Whether that episode is a deterministic one, once ``Prices.tests_deterministic`` holds."""
    return (episode_number + 1) % _EPISODES_PER_DETERMINISTIC == 0


@dataclass
class _Control:
    """One budget's price, and running means of the episodes so far.

    ``gap`` is how much more a deterministic episode costs. The other means are of those that explore.
    """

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
    gap: float = 0.0
    was_near: bool = False
    longest_episode: float = 0.0
    n_deterministic: int = 0

    def on_deterministic_episode(self, cost: float, response: int) -> None:
        self.n_deterministic += 1
        steps_between = _EPISODES_PER_DETERMINISTIC * self.n_steps / max(self.n_episodes, 1)
        rate = min(steps_between / (_LONG * response), _FASTEST_GAP_RATE)
        self.gap += rate * (cost - self.episode_cost - self.gap)

    def on_episode(self, budget: float, n_steps: int, sums: Sequence[float], response: int) -> None:
        """``sums`` are those of |r|, c, |c| and c² over the episode."""
        rewards, cost, sizes, squares = sums
        self.n_steps += n_steps
        self.longest_episode = max(_LONGEST_DECAY * self.longest_episode, n_steps)
        # Every episode counts alike in the mean of their costs, however long it is.
        self.n_episodes += 1
        usual = self.n_steps / self.n_episodes
        short, long = (min(usual / min(span * response, self.n_steps), 1) for span in (_SHORT, _LONG))
        self.episode_cost += short * (cost - self.episode_cost)
        allowed = budget - max(self.gap, 0)
        self.squared_excess += long * ((cost - allowed) ** 2 - self.squared_excess)
        by_steps = min(n_steps / min(_LONG * response, self.n_steps), 1)
        self.reward_size += by_steps * (rewards / n_steps - self.reward_size)
        self.cost_size += by_steps * (sizes / n_steps - self.cost_size)
        self.squared_cost += by_steps * (squares / n_steps - self.squared_cost)
        if self.squared_cost:
            self.unit = (self.reward_size or 1.0) * self.cost_size / self.squared_cost
        spread = max(math.sqrt(self.squared_excess), _LEAST_SPREAD * abs(budget))
        excess = self.episode_cost - allowed
        self.was_near |= excess >= -_FAR_BELOW * abs(budget)
        error = excess / spread + _SLACK if spread else 0.0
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
        self._deterministic: set[int] = set()  # those of them that began so
        self.n_begun, self._has_overdue = 0, False

    @property
    def tests_deterministic(self) -> bool:
        """Whether episodes are deterministic in their turn. A budget that is never near changes nothing."""
        return any(control.was_near for control in self.controls) and not self._has_overdue

    def deterministic_envs(self, n_envs: int) -> np.ndarray | None:
        """For a host that does not number episodes: where the next step is deterministic, if anywhere."""
        for env in range(n_envs):
            if env not in self._under_way:
                self._begin(env, self.tests_deterministic and is_deterministic_turn(self.n_begun))
        if not self._deterministic or self._has_overdue:
            return None
        return np.array([env in self._deterministic for env in range(n_envs)])

    def _begin(self, episode: int, is_deterministic: bool) -> list[list[float]]:
        self.n_begun += 1
        if is_deterministic:
            self._deterministic.add(episode)
        return self._under_way.setdefault(episode, [[0.0] * 5 for _ in self.budgets])

    def on_step(
        self,
        rewards: np.ndarray,
        costs: np.ndarray,
        done: np.ndarray,
        response: int,
        episodes: Sequence[int] | None = None,
        deterministic: np.ndarray | None = None,
    ) -> None:
        """``costs`` are ``[environments, budgets]``. A policy follows a price within ``response`` steps.

        ``episodes`` says which episode each step belongs to; by default, that of its environment.
        ``deterministic`` marks the steps that did not explore.
        """
        steps = zip(
            episodes or range(len(done)), rewards.tolist(), costs.tolist(), done.tolist(), strict=True
        )
        self._has_overdue = False
        for i, (env, reward, own, is_end) in enumerate(steps):
            rows = self._under_way.get(env) or self._begin(
                env, deterministic is not None and deterministic[i]
            )
            for row, cost in zip(rows, own, strict=True):
                row[:] = row[0] + 1, row[1] + abs(reward), row[2] + cost, row[3] + abs(cost), row[4] + cost**2
            if is_end:
                for budget, control, (n_steps, *sums) in zip(self.budgets, self.controls, rows, strict=True):
                    if env in self._deterministic:
                        control.on_deterministic_episode(sums[1], response)
                    else:
                        control.on_episode(budget.budget, int(n_steps), sums, response)
                self.cut([env])
                continue
            if env in self._deterministic:
                self._has_overdue |= rows[0][0] > _OVERDUE * self.controls[0].longest_episode
            if rows[0][0] == _LONG * response:
                warnings.warn(
                    f"An episode has lasted {rows[0][0]:.0f} steps, and a Budget only acts as episodes end. "
                    "Give the environment a time limit, as with gymnasium.wrappers.TimeLimit.",
                    stacklevel=2,
                )

    def cut(self, envs: Sequence[int] | None = None) -> None:
        """The episodes that are under way there, or all of them, do not go on, and so do not count."""
        for env in list(self._under_way) if envs is None else envs:
            self._under_way.pop(env, None)
            self._deterministic.discard(env)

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
            if control.n_deterministic:
                figures[f"{budget.key}_deterministic"] = control.episode_cost + control.gap
        return figures

    def state_dict(self) -> dict[str, Any]:
        controls = {x.key: asdict(control) for x, control in zip(self.budgets, self.controls, strict=True)}
        under_way = [(env, [list(row) for row in rows]) for env, rows in self._under_way.items()]
        turns = {"deterministic": sorted(self._deterministic), "n_begun": self.n_begun}
        return {"controls": controls, "under_way": under_way, **turns}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A budget on another cost than the saved ones starts at a price of 0."""
        self.controls = [_Control(**state["controls"].get(x.key, {})) for x in self.budgets]
        is_same = list(state["controls"]) == [x.key for x in self.budgets]
        self._under_way = {env: [list(row) for row in rows] for env, rows in state["under_way"] if is_same}
        self._deterministic = self._under_way.keys() & state.get("deterministic", ())
        self.n_begun = state.get("n_begun", 0)
