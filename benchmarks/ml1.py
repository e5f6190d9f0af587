"""Success on the 50 test goals of Meta-World's ML1. --set "name='push-v3'" picks another problem."""

from functools import partial
from typing import Any

import gymnasium as gym
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.common import EVALUATION_SEED, parser, report
from rl_plugins.sb3 import PEARL, VariBAD, evaluate_adaptation

STEPS, N_ENVS, TRAINING_EPISODE = 144_000, 16, 100
ADAPTING, SCORED = 10, 3  # episodes of 500 steps, as in Meta-World's metalearning_evaluation
AGENTS: dict[str, tuple[Any, dict[str, Any]]] = {
    "varibad": (VariBAD, {}),
    "pearl": (PEARL, {}),
    "blind": (VariBAD, {"encoder": None}),
}


class ScoredUntilSuccess(gym.Wrapper):
    """As in Meta-World's evaluation, a success ends any episode that follows a task's ``n_adapting``."""

    def __init__(self, env: gym.Env, n_adapting: int) -> None:
        super().__init__(env)
        self.n_adapting, self.episode = n_adapting, 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self.episode = 0 if "task" in (options or {}) else self.episode + 1
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        is_solved = self.episode >= self.n_adapting and bool(info["success"])
        return observation, reward, terminated or is_solved, truncated, info


def run(variant: str, seed: int, name: str = "reach-v3", steps: int = STEPS, **given: Any) -> dict[str, Any]:
    algorithm, settings = AGENTS[variant]
    make = partial(gym.make, "rl_plugins/ML1-v0", name=name, goal_seed=seed)
    env = make_vec_env(partial(make, max_episode_steps=TRAINING_EPISODE), N_ENVS)
    # The blind agent and the environment are deterministic, so each of its episodes is the same.
    n_adapting, n_scored = (0, 1) if variant == "blind" else (ADAPTING, SCORED)
    test_env = make_vec_env(lambda: ScoredUntilSuccess(make(), n_adapting), 25)
    model = algorithm("MlpPolicy", env, range(50), seed=seed, **{"compile": True, **settings, **given})
    returns, successes = evaluate_adaptation(
        model.learn(steps),
        test_env,
        range(50, 100),
        n_adapting + n_scored,
        adaptation_episodes=n_adapting or None,
        seed=EVALUATION_SEED,
        return_successes=True,
    )
    return {
        "success": float(successes[:, n_adapting:].mean()),
        "return": float(returns[:, n_adapting:].mean()),
        "first_episode_success": float(successes[:, 0].mean()),
    }


if __name__ == "__main__":
    report(parser(__doc__, list(AGENTS)).parse_args(), run)
