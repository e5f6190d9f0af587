"""Success on the 50 test goals of Meta-World's ML1. Steps are the simulator's."""

from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.common import EVALUATION_SEED, parser, report
from rl_plugins.sb3 import PEARL, VariBAD, evaluate_adaptation


class Problem(NamedTuple):
    """Each action is taken ``repeats`` times, and a training episode has 100 actions."""

    name: str
    repeats: int
    settings: dict[str, Any]


PROBLEMS = {
    "reach": Problem("reach-v3", 1, {}),
    "push": Problem("push-v3", 2, {"base": "xqc", "predicts": "reward"}),
}
STEPS, N_ENVS, TRAINING_EPISODE = 144_000, 16, 100
ADAPTING, SCORED = 10, 3  # episodes of 500 steps, as in Meta-World's metalearning_evaluation
AGENTS: dict[str, tuple[Any, dict[str, Any]]] = {
    "varibad": (VariBAD, {}),
    "pearl": (PEARL, {}),
    "blind": (VariBAD, {"encoder": None}),
}


class ScoredUntilSuccess(gym.Wrapper):
    """As in Meta-World's evaluation, a success ends any episode that follows a task's ``n_adapting``.

    ``at_the_end`` notes, for each trial, whether the last step of its last adapting episode was a success.
    """

    def __init__(self, env: gym.Env, n_adapting: int) -> None:
        super().__init__(env)
        self.n_adapting, self.episode, self.at_the_end = n_adapting, 0, list[bool]()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self.episode = 0 if "task" in (options or {}) else self.episode + 1
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if truncated and self.episode == self.n_adapting - 1:
            self.at_the_end.append(bool(info["success"]))
        is_solved = self.episode >= self.n_adapting and bool(info["success"])
        return observation, reward, terminated or is_solved, truncated, info


def make(problem: Problem, seed: int) -> gym.Env:
    return gym.wrappers.RepeatAction(
        gym.make("rl_plugins/ML1-v0", name=problem.name, goal_seed=seed), problem.repeats
    )


def train(variant: str, seed: int, problem: Problem, steps: int, **given: Any) -> Any:
    algorithm, settings = AGENTS[variant]
    env = make_vec_env(lambda: gym.wrappers.TimeLimit(make(problem, seed), TRAINING_EPISODE), N_ENVS)
    settings = {"compile": True} | problem.settings | settings | given
    return algorithm("MlpPolicy", env, range(50), seed=seed, **settings).learn(steps // problem.repeats)


def score(model: Any, problem: Problem, seed: int, n_adapting: int, n_scored: int) -> dict[str, float]:
    env = make_vec_env(lambda: ScoredUntilSuccess(make(problem, seed), n_adapting), 25)  # two goals each
    _, successes = evaluate_adaptation(
        model,
        env,
        range(50, 100),
        n_adapting + n_scored,
        adaptation_episodes=n_adapting,
        seed=EVALUATION_SEED,
        return_successes=True,
    )
    return {
        "success": float(successes[:, n_adapting:].mean()),
        "first_episode_success": float(successes[:, 0].mean()),
        "at_the_last_step": float(np.mean([own[-2:] for own in env.get_attr("at_the_end")])),
    }


def run(problem: Problem, steps: int, variant: str, seed: int, **given: Any) -> dict[str, float]:
    # The blind agent and the environment are deterministic, so each of its episodes is the same.
    episodes = (1, 1) if variant == "blind" else (ADAPTING, SCORED)
    return score(train(variant, seed, problem, steps, **given), problem, seed, *episodes)


if __name__ == "__main__":
    options = parser(__doc__, list(AGENTS))
    options.add_argument("--problem", choices=PROBLEMS, default="reach")
    options.add_argument("--steps", type=int, default=STEPS)
    arguments = options.parse_args()
    report(arguments, partial(run, PROBLEMS[arguments.problem], arguments.steps))
