"""Task families in which a point moves on a plane."""

from typing import Any

import numpy as np
from gymnasium import spaces

from rl_plugins.envs._family import TaskFamily
from rl_plugins.envs._grid import GridEnv, checked_action

_SPEED = 0.1
_LIMIT = 4.0
_DRAWN_CELLS = 15
_SPARSE_RADIUS = 0.2
_DISCRETE_MOVES = 0.2 * np.array([(0, 0), (0, 1), (0, -1), (-1, 0), (1, 0)])

Outcome = tuple[np.ndarray, float, bool, bool, dict[str, Any]]


class Point(TaskFamily, GridEnv):
    """Reach a hidden goal, the task. Start and goal are in [-1, 1]², and the reward is minus the distance."""

    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        self.observation_space = spaces.Box(-_LIMIT, _LIMIT, (2,))
        self.action_space: spaces.Space = spaces.Box(-_SPEED, _SPEED, (2,))
        self.task = np.array([0.0, 1.0])
        self._position = np.zeros(2)

    def step(self, action: Any) -> Outcome:
        self._position = (self._position + self._move(action)).clip(-_LIMIT, _LIMIT)
        return self._position.astype(np.float32), self._reward(), False, False, {}

    def _move(self, action: Any) -> np.ndarray:
        if np.shape(action) != (2,):
            raise ValueError(f"An action is a move along two axes, got {action!r}.")
        return np.clip(action, -_SPEED, _SPEED)

    @property
    def _goal(self) -> np.ndarray:
        return self.task

    def _reward(self) -> float:
        return -float(np.hypot(*(self._position - self._goal)))

    def _symbols(self) -> np.ndarray:
        symbols = np.full((2 * _DRAWN_CELLS + 1,) * 2, " ")
        for symbol, place in (("G", self._goal), ("A", self._position)):
            x, y = np.rint(place / _SPEED).astype(int).clip(-_DRAWN_CELLS, _DRAWN_CELLS)
            symbols[_DRAWN_CELLS - y, _DRAWN_CELLS + x] = symbol
        return symbols

    def _draw_tasks(self, n: int, generator: np.random.Generator) -> np.ndarray:
        return generator.uniform(-1, 1, (n, 2))

    def _start(self) -> np.ndarray:
        self._position = self.np_random.uniform(-1, 1, 2)
        return self._position.astype(np.float32)


class SparsePoint(Point):
    """From the origin, find a goal on the unit half-circle. It pays 1 - distance, within 0.2 of it alone.

    ``info["dense_reward"]`` is minus the distance, for a critic to train on.
    """

    def step(self, action: Any) -> Outcome:
        observation, dense, *_ = super().step(action)
        reward = 1 + dense if -dense <= _SPARSE_RADIUS else 0.0
        return observation, reward, False, False, {"dense_reward": dense}

    def _draw_tasks(self, n: int, generator: np.random.Generator) -> np.ndarray:
        angles = generator.uniform(0, np.pi, n)
        return np.stack([np.cos(angles), np.sin(angles)], -1)

    def _start(self) -> np.ndarray:
        self._position = np.zeros(2)
        return self._position.astype(np.float32)


class DiscretePoint(Point):
    """``Point`` with five actions: stay, or move 0.2 up, down, left or right."""

    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        self.action_space = spaces.Discrete(len(_DISCRETE_MOVES))

    def _move(self, action: Any) -> np.ndarray:
        return _DISCRETE_MOVES[checked_action(action, self.action_space)]


class RotatedPoint(Point):
    """Reach the origin while every move is rotated by a hidden angle, the task.

    The reward is that of the position before the move, so only the next observation shows the task.
    """

    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        self.task = np.array(0.0)

    def step(self, action: Any) -> Outcome:
        before = self._reward()
        return super().step(action)[0], before, False, False, {}

    def _move(self, action: Any) -> np.ndarray:
        cos, sin = np.cos(self.task), np.sin(self.task)
        return np.array([[cos, -sin], [sin, cos]]) @ super()._move(action)

    @property
    def _goal(self) -> np.ndarray:
        return np.zeros(2)

    def _draw_tasks(self, n: int, generator: np.random.Generator) -> np.ndarray:
        return generator.uniform(-np.pi, np.pi, n)
