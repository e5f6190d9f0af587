"""Proximal Option-Critic on Pendulum, through TorchRL."""

import gymnasium as gym
from torchrl.envs import GymEnv, GymWrapper

from rl_plugins import recipes


def main(steps: int = 200_000, compile: bool = True, frames_per_batch: int = 2048) -> None:
    # In any other autoreset mode, TorchRL stores a false transition at the end of each episode.
    same_step = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
    env = GymWrapper(gym.make_vec("Pendulum-v1", 16, vector_kwargs=same_step))
    recipe = recipes.ProximalOptionCritic(
        env, seed=0, n_steps=frames_per_batch // 16, gamma=0.9, deliberation_cost=0.1, compile=compile
    )
    recipe.trainer(total_frames=steps).train()
    print("Mean return:", recipe.evaluate(GymEnv("Pendulum-v1"), n_episodes=5).mean())
    print(
        "Steps under each option in the last rollout:", recipe.buffer["option"].flatten().bincount().tolist()
    )


if __name__ == "__main__":
    main()
