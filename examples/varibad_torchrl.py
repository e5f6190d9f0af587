"""VariBAD on a point robot that must find a hidden goal, through TorchRL."""

from functools import partial

import gymnasium as gym
from torchrl.envs import GymWrapper, SerialEnv

from rl_plugins.envs import Point, TaskCycle
from rl_plugins.recipes import VariBAD


def make_env(tasks: list[list[float]], start: int = 0) -> GymWrapper:
    return GymWrapper(TaskCycle(gym.make("rl_plugins/Point-v0"), tasks, start=start))


def main(steps: int = 24_000, compile: bool = True, seed: int = 0, n_test_tasks: int = 100) -> list[float]:
    tasks = Point().sample_tasks(80 + n_test_tasks, seed)
    env = SerialEnv(4, [partial(make_env, tasks[:80], start) for start in (0, 20, 40, 60)])
    recipe = VariBAD(env, seed=seed, compile=compile)
    recipe.trainer(total_frames=steps).train()

    returns = recipe.evaluate(make_env(tasks[80:]), n_episodes=2).mean(0)
    print("Mean return by episode:", returns.round(1))
    return returns.tolist()


if __name__ == "__main__":
    main()
