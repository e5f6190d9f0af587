"""Every algorithm on its defaults against hand-written controllers, on the heated tank and the warehouse."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from benchmarks.common import EVALUATION_SEED, parser, report
from benchmarks.hosts import build, evaluate, train
from benchmarks.meta import Family, score
from rl_plugins import sb3
from rl_plugins.envs import HeatedTank, TankController, WarehouseController

ENVS = {"tank": "rl_plugins/HeatedTank-v0", "warehouse": "rl_plugins/Warehouse-v0"}
STEPS = {
    "tank-XQC": 10_000,
    "tank-SAC": 10_000,
    "tank-PPO": 300_000,
    "tank-A2C": 300_000,
    "tank-OptionCritic": 300_000,
    "tank-ProximalOptionCritic": 300_000,
    "tank-PEARL": 30_000,
    "tank-VariBAD": 30_000,
    "warehouse-DQN": 30_000,
    "warehouse-BootstrappedDQN": 30_000,
    "warehouse-GPBoundedDQN": 30_000,
    "warehouse-OptionDQN": 30_000,
    "warehouse-PPO": 300_000,
    "warehouse-A2C": 300_000,
    "warehouse-OptionCritic": 300_000,
    "warehouse-ProximalOptionCritic": 300_000,
}
BASELINES = [
    "tank-controller",
    "tank-unguarded",
    "tank-constant",
    "tank-random",
    "tank-family-told",
    "tank-family-controller",
    "tank-family-random",
    "warehouse-controller",
    "warehouse-constant",
    "warehouse-random",
]
N_EPISODES, N_ENVS = 50, 16  # the second is for the algorithms that learn from rollouts
FAMILY = Family("HeatedTank", 0, trials_per_task=3)
# Both were found by a grid search. The task is the best one to assume while keeping the limit on every task.
BEST_CONSTANT = {"tank": np.array([3500.0], np.float32), "warehouse": 1}
ASSUMED_TASK = (47.5, 12.5, 45.0)


def play(env: gym.Env, policy_for: Callable[[Any], Any], tasks: Sequence[Any]) -> float:
    """The mean return of one episode for each task, where None keeps the environment's own."""
    total = 0.0
    for i, task in enumerate(tasks):
        options = None if task is None else {"task": task}
        observation, _ = env.reset(seed=None if i else EVALUATION_SEED, options=options)
        policy, truncated = policy_for(task), False
        while not truncated:
            observation, reward, _, truncated, _ = env.step(policy(observation))
            total += float(reward)
    return total / len(tasks)


def baseline(problem: str, name: str, seed: int) -> float:
    """A policy that does not learn, on the episodes or the test tasks that the algorithms are scored on."""
    env, tasks = gym.make(ENVS[problem]), [None] * N_EPISODES
    env.action_space.seed(seed)
    if name.startswith("family-"):
        n_train, n_test = FAMILY.n_tasks
        tasks = HeatedTank().sample_tasks(n_train + n_test, seed)[n_train:] * FAMILY.trials_per_task
    policies = {
        "controller": TankController() if problem == "tank" else WarehouseController(),
        "unguarded": TankController(margin=-np.inf),
        "constant": lambda _: BEST_CONSTANT[problem],
        "random": lambda _: env.action_space.sample(),
        "family-controller": TankController(ASSUMED_TASK),
        "family-random": lambda _: env.action_space.sample(),
    }
    return play(env, TankController if name == "family-told" else lambda _: policies[name], tasks)


def run(
    variant: str, seed: int, host: str = "sb3", steps: int | None = None, **settings: Any
) -> dict[str, float]:
    problem, name = variant.split("-", 1)
    if variant in BASELINES:
        return {"return": baseline(problem, name, seed)}
    settings, steps = {"compile": "trace", **settings}, steps or STEPS[variant]
    if name in ("PEARL", "VariBAD"):
        returns = score(getattr(sb3, name), FAMILY, seed, host=host, steps=steps, **settings)
        return {"return": returns[f"episode_{FAMILY.n_episodes}"]}
    n_envs = N_ENVS if name.endswith(("PPO", "A2C", "OptionCritic")) else 1
    agent = train(build(host, name, ENVS[problem], seed * n_envs, n_envs, **settings), steps)
    return {"return": float(evaluate(agent, ENVS[problem], N_EPISODES).mean())}


if __name__ == "__main__":
    options = parser(__doc__, [*BASELINES, *STEPS], hosts=True)
    options.add_argument("--steps", type=int, help="train for this many steps, instead of each variant's own")
    arguments = options.parse_args()
    if arguments.steps is not None:
        arguments.set = [*arguments.set, ("steps", arguments.steps)]
    report(arguments, run)
