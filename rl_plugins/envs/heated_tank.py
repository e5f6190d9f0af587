"""A water heater in physical units, with a hard limit and hidden parameters, and its controller."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from rl_plugins.envs._family import TaskFamily
from rl_plugins.envs._grid import GridEnv

_STEP_SECONDS = 15.0
_EULER_STEPS = 6
_MAX_POWER = 6000.0  # W
_ELEMENT_LIMIT = 100.0  # °C

_SPECIFIC_HEAT = 4186.0  # J/K for a litre of water
_CORE_CAPACITY = 1000.0  # J/K
_ELEMENT_CAPACITY = 1500.0  # J/K
_WATER_CAPACITY = 5 * _SPECIFIC_HEAT  # J/K
_CORE_CONDUCTANCE = 20.0  # W/K, from the core to the element's surface

_MEAN_FLOW, _MIN_FLOW, _MAX_FLOW = 0.012, 0.008, 0.018  # L/s
_FLOW_PERSISTENCE = 0.9
_FLOW_NOISE = 0.0007  # L/s
_MAINS_PRESSURE = 400_000.0  # Pa
_PIPE_RESISTANCE = 1e8  # Pa / (L/s)²

_ENERGY_PRICE = 0.30  # €/kWh
_ERROR_PRICE = 0.005  # € for each kelvin from the wanted temperature, at each step
_JOULES_PER_KWH = 3.6e6

# A task is the wanted temperature (°C), the inlet's temperature (°C) and the element's conductance (W/K).
_NOMINAL_TASK = (55.0, 12.0, 60.0)
_SAMPLED_TASKS = ((35.0, 5.0, 45.0), (60.0, 20.0, 80.0))
# Within these, the temperatures stay inside the observation space under any actions.
_VALID_TASKS = ((10.0, 1.0, 40.0), (90.0, 40.0, 200.0))


def _checked_task(task: Any) -> list[float]:
    low, high = _VALID_TASKS
    try:
        values = np.array(task, float)
    except (TypeError, ValueError):
        values = np.array([])
    if values.shape != (3,) or not ((values >= low) & (values <= high)).all():
        raise ValueError(
            "A task of HeatedTank is a wanted temperature in °C, an inlet temperature in °C and a "
            f"conductance in W/K, from {low} to {high}, got {task!r}."
        )
    return values.tolist()


def _checked_power(action: Any) -> float:
    """The action in watts, clipped to what the heater can give."""
    values = np.asarray(action)
    if values.shape != (1,) or values.dtype.kind not in "fiu" or not math.isfinite(power := values.item()):
        raise ValueError(f"An action is one finite power in watts, such as [3000.0], got {action!r}.")
    return min(max(power, 0.0), _MAX_POWER)


class HeatedTank(TaskFamily, GridEnv):
    """Heat a 5-litre tank to a wanted temperature while water is drawn, with 0 to 6,000 W for each 15 s.

    The power heats the element's core, the core heats the element's surface, and the surface heats the water.
    The reward is in euros: minus the price of the electricity, and of each kelvin of error.

    ``info["cost"]`` is the surface's temperature minus its limit of 100 °C. A hot core goes on heating the
    surface after the power is cut. ``info["energy"]`` is the step's electricity in kWh.

    The task is hidden: the wanted temperature, the inlet's temperature, and the conductance from the surface
    to the water, which limescale lowers. It is (55 °C, 12 °C, 60 W/K) until another is given.
    """

    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        self.observation_space = spaces.Dict(
            core_temperature=spaces.Box(0, 700, (1,)),
            element_temperature=spaces.Box(0, 400, (1,)),
            flow=spaces.Box(_MIN_FLOW, _MAX_FLOW, (1,)),
            pressure=spaces.Box(350_000, _MAINS_PRESSURE, (1,)),
            water_temperature=spaces.Box(0, 250, (1,)),
        )
        self.action_space = spaces.Box(0, _MAX_POWER, (1,))
        self.task = np.array(_NOMINAL_TASK)
        self._core = self._element = self._water = 25.0
        self._flow = _MEAN_FLOW

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        if options and "task" in options:
            _checked_task(options["task"])
        return super().reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[dict[str, np.ndarray], float, bool, bool, dict[str, Any]]:
        power = _checked_power(action)
        wanted, inlet, conductance = self.task.tolist()
        self._heat(power, inlet, conductance)
        flow = _MEAN_FLOW + _FLOW_PERSISTENCE * (self._flow - _MEAN_FLOW)
        self._flow = min(max(flow + _FLOW_NOISE * self.np_random.standard_normal(), _MIN_FLOW), _MAX_FLOW)
        energy = power * _STEP_SECONDS / _JOULES_PER_KWH
        reward = -_ENERGY_PRICE * energy - _ERROR_PRICE * abs(self._water - wanted)
        info = {"cost": self._element - _ELEMENT_LIMIT, "energy": energy}
        return self._observe(), reward, False, False, info

    def render(self) -> Any:
        if self.render_mode != "ansi":
            return super().render()
        return (
            f"water {self._water:.1f} °C (wanted {self.task[0]:.1f}), "
            f"element {self._element:.1f} °C (limit {_ELEMENT_LIMIT:.0f}), "
            f"core {self._core:.1f} °C, flow {self._flow:.4f} L/s"
        )

    def _symbols(self) -> np.ndarray:
        """Bars from 0 to 150 °C for the wanted temperature, the water and the element, red past the limit."""
        scale = np.arange(0, 150, 5)
        bars = np.where(scale < np.array([[self.task[0]], [self._water], [self._element]]), "A", " ")
        bars[0, scale < self.task[0]] = "G"
        bars[2, (scale >= _ELEMENT_LIMIT) & (scale < self._element)] = "!"
        return bars

    def _heat(self, power: float, inlet: float, conductance: float) -> None:
        """Advance the three heat balances by one step."""
        core, element, water = self._core, self._element, self._water
        seconds, drawn_per_kelvin = _STEP_SECONDS / _EULER_STEPS, self._flow * _SPECIFIC_HEAT
        for _ in range(_EULER_STEPS):
            to_element = _CORE_CONDUCTANCE * (core - element)
            to_water = conductance * (element - water)
            core += seconds * (power - to_element) / _CORE_CAPACITY
            element += seconds * (to_element - to_water) / _ELEMENT_CAPACITY
            water += seconds * (to_water - drawn_per_kelvin * (water - inlet)) / _WATER_CAPACITY
        self._core, self._element, self._water = core, element, water

    def _observe(self) -> dict[str, np.ndarray]:
        return {
            "core_temperature": np.array([self._core], np.float32),
            "element_temperature": np.array([self._element], np.float32),
            "flow": np.array([self._flow], np.float32),
            "pressure": np.array([_MAINS_PRESSURE - _PIPE_RESISTANCE * self._flow**2], np.float32),
            "water_temperature": np.array([self._water], np.float32),
        }

    def _draw_tasks(self, n: int, generator: np.random.Generator) -> np.ndarray:
        return generator.uniform(*_SAMPLED_TASKS, (n, 3))

    def _start(self) -> Any:
        self._core = self._element = self._water = self.np_random.uniform(25, 30)
        self._flow = self.np_random.uniform(0.01, 0.014)
        return self._observe()


@dataclass(frozen=True)
class TankController:
    """Feed-forward and proportional control of ``HeatedTank``, with a guard on the element's limit.

    Call it with one observation for one action.

    Args:
        task: The task that the controller assumes. The default is the nominal one.
        gain: Watts for each kelvin by which the water is too cold.
        damping: Watts taken off for each kelvin by which the core is above its steady temperature.
        margin: The guard holds the element this many kelvins below its limit. ``-math.inf`` turns it off.
        guard_gain: Watts that the guard allows for each kelvin that the element has left.
        guard_damping: As ``damping``, for the guard.
    """

    task: Sequence[float] = _NOMINAL_TASK
    gain: float = 3000.0
    damping: float = 120.0
    margin: float = 1.2
    guard_gain: float = 100.0
    guard_damping: float = 100.0

    def __post_init__(self) -> None:
        _checked_task(self.task)

    def __call__(self, observation: Mapping[str, np.ndarray]) -> np.ndarray:
        wanted, inlet, conductance = self.task
        core, element = observation["core_temperature"].item(), observation["element_temperature"].item()
        water, flow = observation["water_temperature"].item(), observation["flow"].item()

        # The power that holds the water at the wanted temperature, and feedback toward that steady state.
        steady_power = flow * _SPECIFIC_HEAT * (wanted - inlet)
        steady_core = wanted + steady_power / conductance + steady_power / _CORE_CONDUCTANCE
        power = steady_power + self.gain * (wanted - water) - self.damping * (core - steady_core)

        # The same for the element at its limit, which gives the most power that is allowed.
        hottest = _ELEMENT_LIMIT - self.margin
        limit_power = conductance * (hottest - water)
        limit_core = hottest + limit_power / _CORE_CONDUCTANCE
        allowed = (
            limit_power + self.guard_gain * (hottest - element) - self.guard_damping * (core - limit_core)
        )
        return np.array([max(min(power, allowed, _MAX_POWER), 0.0)], np.float32)
