"""The ensembles' defaults on ordinary tasks. --set observations=1000 rewards=0.001 changes their units."""

from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from benchmarks import hosts
from benchmarks.common import parser, report

VARIANTS: dict[str, Any] = {
    "cartpole": ("BootstrappedDQN", {}, "CartPole-v1", 50_000),
    "acrobot": ("BootstrappedDQN", {}, "Acrobot-v1", 50_000),
    "mountain-car": ("BootstrappedDQN", {}, "MountainCar-v0", 100_000),
    "gp-bounded": ("GPBoundedDQN", {}, "CartPole-v1", 30_000),
    "gp-members": ("GPBoundedDQN", {"n_members": 3}, "Acrobot-v1", 30_000),
}


def in_other_units(name: str, observations: float, rewards: float) -> gym.Env:
    env = gym.make(name)
    space = gym.spaces.Box(-np.inf, np.inf, env.observation_space.shape)
    env = gym.wrappers.TransformObservation(env, lambda x: x * observations, space)
    return gym.wrappers.TransformReward(env, lambda x: x * rewards)


def run(
    variant: str,
    seed: int,
    host: str = "sb3",
    observations: float = 1,
    rewards: float = 1,
    steps: int = 0,
    **settings: Any,
) -> dict[str, Any]:
    algorithm, own, name, usual_steps = VARIANTS[variant]
    make = partial(in_other_units, name, observations, rewards)
    training = gym.wrappers.RecordEpisodeStatistics(make(), buffer_length=20)
    agent = hosts.build(host, algorithm, lambda: training, seed, **{"compile": True, **own, **settings})
    recipe = hosts.recipe_of(hosts.train(agent, steps or usual_steps))
    visited = recipe.replay.observations[: recipe.replay.size() : 50, 0]
    return {
        "return": float(hosts.evaluate(agent, make, 50, 25).mean()) / rewards,
        "training": float(np.mean(training.return_queue)) / rewards,
        "mean_q": float(recipe.q_mean_std(visited)[0].mean()) / rewards,
    }


if __name__ == "__main__":
    report(parser(__doc__, list(VARIANTS), hosts=True).parse_args(), run)
