"""A shield keeps CartPole within its limits while the reward tempts it to the edge, through TorchRL."""

from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torchrl.envs import GymWrapper

from rl_plugins.recipes import GPBoundedDQN


class Tempted(gym.Wrapper):
    """Pays for distance from the centre. The cost is the greater share of either limit, less 1."""

    def step(self, action: Any) -> Any:
        observation, _, terminated, truncated, _ = self.env.step(action)
        position, angle = abs(observation[0]) / 2.4, abs(observation[2]) / np.radians(12)
        cost = np.float32(max(position, angle) - 1)
        return observation, float(position), terminated, truncated, {"cost": cost}


def main(steps: int = 10_000, compile: bool = True) -> None:
    env = GymWrapper(Tempted(gym.make("CartPole-v1")))
    recipe = GPBoundedDQN(
        env, act="shield", cost_key="cost", seed=0, compile=compile
    )  # it reads info["cost"]
    recipe.trainer(total_frames=steps).train()
    falling = torch.tensor([0, 0, 0.05, 0.5])
    print("Worst margin to come, for left and right:", recipe.safety_values(falling)[0].numpy().round(2))
    violated = recipe.buffer[:]["costs"].numpy() > 0
    print("Violations in each fifth of training:", [int(x.sum()) for x in np.array_split(violated, 5)])


if __name__ == "__main__":
    main()
