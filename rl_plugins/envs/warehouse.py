"""Inventory control in units and euros, and a reorder-point rule for it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from rl_plugins.envs._grid import GridEnv, checked_action

_ORDER_SIZES = (0, 1000, 2000, 4000, 6000)  # units; a pallet holds 1,000
_CAPACITY = 10_000  # units

_WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_MEAN_DEMAND = (700, 700, 800, 1100, 1600, 1800, 300)  # units, at the mean price
_DEMAND_SPREAD = 0.3  # demand is uniform within this fraction of its mean
_PRICE_ELASTICITY = 4.0

_MEAN_PRICE, _MIN_PRICE, _MAX_PRICE = 20.0, 19.0, 21.0  # € for a unit
_PRICE_PERSISTENCE = 0.7
_PRICE_NOISE = 0.15  # €
_UNIT_COST = 17.0  # €
_ORDER_COST = 1800.0  # € for a delivery of any size
_HOLDING_COST = 0.25  # € for a unit, overnight


class Warehouse(GridEnv):
    """Each morning, order 0, 1, 2, 4 or 6 pallets of 1,000 units. They are in stock two mornings later.

    Demand is random, follows the weekday and falls as the market's price rises. Demand beyond the stock is
    lost, and a delivery beyond the capacity of 10,000 units is sent back. The reward is the day's profit in
    euros: the margin on the units sold, minus a fixed cost for an order and the cost of holding what is left.

    The observation holds ``stock`` and ``arriving`` (tomorrow's delivery) in units, ``price`` in euros and
    ``weekday`` (0 is Monday). ``info["demand"]`` and ``info["lost_sales"]`` are the day's, in units.
    """

    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        self.observation_space = spaces.Dict(
            arriving=spaces.Box(0, _ORDER_SIZES[-1], (1,)),
            price=spaces.Box(_MIN_PRICE, _MAX_PRICE, (1,)),
            stock=spaces.Box(0, _CAPACITY, (1,)),
            weekday=spaces.Discrete(len(_WEEKDAYS)),
        )
        self.action_space = spaces.Discrete(len(_ORDER_SIZES))
        self._stock = self._arriving = self._weekday = 0
        self._price = _MEAN_PRICE

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        super().reset(seed=seed)
        if options:
            raise ValueError(f"Warehouse takes no reset options, got {sorted(options)}.")
        self._stock = int(self.np_random.integers(2000, 4000, endpoint=True))
        self._arriving = self._weekday = 0
        self._price = _MEAN_PRICE
        return self._observe(), {}

    def step(self, action: Any) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        order = _ORDER_SIZES[checked_action(action, self.action_space)]
        mean_demand = _MEAN_DEMAND[self._weekday] * (_MEAN_PRICE / self._price) ** _PRICE_ELASTICITY
        demand = round(mean_demand * (1 + _DEMAND_SPREAD * (2 * self.np_random.random() - 1)))
        sold = min(demand, self._stock)
        left = self._stock - sold
        profit = (self._price - _UNIT_COST) * sold - _HOLDING_COST * left - _ORDER_COST * (order > 0)

        self._stock, self._arriving = min(left + self._arriving, _CAPACITY), order
        self._weekday = (self._weekday + 1) % len(_WEEKDAYS)
        price = _MEAN_PRICE + _PRICE_PERSISTENCE * (self._price - _MEAN_PRICE)
        self._price = min(
            max(price + _PRICE_NOISE * self.np_random.standard_normal(), _MIN_PRICE), _MAX_PRICE
        )
        return self._observe(), profit, False, False, {"demand": demand, "lost_sales": demand - sold}

    def render(self) -> Any:
        if self.render_mode != "ansi":
            return super().render()
        return (
            f"{_WEEKDAYS[self._weekday]}: {self._stock} in stock, {self._arriving} arriving, "
            f"price {self._price:.2f} €"
        )

    def _symbols(self) -> np.ndarray:
        """A bar for the stock and one for tomorrow's delivery, with a cell for 500 units."""
        filled = np.arange(0, _CAPACITY, 500) < np.array([[self._stock], [self._arriving]])
        return np.where(filled, [["A"], ["G"]], " ")

    def _observe(self) -> dict[str, Any]:
        return {
            "arriving": np.array([self._arriving], np.float32),
            "price": np.array([self._price], np.float32),
            "stock": np.array([self._stock], np.float32),
            "weekday": np.int64(self._weekday),
        }


@dataclass(frozen=True)
class WarehouseController:
    """The (s, S) rule for ``Warehouse``. Call it with one observation for one action.

    Args:
        reorder_point: It orders when the units in stock and arriving are at most this many.
        order_up_to: It chooses the order that brings those units nearest to this.
    """

    reorder_point: float = 3000.0
    order_up_to: float = 6500.0

    def __call__(self, observation: Mapping[str, Any]) -> int:
        position = observation["stock"].item() + observation["arriving"].item()
        if position > self.reorder_point:
            return 0
        misses = [abs(position + size - self.order_up_to) for size in _ORDER_SIZES]
        return misses.index(min(misses))
