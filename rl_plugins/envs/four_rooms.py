"""The four-rooms task of Sutton, Precup and Singh (1999)."""

from typing import Any

import numpy as np
from gymnasium import spaces

from rl_plugins.envs._grid import MOVES, Cell, GridEnv, checked_action, value_iteration

_DOORWAYS = ((3, 6), (6, 2), (7, 9), (10, 6))
_SLIP = 1 / 9  # the probability of each move that was not chosen


def _walls() -> np.ndarray:
    walls = np.ones((13, 13), dtype=bool)
    walls[1:-1, 1:-1] = False
    walls[:, 6] = walls[6, :6] = walls[7, 6:] = True
    for doorway in _DOORWAYS:
        walls[doorway] = False
    return walls


class FourRooms(GridEnv):
    """Reach the goal from a random cell, on a slippery floor.

    The observation indexes ``cells``. Actions are up, down, left and right; the chosen move happens
    with probability 2/3. Arriving at the goal pays 1 and ends the episode.
    ``reset(options={"task": (row, column)})`` moves the goal until it is moved again.
    """

    def __init__(self, goal: Cell = (7, 9), render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        self.walls = _walls()
        self.cells: list[Cell] = [(int(row), int(column)) for row, column in np.argwhere(~self.walls)]
        self._index = {cell: index for index, cell in enumerate(self.cells)}
        self._arrival = [
            [self._index.get((row + down, column + right), index) for down, right in MOVES]
            for index, (row, column) in enumerate(self.cells)
        ]
        self.observation_space = spaces.Discrete(len(self.cells))
        self.action_space = spaces.Discrete(len(MOVES))
        self._goal = self._locate(goal)
        self._state = 0

    @property
    def goal(self) -> Cell:
        """The goal's (row, column)."""
        return self.cells[self._goal]

    def sample_tasks(self, n: int, seed: int | None = None) -> list[Cell]:
        """``n`` different goals in the lower-right room."""
        room = [(row, column) for row, column in self.cells if row > 7 and column > 6]
        if not 0 <= n <= len(room):
            raise ValueError(f"The lower-right room has {len(room)} cells; cannot draw {n} goals.")
        return [room[index] for index in np.random.default_rng(seed).permutation(len(room))[:n]]

    def optimal_steps(self) -> float:
        """The fewest expected steps to the goal, averaged over start cells, by value iteration."""
        n_cells, n_moves = len(self.cells), len(MOVES)
        move_given_action = np.full((n_moves, n_moves), _SLIP) + np.eye(n_moves) * (1 - n_moves * _SLIP)
        transitions = move_given_action @ np.eye(n_cells)[self._arrival]
        transitions[..., self._goal] = 0
        steps = -value_iteration(transitions, -np.ones((n_cells, n_moves)), gamma=1.0).max(-1)
        return float(np.delete(steps, self._goal).mean())

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        if unknown := set(options or ()) - {"task"}:
            raise ValueError(f"Unknown reset options {sorted(unknown)}; move the goal with 'task'.")
        if options:
            self._goal = self._locate(options["task"])
        start = int(self.np_random.integers(len(self.cells) - 1))
        self._state = start + (start >= self._goal)
        return self._state, {}

    def step(self, action: Any) -> tuple[int, float, bool, bool, dict[str, Any]]:
        move = checked_action(action, self.action_space)
        slip = int(self.np_random.random() / _SLIP) + 1
        if slip < len(MOVES):
            move = (move + slip) % len(MOVES)
        self._state = self._arrival[self._state][move]
        arrived = self._state == self._goal
        return self._state, float(arrived), arrived, False, {}

    def _locate(self, goal: Any) -> int:
        if np.shape(goal) != (2,) or tuple(goal) not in self._index:
            raise ValueError(f"The goal must be the (row, column) of a free cell, got {goal!r}.")
        return self._index[tuple(goal)]

    def _symbols(self) -> np.ndarray:
        symbols = np.where(self.walls, "#", " ")
        symbols[self.goal] = "G"
        symbols[self.cells[self._state]] = "A"
        return symbols
