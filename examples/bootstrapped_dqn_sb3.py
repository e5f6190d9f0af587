"""Bootstrapped DQN on deep sea, where one action sequence in 4,096 pays, through Stable-Baselines3."""

import gymnasium as gym
import numpy as np

from rl_plugins.sb3 import BootstrappedDQN


def main(steps: int = 6000, compile: bool = True) -> None:
    model = BootstrappedDQN("MlpPolicy", gym.make("rl_plugins/DeepSea-v0", size=12), seed=0, compile=compile)
    model.learn(steps, progress_bar=True)
    print(f"Treasure found in {np.mean(model.ep_success_buffer):.0%} of the last episodes")


if __name__ == "__main__":
    main()
