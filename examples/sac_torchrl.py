"""SAC on Pendulum through TorchRL, with an actor and a loop of one's own."""

import torch
from tensordict.nn import NormalParamExtractor
from torchrl.collectors import Collector
from torchrl.envs import GymEnv
from torchrl.modules import MLP

from rl_plugins import recipes


def main(steps: int = 15_000, compile: bool = True, seed: int = 0) -> float:
    torch.manual_seed(seed)
    env = GymEnv("Pendulum-v1")
    layers = MLP(3, 2, num_cells=[64, 64], activation_class=torch.nn.ReLU)
    recipe = recipes.SAC(
        env,
        seed=seed,
        total_frames=steps,
        networks={"actor": torch.nn.Sequential(layers, NormalParamExtractor())},
        policy_kwargs={"net_arch": [64, 64]},  # for the critics
        learning_rate=1e-3,
        batch_size=128,
        compile=compile,
    )
    for batch in Collector(env, recipe.policy, frames_per_batch=50, total_frames=steps):
        recipe.learn_from(batch)

    mean = float(recipe.evaluate(GymEnv("Pendulum-v1"), n_episodes=10).mean())
    print(f"Mean return: {mean:.0f}")
    return mean


if __name__ == "__main__":
    main()
