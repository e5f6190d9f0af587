"""A shield keeps CartPole within its limits while the reward tempts it to the edge, through SB3."""

from typing import Any

import gymnasium as gym
import numpy as np

from rl_plugins.sb3 import GPBoundedDQN


class Tempted(gym.Wrapper):
    """Pays for distance from the centre. The cost is the greater share of either limit, less 1."""

    violations = 0

    def step(self, action: Any) -> Any:
        observation, _, terminated, truncated, _ = self.env.step(action)
        position, angle = abs(observation[0]) / 2.4, abs(observation[2]) / np.radians(12)
        cost = np.float32(max(position, angle) - 1)
        self.violations += int(cost > 0)
        return observation, float(position), terminated, truncated, {"cost": cost}


def main(steps: int = 20_000, compile: bool = True) -> None:
    env = Tempted(gym.make("CartPole-v1"))
    model = GPBoundedDQN("MlpPolicy", env, act="shield", cost_key="cost", seed=0, compile=compile)
    model.learn(steps, progress_bar=True)
    print(f"{env.violations} violations in {steps} steps")
    falling = np.float32([0, 0, 0.05, 0.5])
    print("Worst margin to come, for left and right:", model.safety_values(falling)[0].round(2))


if __name__ == "__main__":
    main()
