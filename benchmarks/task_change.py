"""A deployed PEARL or VariBAD whose task changes after six episodes, beside one whose task stays.

A variant is an algorithm and a family. Each figure is a mean return by episode, over 100 pairs of test tasks.
"""

from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.env_util import make_vec_env

from benchmarks import pearl, varibad
from benchmarks.common import EVALUATION_SEED, parser, report
from benchmarks.meta import Family
from rl_plugins import sb3

TANK = Family("HeatedTank", 30_000)
FAMILIES = {
    "VariBAD-tank": TANK,
    "PEARL-tank": TANK,
    "VariBAD-point": varibad.FAMILIES["point"],
    "VariBAD-dynamics": varibad.FAMILIES["dynamics"],
    "PEARL-dynamics": pearl.FAMILIES["dynamics"],
}
N_BEFORE, N_AFTER, N_PAIRS = 6, 4, 100


def deploy(model: Any, make: Any, stages: list[list[Any]]) -> tuple[list[float], list[float]]:
    """Each episode's mean return, and how often the belief was replaced in it. Episodes have one length."""
    env, state, returns, alarms = make_vec_env(make, N_PAIRS, EVALUATION_SEED), None, [], []
    for tasks in stages:
        env.set_options([{"task": task} for task in tasks])
        seen, dones, total, n_alarms = env.reset(), np.ones(N_PAIRS, bool), 0.0, 0.0
        while True:
            action, state = model.predict(seen, state, dones, deterministic=True)
            following, rewards, dones, infos = env.step(action)
            if dones.all():
                finals = [info["terminal_observation"] for info in infos]
                space = env.observation_space
                following = gym.vector.utils.concatenate(
                    space, finals, gym.vector.utils.create_empty_array(space, N_PAIRS)
                )
            state, seen = model.observe(state, seen, action, rewards, following), following
            total, n_alarms = total + rewards.mean(), n_alarms + (model.surprise(state) > 1).mean()
            if dones.all():
                break
        returns.append(round(float(total), 2))
        alarms.append(round(float(n_alarms), 2))
    return returns, alarms


def score(model: Any, make: Any, tasks: list[Any]) -> dict[str, Any]:
    """``stays`` has the second tasks throughout. ``unwatched`` is with the test for a change turned off."""
    first, second = tasks[:N_PAIRS], tasks[N_PAIRS:]
    stages = {"changes": [first] * N_BEFORE + [second] * N_AFTER, "stays": [second] * (N_BEFORE + N_AFTER)}
    figures, count = {}, model.policy.predictor.reward_moments.num_batches_tracked
    for suffix, n_batches in (("_unwatched", torch.zeros(())), ("", count.clone())):
        count.copy_(n_batches)
        for name, stage in stages.items():
            returns, alarms = deploy(model, make, stage)
            figures[name + suffix] = returns[N_BEFORE:] if name == "changes" else float(np.mean(returns[1:]))
    return figures | {"false_alarms_per_episode": float(np.mean(alarms))}


def run(variant: str, seed: int, save: str | None = None, **settings: Any) -> dict[str, Any]:
    family = FAMILIES[variant]
    make = partial(gym.make, f"rl_plugins/{family.env}-v0")
    tasks, env = make().unwrapped.sample_tasks(80 + 2 * N_PAIRS, seed), make_vec_env(make, family.n_envs)
    policy = "MultiInputPolicy" if isinstance(env.observation_space, gym.spaces.Dict) else "MlpPolicy"
    settings = {"compile": True, **family.settings, **settings}
    model = getattr(sb3, variant.split("-")[0])(policy, env, tasks[:80], seed=seed, **settings)
    model.learn(family.steps)
    if save is not None:
        model.save(f"{save}/{variant}-{seed}")
    return score(model, make, tasks[80:])


if __name__ == "__main__":
    report(parser(__doc__, list(FAMILIES)).parse_args(), run)
