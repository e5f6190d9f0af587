"""Safe exploration and bounds on Q, from half of the rewards, through TorchRL."""

from torchrl.envs import GymEnv

from rl_plugins.envs import HazardGrid
from rl_plugins.recipes import GPBoundedDQN


def main(steps: int = 16_000, compile: bool = True) -> None:
    env = GymEnv("rl_plugins/HazardGrid-v0", observe_probability=0.5)
    recipe = GPBoundedDQN(env, gamma=0.9, beta=2.0, safety_threshold=-1.0, seed=0, compile=compile)
    recipe.trainer(total_frames=steps).train()

    grid = HazardGrid()
    for name, values in zip(("lower", "middle", "upper"), recipe.q_bounds(grid.observations[0]), strict=True):
        print(f"{name:>6} Q at the start:", values[0].numpy().round(2))
    print("  true Q at the start:", grid.optimal_q(0.9)[0].round(2))


if __name__ == "__main__":
    main()
