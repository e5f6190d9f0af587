"""PPO on Pendulum in a TorchRL loop of your own, with your own actor, whose σ depends on the state."""

import gymnasium as gym
import torch
from tensordict.nn import NormalParamExtractor
from torchrl.collectors import Collector
from torchrl.envs import GymEnv, GymWrapper
from torchrl.modules import MLP

from rl_plugins import recipes


def main(steps: int = 200_000, compile: bool = True, frames_per_batch: int = 2048) -> None:
    torch.manual_seed(0)
    # In any other autoreset mode, TorchRL stores a false transition at the end of each episode.
    same_step = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
    env = GymWrapper(gym.make_vec("Pendulum-v1", 16, vector_kwargs=same_step))
    recipe = recipes.PPO(
        env,
        seed=0,
        total_frames=steps,
        networks={"actor": torch.nn.Sequential(MLP(3, 2, num_cells=[64, 64]), NormalParamExtractor())},
        n_steps=frames_per_batch // 16,
        batch_size=256,
        gamma=0.9,
        learning_rate=recipes.Linear(1e-3, 0.0),
        compile=compile,
    )
    collector = Collector(
        env,
        recipe.policy,
        frames_per_batch=frames_per_batch,
        total_frames=steps - steps % frames_per_batch,
        auto_register_policy_transforms=True,
    )
    for rollout in collector:
        recipe.learn_from(rollout)
    collector.shutdown()
    print("After the last rollout:", recipe.logs())
    print("Mean return:", recipe.evaluate(GymEnv("Pendulum-v1"), n_episodes=5).mean())


if __name__ == "__main__":
    main()
