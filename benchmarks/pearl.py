"""PEARL's mean return in each episode of a trial, on test tasks. --set encoder=None holds z at zero."""

from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks.common import EVALUATION_SEED, parser, report
from examples import pearl_torchrl
from examples.pearl_sb3 import Thermostat
from rl_plugins.sb3 import PEARL, AdaptationCallback, evaluate_adaptation


class GoalShown(gym.ObservationWrapper):
    """Appends the true goal, which then reaches the networks where z would."""

    def __init__(self) -> None:
        super().__init__(gym.make("rl_plugins/Point-v0"))
        self.observation_space = gym.spaces.Box(-4, 4, (4,))

    def observation(self, observation: np.ndarray) -> np.ndarray:
        return np.append(observation, self.unwrapped.task).astype(np.float32)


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
    settings: dict[str, Any]
    n_tasks: tuple[int, int] = (80, 20)
    trials_per_task: int = 25
    n_envs: int = 8
    normalize: bool = False
    n_episodes: int = 3


SHORT = {"gamma": 0.8, "tau": 0.02}
POINT = {**SHORT, "latent_dim": 12, "kl_coef": 3e-5, "context_buffer_size": 800}
SMALL = {**SHORT, "policy_kwargs": {"net_arch": [64, 64]}}
WEAK_KL = {**SMALL, "gamma": 0.9, "kl_coef": 1e-4}
SPARSE = {
    **SMALL,
    "critic_reward_key": "dense_reward",
    "kl_coef": 1e-4,
    "posterior_episodes": 4,
    "rl_episodes": 0,
    "context_buffer_size": 100,
    "consecutive_context": False,
}
CHEETAH = {"gamma": 0.97, "tau": 0.01, "kl_coef": 3e-4}
# Rakelly et al. (2019), as far as these arguments reach. Each takes days on one core.
FULL_SIZE = {
    "policy_kwargs": {"net_arch": {"pi": [300] * 3, "qf": [300] * 3, "encoder": [200] * 3}},
    "learning_rate": 3e-4,
    "batch_size": 256,
    "context_size": 100,
    "consecutive_context": False,
    "context_next_observation": False,
    "prior_episodes": 2,
    "posterior_episodes": 0,
    "rl_episodes": 3,
    "kl_coef": 0.1,
    "reward_scale": 5.0,
    "ent_coef": 1.0,
    "mean_penalty": 1e-3,
    "log_std_penalty": 1e-3,
    "gradient_steps": 8,
}
cheetah = partial(Family, trials_per_task=3, n_envs=4)
FAMILIES = {
    "point": Family("Point", 100_000, POINT),
    "point-true-goal": Family(GoalShown, 30_000, {**SHORT, "encoder": None}),
    "sparse": Family("SparsePoint", 48_000, SPARSE, n_episodes=8),
    "discrete": Family("DiscretePoint", 24_000, WEAK_KL),
    "discrete-dqn": Family("DiscretePoint", 24_000, {**WEAK_KL, "base": "dqn"}),
    "dynamics": Family("RotatedPoint", 24_000, {**WEAK_KL, "context_size": 20}),
    "defaults": Family(SampledThermostat, 30_000, {"compile": False}),
    "defaults-cruise": Family(Cruise, 30_000, {"compile": False}),
    "cheetah-velocity": cheetah("CheetahVelocity", 400_000, CHEETAH, (100, 30), normalize=True),
    "cheetah-direction": cheetah("CheetahDirection", 100_000, CHEETAH, (2, 2), normalize=True),
    "cheetah-velocity-full": cheetah("CheetahVelocity", 1_000_000, FULL_SIZE, (100, 30)),
    "cheetah-direction-full": cheetah(
        "CheetahDirection", 1_000_000, {**FULL_SIZE, "tasks_per_update": 4}, (2, 2)
    ),
}


def run(variant: str, seed: int, save: str | None = None, **settings: Any) -> dict[str, Any]:
    if variant == "torchrl":
        return by_episode(pearl_torchrl.main(seed=seed, **settings))
    family = FAMILIES[variant]
    settings = {"compile": True, "steps": family.steps, **family.settings, **settings}
    if settings.get("encoder", "gaussian") is None:
        settings.pop("kl_coef", None)
    steps, (n_train, n_test) = settings.pop("steps"), family.n_tasks
    make = partial(gym.make, f"rl_plugins/{family.env}-v0") if isinstance(family.env, str) else family.env
    tasks = make().unwrapped.sample_tasks(n_train + n_test, seed)
    env, test_env = make_vec_env(make, family.n_envs), make_vec_env(make, n_test)
    if family.normalize:
        env, test_env = VecNormalize(env, norm_reward=False), VecNormalize(test_env, norm_reward=False)
    model = PEARL("MlpPolicy", env, tasks[:n_train], seed=seed, **settings)
    # Only for progress, and to bring test_env's statistics up to date: the final model is the one scored.
    model.learn(steps, AdaptationCallback(test_env, tasks[n_train:], eval_freq=steps // family.n_envs // 5))
    if save is not None:
        model.save(Path(save) / f"{variant}-{seed}")
    trials = tasks[n_train:] * family.trials_per_task
    returns = evaluate_adaptation(model, test_env, trials, family.n_episodes, seed=EVALUATION_SEED)
    return by_episode(returns.mean(0))


def by_episode(returns: Any) -> dict[str, float]:
    return {f"episode_{i}": float(value) for i, value in enumerate(returns, 1)}


if __name__ == "__main__":
    options = parser(__doc__, [*FAMILIES, "torchrl"])
    options.set_defaults(variants=[name for name in FAMILIES if not name.endswith("full")])
    report(options.parse_args(), run)
