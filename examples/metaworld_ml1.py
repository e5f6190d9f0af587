"""VariBAD on Meta-World's ML1, with Meta-World's own environments and tasks.

It needs the ``mujoco`` extra, and ``pip install --no-deps metaworld==3.1.2``.
"""

import gymnasium as gym
import metaworld
from stable_baselines3.common.env_util import make_vec_env

from rl_plugins.sb3 import VariBAD, evaluate_adaptation


def main(steps: int = 144_000, compile: bool = True, name: str = "reach-v3", n_test_tasks: int = 50) -> None:
    ml1 = metaworld.ML1(name, seed=0)
    # The arm arrives long before step 500, so short episodes teach more for each step.
    env = make_vec_env(lambda: gym.wrappers.TimeLimit(ml1.train_classes[name](), 100), 16)
    model = VariBAD("MlpPolicy", env, ml1.train_tasks, seed=0, compile=compile).learn(steps)
    test_env, tasks = make_vec_env(ml1.test_classes[name]), ml1.test_tasks[:n_test_tasks]
    _, successes = evaluate_adaptation(model, test_env, tasks, 2, return_successes=True)
    print("Success rate by episode:", successes.mean(0))


if __name__ == "__main__":
    main()
