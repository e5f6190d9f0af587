"""Bootstrapped DQN on deep sea, where one action sequence in 4,096 pays, in a TorchRL loop of your own."""

import numpy as np
from torchrl.collectors import Collector
from torchrl.envs import GymEnv

from rl_plugins.recipes import BootstrappedDQN

SIZE = 12


def main(steps: int = 6000, compile: bool = True) -> None:
    env = GymEnv("rl_plugins/DeepSea-v0", size=SIZE)
    recipe = BootstrappedDQN(env, seed=0, total_frames=steps, compile=compile)
    collector = Collector(
        env, recipe.policy, frames_per_batch=SIZE, total_frames=steps, auto_register_policy_transforms=True
    )
    found = []
    for episode in collector:
        found.append(bool(episode["next", "reward"].sum() > 0.5))
        recipe.learn_from(episode)  # stores it, measures its scale, and takes the updates that are due
    collector.shutdown()
    print(f"Treasure found in {np.mean(found[-100:]):.0%} of the last episodes")


if __name__ == "__main__":
    main()
