"""Building, training and evaluating an algorithm through either host, for a benchmark's ``--host``."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from torchrl.envs import EnvBase, GymWrapper, SerialEnv

from benchmarks.common import EVALUATION_SEED
from rl_plugins import recipes, sb3

# A registered name, or a function that makes a Gymnasium environment.
Task = str | Callable[[], gym.Env]


def torchrl_env(task: Task, n_envs: int = 1) -> EnvBase:
    def make() -> EnvBase:
        return GymWrapper(
            gym.make(task) if isinstance(task, str) else task(), categorical_action_encoding=True
        )

    return make() if n_envs == 1 else SerialEnv(n_envs, make)


def build(host: str, algorithm: str, task: Task, seed: int, n_envs: int = 1, **settings: Any) -> Any:
    """The SB3 model or the recipe that is named ``algorithm``, on its default networks."""
    if host == "torchrl":
        return getattr(recipes, algorithm)(torchrl_env(task, n_envs), seed=seed, **settings)
    env = make_vec_env(task, n_envs, seed)
    policy = "MultiInputPolicy" if isinstance(env.observation_space, gym.spaces.Dict) else "MlpPolicy"
    return getattr(sb3, algorithm)(policy, env, seed=seed, **settings)


def recipe_of(agent: Any) -> Any:
    """The recipe of what ``build`` gave."""
    return agent if isinstance(agent, recipes.Recipe) else agent.recipe


def train(agent: Any, steps: int) -> Any:
    """Train what ``build`` gave, and return it."""
    if not isinstance(agent, recipes.Recipe):
        return agent.learn(steps)
    agent.trainer(total_frames=steps, progress_bar=False).train()
    return agent


def evaluate(agent: Any, task: Task, n_episodes: int, n_envs: int = 1) -> np.ndarray:
    """The returns of deterministic episodes."""
    if not isinstance(agent, recipes.Recipe):
        env = make_vec_env(task, n_envs, EVALUATION_SEED)
        return np.array(evaluate_policy(agent, env, n_episodes, return_episode_rewards=True)[0])
    envs = torchrl_env(task, n_envs)
    envs.set_seed(EVALUATION_SEED)
    return agent.evaluate(envs, n_episodes)
