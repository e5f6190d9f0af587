"""The part that keeps a recipe's constraints. To the agent's loss, both kinds belong to the environment.

A shield (``shielding.py``) replaces unsafe actions, and the loss learns from those that were proposed. Prices
(``prices.py``) are taken from the rewards that the loss learns from.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from rl_plugins.data.transitions import Column, Draw, Transitions
from rl_plugins.learner.graph.cache import Mode
from rl_plugins.modules import ActionShield
from rl_plugins.modules.safety.action_shield import require_shieldable
from rl_plugins.recipes.base.run import Problem
from rl_plugins.recipes.constraints import Budget, Limit
from rl_plugins.recipes.offline.checking import Steps
from rl_plugins.recipes.offline.storing import rows_of, trajectory_ends
from rl_plugins.recipes.parts.action_shielding import ActionShielding
from rl_plugins.recipes.parts.costs import read_costs
from rl_plugins.recipes.parts.prices import Prices
from rl_plugins.recipes.parts.shielding import Shielding, TakenStep

Infos = list[dict[str, Any]]


class Constraints:
    """Has ``shielding`` if there is a ``Limit``, and ``prices`` if there is a ``Budget``.

    Args:
        squashes: whether the agent proposes continuous actions in [-1, 1].
        mask_part: the part of a Dict observation that marks the valid actions, if there is one.
        seed: for the shield's first weights, which take none of the run's random numbers.
        shielding: a variant that keeps the recipe's limits, in place of a ``Limit`` among ``constraints``.
    """

    def __init__(
        self,
        constraints: Sequence[Limit | Budget],
        problem: Problem,
        squashes: bool,
        mask_part: str | None,
        seed: int | None,
        shielding: Shielding | None = None,
    ) -> None:
        limits = [x for x in constraints if isinstance(x, Limit)]
        budgets = [x for x in constraints if isinstance(x, Budget)]
        actions = problem.action_space
        if limits and squashes and isinstance(actions, spaces.Box):
            require_shieldable(actions)
            actions = spaces.Box(-1, 1, actions.shape)
        with torch.random.fork_rng(devices=[]):
            if seed is not None:
                torch.default_generator.manual_seed(seed)
            shape = (problem.observation_space, actions, mask_part, problem.device)
            self.shielding = ActionShielding(limits, *shape) if limits else shielding
        self.prices = Prices(budgets) if budgets else None
        self._limit_keys = [] if self.shielding is None else self.shielding.keys
        self._budget_keys = [x.key for x in budgets]

    @property
    def shield(self) -> ActionShield | None:
        return None if self.shielding is None else self.shielding.shield

    def expect(self, is_alone: bool) -> None:
        """A host may say that no code of a user's will run until its next call of this."""
        if self.shielding is not None:
            self.shielding.expect(is_alone)

    def on_step(self, step: TakenStep, infos: Infos, mode: Mode, response: int) -> None:
        """Learn from a step of every environment. Raises, and keeps nothing of it, if a cost is amiss."""
        limited, budgeted = _costs(self._limit_keys, infos), _costs(self._budget_keys, infos)
        if self.prices is not None:
            self.prices.on_step(step.reward, budgeted, step.done, response, step.episodes, step.deterministic)
        if self.shielding is not None:
            self.shielding.on_step(step, limited, mode)

    def on_reset(self, envs: Sequence[int]) -> None:
        """Runs when the episodes that were under way in ``envs`` are abandoned."""
        if self.prices is not None:
            self.prices.cut(envs)
        if (shielding := self.shielding) is not None:
            shielding.steps.cut(envs)
            shielding.log.violating_envs = [env for env in shielding.log.violating_envs if env not in envs]

    def learn_dataset(self, steps: Steps, mode: Mode) -> None:
        """Teach the shield a log, whose continuous actions lie in [-1, 1]."""
        if (shielding := self.shielding) is None or shielding.optimizer is None:
            return
        costs = np.stack([steps["infos"][key] for key in self._limit_keys], -1).astype(np.float32)
        actions, masks, done = steps["actions"], steps.get("next_action_masks"), trajectory_ends(steps)
        if isinstance(space := shielding.action_space, spaces.Box):
            actions = space.low + (actions + 1) / 2 * (space.high - space.low)
        whole = (steps["observations"], actions, steps["rewards"], steps["next_observations"])
        shielding.steps.cut([0])
        for rows in np.array_split(np.arange(len(costs)), math.ceil(len(costs) / shielding.batch_size)):
            step = TakenStep(*(rows_of(part, rows) for part in (*whole, steps["terminated"], done)))
            step = step._replace(next_mask=masks if masks is None else masks[rows], episodes=[0] * len(rows))
            shielding.store(step, costs[rows])
        shielding.relearn(len(costs), mode)

    # The rewards that the loss learns from

    def priced(self, rewards: np.ndarray, infos: Infos) -> np.ndarray:
        """For a step of every environment."""
        if self.prices is None or self.prices.are_zero:
            return rewards
        return self.prices.priced(rewards, list(_costs(self._budget_keys, infos).T))

    def declare_columns(self, buffer: Transitions) -> None:
        """A replay buffer keeps the costs, since prices change."""
        columns = {key: Column(None, np.float32, value=partial(read_costs, key)) for key in self._budget_keys}
        buffer.declare(**{_column_name(key): column for key, column in columns.items()})

    def rewards_at(self, replay: Transitions, draw: Draw, rewards: Any = None) -> np.ndarray | None:
        """For some stored steps, at the present prices; or None if those change nothing.

        ``rewards`` take the place of the stored ones, and may have further dimensions in front.
        """
        if self.prices is None or self.prices.are_zero:
            return None
        costs = [getattr(replay, _column_name(key))[draw.rows, draw.envs] for key in self._budget_keys]
        return self.prices.priced(replay.rewards[draw.rows, draw.envs] if rewards is None else rewards, costs)

    # Logs and files

    def _parts(self) -> dict[str, Any]:
        parts = {"safety": self.shielding, "budget": self.prices}
        return {name: part for name, part in parts.items() if part is not None}

    def logs(self) -> dict[str, float]:
        parts = self._parts().items()
        return {f"{group}/{name}": x for group, part in parts for name, x in part.logs().items()}

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._parts().items()}

    def load_state_dict(self, state: dict[str, Any], strict: bool = True) -> None:
        """A part that ``state`` lacks stays as it is, however ``strict`` SB3 asks it to be."""
        for name, part in self._parts().items():
            if name in state:
                part.load_state_dict(state[name])


def require_shield_for(state: dict[str, Any] | None, constraints: Constraints | None) -> None:
    """Raise if saved weights would lose their shield."""
    if "safety" in (state or {}) and (constraints is None or constraints.shielding is None):
        raise ValueError(
            f"These weights learned behind a shield, on {list(state['safety']['limits'])}, and count on it "  # type: ignore[index]
            "to replace their unsafe actions. Keep a Limit on each of those costs."
        )


def _costs(keys: Sequence[str], infos: Infos) -> Any:
    if len(keys) == 1:
        return read_costs(keys[0], infos)[:, None]
    return np.array([read_costs(key, infos) for key in keys]).T if keys else None


def _column_name(key: str) -> str:
    return f"cost:{key}"
