"""PEARL's mean return in each episode of a trial, on test tasks. --set encoder=None holds z at zero."""

from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from benchmarks.common import parser, report
from benchmarks.meta import Cruise, Family, SampledThermostat, score
from rl_plugins.sb3 import PEARL


class GoalShown(gym.ObservationWrapper):
    """Appends the true goal, which then reaches the networks where z would."""

    def __init__(self) -> None:
        super().__init__(gym.make("rl_plugins/Point-v0"))
        self.observation_space = gym.spaces.Box(-4, 4, (4,))

    def observation(self, observation: np.ndarray) -> np.ndarray:
        return np.append(observation, self.unwrapped.task).astype(np.float32)


# As in the paper, the critics train on the dense reward, and trials are long enough to find the goal.
SPARSE = {
    "critic_reward_key": "dense_reward",
    "posterior_episodes": 4,
    "rl_episodes": 0,
    "context_buffer_size": 100,
    "consecutive_context": False,
}
# Rakelly et al. (2019), as far as these arguments reach. Each takes days on one core.
FULL_SIZE = {
    "policy_kwargs": {"net_arch": {"pi": [300] * 3, "qf": [300] * 3, "encoder": [200] * 3}},
    "learning_rate": 3e-4,
    "gamma": 0.99,
    "tau": 0.005,
    "latent_dim": 5,
    "tasks_per_update": 16,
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
    "learning_starts": 1000,
    "warmup_repeat": 0.0,
}
cheetah = partial(Family, trials_per_task=3, n_envs=4)
FAMILIES = {
    "point": Family("Point", 100_000),
    "point-true-goal": Family(GoalShown, 30_000, {"encoder": None}),
    "sparse": Family("SparsePoint", 48_000, SPARSE, n_episodes=8),
    "discrete": Family("DiscretePoint", 24_000),
    "discrete-dqn": Family("DiscretePoint", 24_000, {"base": "dqn"}),
    "dynamics": Family("RotatedPoint", 24_000),
    "thermostat": Family(SampledThermostat, 30_000),
    "cruise": Family(Cruise, 30_000),
    "cheetah-velocity": cheetah("CheetahVelocity", 200_000, n_tasks=(100, 30)),
    "cheetah-direction": cheetah("CheetahDirection", 100_000, n_tasks=(2, 2)),
    "cheetah-velocity-full": cheetah("CheetahVelocity", 1_000_000, FULL_SIZE, (100, 30)),
    "cheetah-direction-full": cheetah(
        "CheetahDirection", 1_000_000, {**FULL_SIZE, "tasks_per_update": 4}, (2, 2)
    ),
}


def run(variant: str, seed: int, save: str | None = None, **settings: Any) -> dict[str, Any]:
    path = None if save is None else Path(save) / f"{variant}-{seed}"
    return score(PEARL, FAMILIES[variant], seed, path, **settings)


if __name__ == "__main__":
    options = parser(__doc__, list(FAMILIES), hosts=True)
    options.set_defaults(variants=[name for name in FAMILIES if not name.endswith("full")])
    report(options.parse_args(), run)
