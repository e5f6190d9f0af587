"""How tasks reach environments, and a check that they have any effect."""

import inspect
import random
import warnings
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import cache, partial
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from rl_plugins._util.spaces import module_name
from rl_plugins._util.task_setting import give_task
from rl_plugins.envs.env_family import EnvFamily
from rl_plugins.sb3.common.env.masks import random_actions
from rl_plugins.sb3.common.env.stepping import VecTrueSteps

Tasks = Sequence[Any] | Callable[..., Any] | None
AS_IT_IS: Any = object()  # in place of a task: the environment keeps the one that it has
PROBED_TASKS = 8
_PROBED_STEPS = 100
_BOOKKEEPING = ("episode", "terminal_observation")


def as_task_env(env: Any) -> Any:
    """One environment for an id or a list of factories. A ``VecEnv`` stays as it is."""
    return EnvFamily(env) if isinstance(env, list | tuple) else maybe_make_env(env, verbose=0)


def listed_tasks(env: Any, tasks: Any) -> list[Any]:
    """``tasks`` as a list that is not empty. For a list of factories, the default is all of them."""
    if tasks is None and isinstance(env, list | tuple):
        tasks = range(len(env))
    if isinstance(tasks, int):
        raise TypeError(
            f"Pass the tasks themselves, not a count: for example env.sample_tasks({tasks}, seed)."
        )
    if callable(tasks):
        raise TypeError("Only train_tasks can be a function. Draw these tasks once, and pass the list.")
    listed = [] if tasks is None else list(tasks)
    if not listed:
        raise ValueError(
            "There are no tasks. As train_tasks, or an evaluation's tasks, pass a list of values that the "
            "environment takes as reset(options={'task': task}) or set_task(task). Or pass a list of "
            "environment factories in place of the environment."
        )
    return listed


def draw_task(function: Callable[..., Any]) -> Any:
    """One task. A function with a required argument gets a generator that follows the model's seed."""
    parameters = inspect.signature(function).parameters.values()
    if not any(x.default is x.empty and x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD) for x in parameters):
        return function()
    try:
        return function(np.random.default_rng(np.random.randint(2**31)))
    except TypeError as error:
        raise TypeError(
            "A function for train_tasks returns one task, given nothing or a NumPy Generator, as in "
            f"lambda rng: rng.uniform(-1, 1). This one failed: {error}"
        ) from error


def give_tasks(env: VecEnv, tasks: Sequence[Any]) -> None:
    """Each environment's task from its next reset on, by every way in which it might take one."""
    has_method = cache(env.has_attr)
    options = [
        {} if task is AS_IT_IS else give_task(task, has_method, partial(env.env_method, indices=index))
        for index, task in enumerate(tasks)
    ]
    env.set_options(options)


def overlap(first: VecEnv, second: VecEnv) -> bool:
    """Whether stepping one would move an environment of the other."""
    return not _members(first).isdisjoint(_members(second))


def _members(env: VecEnv) -> set[int]:
    base = env.unwrapped
    return {id(each.unwrapped) for each in base.envs} if isinstance(base, DummyVecEnv) else {id(base)}


def check_task_protocol(env: VecTrueSteps, tasks: Sequence[Any], seed: int, mask_key: Any) -> None:
    """Play the same random actions from the same seed. Warn if tasks change nothing; raise if one is lost."""
    probed: list[Any] = []
    for task in tasks:
        if len(probed) < PROBED_TASKS and not any(_same(task, other) for other in probed):
            probed.append(task)
    if len(probed) < 2:
        return
    bare = VecTrueSteps(env.unwrapped, env.has_masks)  # past any wrapper's running statistics
    play = partial(_play, bare, mask_key, seed, probed)
    first = play(probed[0])
    if all(_same(play(task), first) for task in probed[1:]):
        warnings.warn(
            "The tasks appear to change nothing: the same random actions gave the same observations, rewards "
            f"and infos in the first {len(probed)}. Check that reset() reads options['task'], or that "
            "there is a set_task(). "
            "If tasks differ only in a reward that random actions seldom reach, ignore this.",
            stacklevel=2,
        )
    if _forgets_task(play, probed[:2]):
        raise ValueError(
            "The environment forgets its task, so only the first episode of a trial would run it. A reset() "
            "without options must keep the last task, and must not draw a new one."
        )


def _forgets_task(play: Callable[[Any], list[Any]], pair: list[Any]) -> bool:
    """Whether the episode after a plain ``reset`` is shown not to follow the task that was given before."""
    given, again, kept = zip(*([play(task), play(task), play(AS_IT_IS)] for task in pair), strict=True)
    if not _same(given, again) or _same(given, kept):
        return False
    # Taking a task may itself draw random numbers, so a difference from ``given`` is not yet proof.
    return (_same(*kept) and not _same(*given)) or not _same(kept[-1], play(AS_IT_IS))


def _play(env: VecTrueSteps, mask_key: Any, seed: int, tasks: list[Any], task: Any) -> list[Any]:
    def shows_effect(key: str, value: Any) -> bool:  # an info that merely repeats the task shows none
        return key not in _BOOKKEEPING and not any(_same(value, each) for each in tasks)

    def mask_at(observation: Any) -> Any:
        if mask_key is None:
            return env.action_masks()
        return next(part for key, part in observation.items() if module_name(key) == module_name(mask_key))

    space, generators = deepcopy(env.action_space), (np.random.get_state(), random.getstate())
    for seeding in (space.seed, env.seed, np.random.seed, random.seed):
        seeding(seed)
    try:
        give_tasks(env, [task] * env.num_envs)
        seen = [observation := env.reset()]
        for _ in range(_PROBED_STEPS):
            *outcome, dones, infos = env.step(random_actions(space, env.num_envs, mask_at(observation)))
            observation = outcome[0]
            effects = [[x for key, x in info.items() if shows_effect(key, x)] for info in infos]
            seen.append([*outcome, dones, effects])  # type: ignore[arg-type]
            if dones.any():
                break
        return seen
    finally:
        np.random.set_state(generators[0])
        random.setstate(generators[1])


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_same(x, second[key]) for key, x in first.items())
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_same, first, second))
    try:
        return bool(np.array_equal(first, second))
    except (TypeError, ValueError, RuntimeError):  # an info may hold anything
        return False
