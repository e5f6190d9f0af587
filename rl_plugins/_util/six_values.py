"""Safety-Gymnasium's convention, in which ``step`` returns a cost after the reward."""

from typing import Any

import gymnasium as gym


class CostInInfo(gym.Wrapper):
    """Moves the cost of a six-value ``step`` to ``info["cost"]``. Five values pass as they are."""

    def step(self, action: Any) -> Any:
        outcome: Any = self.env.step(action)
        if len(outcome) != 6:
            return outcome
        observation, reward, cost, terminated, truncated, info = outcome
        return observation, reward, terminated, truncated, {**info, "cost": cost}
