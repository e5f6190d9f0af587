"""Training on a family of tasks and scoring on others, for the benchmarks of PEARL and VariBAD."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from torchrl.envs import GymWrapper, SerialEnv

from benchmarks.common import EVALUATION_SEED
from benchmarks.hosts import train
from examples.pearl_sb3 import Thermostat
from rl_plugins import sb3
from rl_plugins.envs import TaskCycle


class SampledThermostat(Thermostat):
    def sample_tasks(self, n: int, seed: int) -> list[float]:
        return np.random.default_rng(seed).uniform(-1, 1, n).tolist()


class Cruise(gym.Env):
    """Hold an unknown speed against drag. It tests the defaults, so nothing may be tuned on it."""

    observation_space = gym.spaces.Box(-2, 2, (1,))
    action_space = gym.spaces.Box(-1, 1, (1,))
    sample_tasks = SampledThermostat.sample_tasks
    wanted = 0.0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        super().reset(seed=seed)
        self.wanted = (options or {}).get("task", self.wanted)
        self.speed, self.steps = np.zeros(1, np.float32), 0
        return self.speed, {}

    def step(self, action: np.ndarray) -> Any:
        self.speed, self.steps = self.speed / 2 + action, self.steps + 1
        return self.speed, -((self.speed[0] - self.wanted) ** 2), False, self.steps == 30, {}


class Family(NamedTuple):
    env: Any
    steps: int
    settings: Mapping[str, Any] = {}
    n_tasks: tuple[int, int] = (80, 20)
    trials_per_task: int = 25
    n_envs: int = 8
    normalize: bool = False
    n_episodes: int = 3


def score(
    algorithm: Any,
    family: Family,
    seed: int,
    save: Path | None = None,
    units: float = 1,
    host: str = "sb3",
    **settings: Any,
) -> dict[str, float]:
    """The final model's mean return by episode. ``units`` multiplies the rewards that the model sees."""
    settings = {"compile": True, "steps": family.steps, **family.settings, **settings}
    if settings.get("encoder", "any") is None:
        settings.pop("kl_coef", None)
    steps, (n_train, n_test) = settings.pop("steps"), family.n_tasks
    make = partial(gym.make, f"rl_plugins/{family.env}-v0") if isinstance(family.env, str) else family.env
    tasks = make().unwrapped.sample_tasks(n_train + n_test, seed)
    scaled = partial(gym.wrappers.TransformReward, func=lambda reward: units * reward)
    trials = tasks[n_train:] * family.trials_per_task
    if host == "torchrl":
        if family.normalize or save is not None or "critic_reward_key" in settings:
            raise ValueError(
                "Variants with VecNormalize or a critic's own reward, and save, need --host sb3."
            )
        envs = _cycles(lambda: scaled(make()), tasks[:n_train], family.n_envs)
        recipe = train(algorithm.recipe_class(envs, seed=seed, **settings), steps)
        test_envs = _cycles(lambda: scaled(make()), trials, n_test)
        test_envs.set_seed(EVALUATION_SEED)
        return by_episode(recipe.evaluate(test_envs, family.n_episodes).mean(0) / units)
    env, test_env = (make_vec_env(make, n, wrapper_class=scaled) for n in (family.n_envs, n_test))
    if family.normalize:
        env, test_env = VecNormalize(env, norm_reward=False), VecNormalize(test_env, norm_reward=False)
        test_env.obs_rms = env.obs_rms
    policy = "MultiInputPolicy" if isinstance(env.observation_space, gym.spaces.Dict) else "MlpPolicy"
    model = algorithm(policy, env, tasks[:n_train], seed=seed, **settings).learn(steps)
    if save is not None:
        model.save(save)
    returns = sb3.evaluate_adaptation(model, test_env, trials, family.n_episodes, seed=EVALUATION_SEED)
    return by_episode(returns.mean(0) / units)


def _cycles(make: Any, tasks: list[Any], n_envs: int) -> SerialEnv:
    """Environments that start at equal distances along ``tasks``."""

    def cycle(start: int) -> GymWrapper:
        return GymWrapper(TaskCycle(make(), tasks, start=start), categorical_action_encoding=True)

    return SerialEnv(n_envs, [partial(cycle, i * len(tasks) // n_envs) for i in range(n_envs)])


def by_episode(returns: Any) -> dict[str, float]:
    return {f"episode_{i}": float(value) for i, value in enumerate(returns, 1)}
