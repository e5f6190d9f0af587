"""The deep-sea exploration task of Osband et al. (2020)."""

from typing import Any

import numpy as np
from gymnasium import spaces

from rl_plugins._util.plain import plain_arguments
from rl_plugins.envs._grid import GridEnv, checked_action


class DeepSea(GridEnv):
    """Sink one row per step. Only going right every time finds the treasure, and right costs a little.

    The observation is the cell, ``row * size + column``, which both host libraries one-hot encode;
    ``size ** 2`` is the sea floor, where episodes end. ``mapping_seed`` fixes which of the two actions
    means right in each cell. The last step's ``info["is_success"]`` tells whether the treasure was found.
    """

    @plain_arguments
    def __init__(self, size: int = 10, mapping_seed: int = 0, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        if size < 1:
            raise ValueError(f"size must be at least 1, got {size}.")
        self.size = size
        self.right_action = np.random.default_rng(mapping_seed).integers(2, size=(size, size))
        self.observation_space = spaces.Discrete(size * size + 1)
        self.action_space = spaces.Discrete(2)
        self._row = self._column = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        if options:
            raise ValueError(f"DeepSea takes no reset options, got {sorted(options)}.")
        self._row = self._column = 0
        return 0, {}

    def step(self, action: Any) -> tuple[int, float, bool, bool, dict[str, Any]]:
        if self._row == self.size:
            raise RuntimeError("The episode is over; call reset().")
        right = checked_action(action, self.action_space) == int(self.right_action[self._row, self._column])
        treasure = right and self._column == self.size - 1
        reward = treasure - right * 0.01 / self.size
        self._column = min(self._column + 1, self.size - 1) if right else max(self._column - 1, 0)
        self._row += 1
        if self._row == self.size:
            return self.size**2, reward, True, False, {"is_success": treasure}
        return self._row * self.size + self._column, reward, False, False, {}

    def _symbols(self) -> np.ndarray:
        symbols = np.full((self.size, self.size), " ")
        symbols[-1, -1] = "G"
        symbols[min(self._row, self.size - 1), self._column] = "A"
        return symbols
