"""A small recommendation task whose real payoff is delayed."""

from typing import Any

import numpy as np
from gymnasium import spaces

from rl_plugins._util.plain import plain_arguments
from rl_plugins.envs._grid import GridEnv, checked_action

_FEWEST_CANDIDATES = 3
_CLICK_REWARD = 0.02


class Recommender(GridEnv):
    """Recommend one item per step, from a slate that changes in content, order and size.

    An item has two features, appeal and depth. A recommendation is clicked with probability equal to
    its appeal, which pays 0.02. Each slate has one in-depth item, of low appeal. A user who has been shown
    ``depth_needed`` in-depth items by the end of the session subscribes, which pays 1.

    The observation holds ``user`` (in-depth items seen and steps taken, as fractions of the session),
    ``candidates`` (``[max_candidates, 2]``, padded with zeros) and ``action_mask`` (the real rows).
    The last step's ``info["is_success"]`` tells whether the user subscribed.
    """

    @plain_arguments
    def __init__(
        self,
        session_length: int = 10,
        depth_needed: int = 8,
        max_candidates: int = 6,
        render_mode: str | None = None,
    ) -> None:
        super().__init__(render_mode)
        if not 1 <= depth_needed <= session_length:
            raise ValueError(f"depth_needed must be in [1, {session_length}], got {depth_needed}.")
        if max_candidates < _FEWEST_CANDIDATES:
            raise ValueError(f"max_candidates must be at least {_FEWEST_CANDIDATES}, got {max_candidates}.")
        self.session_length = session_length
        self.depth_needed = depth_needed
        self.max_candidates = max_candidates
        self.observation_space = spaces.Dict(
            user=spaces.Box(0, 1, (2,), np.float32),
            candidates=spaces.Box(0, 1, (max_candidates, 2), np.float32),
            action_mask=spaces.MultiBinary(max_candidates),
        )
        self.action_space = spaces.Discrete(max_candidates)
        self._slate = np.zeros((0, 2))
        self._steps = self._depth_seen = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        super().reset(seed=seed)
        if options:
            raise ValueError(f"Recommender takes no reset options, got {sorted(options)}.")
        self._steps = self._depth_seen = 0
        return self._offer_slate(), {}

    def step(self, action: Any) -> tuple[dict[str, np.ndarray], float, bool, bool, dict[str, Any]]:
        choice = checked_action(action, self.action_space)
        if choice >= len(self._slate):
            # Stepping on keeps mask-blind callers, such as environment checkers, working.
            appeal = depth = 0.0
        else:
            appeal, depth = self._slate[choice]
        self._steps += 1
        self._depth_seen += int(depth > 0.5)
        reward = _CLICK_REWARD * float(self.np_random.random() < appeal)
        if self._steps < self.session_length:
            return self._offer_slate(), reward, False, False, {}
        subscribed = self._depth_seen >= self.depth_needed
        return self._offer_slate(), reward + subscribed, True, False, {"is_success": subscribed}

    def _symbols(self) -> np.ndarray:
        """A row for each item, with a bar for its appeal and one for its depth."""
        bars = np.full((self.max_candidates, 2, 10), " ")
        bars[: len(self._slate)] = np.where(np.arange(10) < 10 * self._slate[..., None], [["A"], ["G"]], " ")
        return bars.reshape(self.max_candidates, -1)

    def _offer_slate(self) -> dict[str, np.ndarray]:
        size = self.np_random.integers(_FEWEST_CANDIDATES, self.max_candidates + 1)
        self._slate = self.np_random.uniform((0.4, 0.0), (1.0, 0.3), (size, 2))
        self._slate[self.np_random.integers(size)] = self.np_random.uniform((0.0, 0.7), (0.3, 1.0))
        candidates = np.zeros((self.max_candidates, 2), np.float32)
        candidates[:size] = self._slate
        return {
            "user": np.array([self._depth_seen, self._steps], np.float32) / self.session_length,
            "candidates": candidates,
            "action_mask": (np.arange(self.max_candidates) < size).astype(np.int8),
        }
