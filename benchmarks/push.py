"""XQC on Meta-World's push with the goal shown, and all 39 numbers of its observation as they come.

Each action is taken twice, and training episodes are cut to 200 steps of the simulator. Success is
Meta-World's: at any of an episode's 500 steps, here on 50 goals that training never saw.
"""

from typing import Any

import gymnasium as gym
import metaworld
import numpy as np

from benchmarks.common import EVALUATION_SEED, parser, report
from rl_plugins import sb3

REPEATS, TRAINING_EPISODE, TEST_EPISODE = 2, 100, 250


class Push(gym.Env):
    """Goes through the 50 goals that Meta-World draws from ``goal_seed``."""

    def __init__(self, goal_seed: int, length: int) -> None:
        benchmark = metaworld.MT1("push-v3", seed=goal_seed)
        self.arm, self.goals, self.length = (
            benchmark.train_classes["push-v3"](),
            benchmark.train_tasks,
            length,
        )
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, self.arm.observation_space.shape, np.float64)
        self.action_space, self.n_episodes = self.arm.action_space, 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self.arm.set_task(self.goals[self.n_episodes % len(self.goals)])
        self.n_episodes, self.time = self.n_episodes + 1, 0
        return self.arm.reset()

    def step(self, action: np.ndarray) -> Any:
        steps = [self.arm.step(action) for _ in range(REPEATS)]
        self.time += 1
        info = {"success": max(step[4]["success"] for step in steps)}
        return steps[-1][0], sum(step[1] for step in steps), False, self.time == self.length, info


def run(variant: str, seed: int, simulator_steps: int = 200_000, **settings: Any) -> dict[str, float]:
    model = getattr(sb3, variant)(
        "MlpPolicy", Push(seed, TRAINING_EPISODE), seed=seed, **{"compile": True} | settings
    )
    model.learn(simulator_steps // REPEATS)
    env, successes = Push(EVALUATION_SEED, TEST_EPISODE), []
    for _ in env.goals:
        observation = env.reset()[0]
        successes.append([])
        for _ in range(TEST_EPISODE):
            observation, *_, info = env.step(model.predict(observation, deterministic=True)[0])
            successes[-1].append(info["success"])
    return {
        "success": float(np.max(successes, 1).mean()),
        "at_the_last_step": float(np.mean(successes, 0)[-1]),
    }


if __name__ == "__main__":
    report(parser(__doc__, ["XQC"]).parse_args(), run)
