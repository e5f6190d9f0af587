"""How tasks reach environments, and a check that they have any effect."""

import warnings
from collections.abc import Iterator, Sequence
from copy import deepcopy
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from rl_plugins.envs.env_family import EnvFamily

_PROBED_TASKS = 8
_PROBED_STEPS = 100
_BOOKKEEPING = ("episode", "terminal_observation")


def as_family(env: Any) -> Any:
    """A list of environment factories as one environment. Anything else stays as it is."""
    return EnvFamily(env) if isinstance(env, list | tuple) else env


def listed_tasks(env: Any, tasks: Any) -> list[Any]:
    """``tasks`` as a list that is not empty. For a list of factories, the default is all of them."""
    if tasks is None and isinstance(env, list | tuple):
        tasks = range(len(env))
    listed = [] if tasks is None else list(tasks)
    if not listed:
        raise ValueError(
            "There are no tasks. Pass a list of values that the environment takes as "
            "reset(options={'task': task}), or a list of environment factories in place of the environment."
        )
    return listed


def overlap(first: VecEnv, second: VecEnv) -> bool:
    """Whether stepping one would move an environment of the other."""
    return not _members(first).isdisjoint(_members(second))


def _members(env: VecEnv) -> set[int]:
    base = env.unwrapped
    return {id(each.unwrapped) for each in base.envs} if isinstance(base, DummyVecEnv) else {id(base)}


def warn_if_tasks_change_nothing(env: VecEnv, tasks: Sequence[Any]) -> None:
    """Play the same random actions from the same seed in a few tasks, and compare all that comes back."""
    if len(tasks) < 2:
        return
    probed, seed = list(tasks[:_PROBED_TASKS]), int(np.random.randint(2**30))
    runs = (_probe(env.unwrapped, probed, i, seed) for i in range(len(probed)))  # past any running statistics
    first = list(next(runs))
    if all(all(map(_same, run, first)) for run in runs):
        warnings.warn(
            "The tasks appear to change nothing: the same random actions gave the same observations, rewards "
            f"and infos in the first {len(probed)}. Check that reset() reads options['task'] and keeps it. "
            "If tasks differ only in a reward that random actions seldom reach, ignore this.",
            stacklevel=2,
        )


def _probe(env: VecEnv, tasks: list[Any], index: int, seed: int) -> Iterator[Any]:
    def shows_effect(key: str, value: Any) -> bool:  # an info that merely repeats the task shows none
        return key not in _BOOKKEEPING and not any(_same(value, task) for task in tasks)

    space = deepcopy(env.action_space)
    space.seed(seed)
    env.seed(seed)
    env.set_options({"task": tasks[index]})
    yield env.reset()
    for _ in range(_PROBED_STEPS):
        *outcome, dones, infos = env.step(np.array([space.sample() for _ in range(env.num_envs)]))
        yield [*outcome, dones, [[x for key, x in info.items() if shows_effect(key, x)] for info in infos]]
        if dones.any():
            return


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_same(x, second[key]) for key, x in first.items())
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_same, first, second))
    try:
        return bool(np.array_equal(first, second))
    except (TypeError, ValueError, RuntimeError):  # an info may hold anything
        return False
