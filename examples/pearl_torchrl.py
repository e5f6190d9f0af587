"""PEARL on a point robot whose moves are rotated by an unknown angle, through TorchRL."""

from functools import partial

import gymnasium as gym
from torchrl.collectors import Collector
from torchrl.envs import GymWrapper, SerialEnv

from rl_plugins.envs import RotatedPoint, TaskCycle
from rl_plugins.recipes import PEARL


def make_env(tasks: list[float], start: int = 0) -> GymWrapper:
    return GymWrapper(TaskCycle(gym.make("rl_plugins/RotatedPoint-v0"), tasks, start=start))


def main(steps: int = 24_000, compile: bool = True, seed: int = 0, n_test_tasks: int = 20) -> list[float]:
    tasks = RotatedPoint().sample_tasks(80 + n_test_tasks, seed)
    env = SerialEnv(4, [partial(make_env, tasks[:80], start) for start in (0, 20, 40, 60)])
    recipe = PEARL(env, seed=seed, total_frames=steps, compile=compile)

    # This is the loop that recipe.trainer().train() would run.
    collector = Collector(
        env, recipe.policy, frames_per_batch=16, total_frames=steps, auto_register_policy_transforms=True
    )
    for batch in collector:
        recipe.learn_from(batch)
    collector.shutdown()

    returns = recipe.evaluate(make_env(tasks[80:]), n_episodes=3).mean(0)
    print("Mean return by episode:", returns.round(1))
    return returns.tolist()


if __name__ == "__main__":
    main()
