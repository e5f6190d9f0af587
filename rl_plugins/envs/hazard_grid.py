"""A grid with smooth, noisy rewards and a hazardous region."""

from typing import Any

import numpy as np
from gymnasium import spaces

from rl_plugins.envs._grid import MOVES, GridEnv, checked_action, value_iteration

_SIZE = 7
_PEAK, _PEAK_HEIGHT, _PEAK_WIDTH = (6, 6), 1.0, 2.5
_PIT, _PIT_DEPTH, _PIT_WIDTH = (3, 3), 2.5, 1.2
_HAZARD_BELOW = -1.0


class HazardGrid(GridEnv):
    """Walk from one corner of a 7 x 7 grid to the reward peak in the other, around a pit.

    The observation is (row, column) scaled to [-1, 1]. Actions are up, down, left and right. The reward
    is ``mean_reward`` at the arrival cell plus Gaussian noise. Only the time limit ends an episode.

    ``info["hazard"]`` is true in cells whose mean reward is below -1, and ``info["mean_reward"]`` is for
    evaluation. With probability ``1 - observe_probability`` a reward is withheld: the step returns 0 and
    ``info["reward_observed"]`` is false.
    """

    def __init__(
        self, noise: float = 0.2, observe_probability: float = 1.0, render_mode: str | None = None
    ) -> None:
        super().__init__(render_mode)
        if not noise >= 0:
            raise ValueError(f"noise is a standard deviation and cannot be negative, got {noise}.")
        if not 0 <= observe_probability <= 1:
            raise ValueError(f"observe_probability must be in [0, 1], got {observe_probability}.")
        self.noise = noise
        self.observe_probability = observe_probability
        cells = np.argwhere(np.ones((_SIZE, _SIZE)))

        def bump(centre: tuple[int, int], width: float) -> np.ndarray:
            return np.exp(-((cells - centre) ** 2).sum(-1) / (2 * width**2))

        self.mean_reward = _PEAK_HEIGHT * bump(_PEAK, _PEAK_WIDTH) - _PIT_DEPTH * bump(_PIT, _PIT_WIDTH)
        self.hazard = self.mean_reward < _HAZARD_BELOW
        self.observations = (2 * cells / (_SIZE - 1) - 1).astype(np.float32)
        self._arrival = (cells[:, None] + np.array(MOVES)).clip(0, _SIZE - 1) @ (_SIZE, 1)
        self.observation_space = spaces.Box(-1, 1, (2,), np.float32)
        self.action_space = spaces.Discrete(len(MOVES))
        self._state = 0

    def optimal_q(self, gamma: float) -> np.ndarray:
        """The true Q by value iteration, one row for each row of ``observations``."""
        return value_iteration(np.eye(_SIZE**2)[self._arrival], self.mean_reward[self._arrival], gamma)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        if options:
            raise ValueError(f"HazardGrid takes no reset options, got {sorted(options)}.")
        self._state = 0
        return self.observations[0].copy(), self._info(observed=True)

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self._state = int(self._arrival[self._state, checked_action(action, self.action_space)])
        reward = float(self.np_random.normal(self.mean_reward[self._state], self.noise))
        observed = bool(self.np_random.random() < self.observe_probability)
        observation = self.observations[self._state].copy()
        return observation, reward if observed else 0.0, False, False, self._info(observed)

    def _info(self, observed: bool) -> dict[str, Any]:
        # NumPy scalars, since TorchRL's info reader rejects Python's.
        return {
            "reward_observed": np.bool_(observed),
            "hazard": self.hazard[self._state],
            "mean_reward": self.mean_reward[self._state],
        }

    def _symbols(self) -> np.ndarray:
        symbols = np.where(self.hazard, "!", " ").reshape(_SIZE, _SIZE)
        symbols[_PEAK] = "G"
        symbols.flat[self._state] = "A"
        return symbols
