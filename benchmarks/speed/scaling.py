"""Time and memory at the usual size and at ten times that, and memory over a long run. Linux only."""

import gc
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.speed.cases import CASES
from benchmarks.speed.timing import Options, in_new_process, interleave, print_milliseconds, repeat
from rl_plugins import sb3

CALLS = 10


def resident_megabytes() -> float:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def buffer(size: int) -> Callable[[], Any]:
    """An update from a full prioritized buffer."""
    model = sb3.DQN("MlpPolicy", "CartPole-v1", buffer_size=size, device="cpu").learn(8)
    stored = model.replay_buffer
    for array in (stored.observations, stored.next_observations, stored.rewards, stored.actions):
        array[:] = np.random.randint(2, size=array.shape, dtype=np.int8)
    stored.full, model.prioritized = True, True
    return partial(model.train, 20, 64)


def members(n: int) -> Callable[[], Any]:
    """An ensemble's update."""
    return partial(
        sb3.BootstrappedDQN("MlpPolicy", "CartPole-v1", n_members=n, device="cpu").learn(100).train, 1, 128
    )


def tasks(n: int) -> Callable[[], Any]:
    """PEARL's update, once every task has data."""
    make = partial(gym.make, "rl_plugins/Point-v0")
    listed = make().unwrapped.sample_tasks(n, 0)
    model = sb3.PEARL("MlpPolicy", make_vec_env(make, 16), listed, learning_starts=10**9, device="cpu")
    return partial(model.learn(60 * n).train, 1, 16)


def environments(n: int) -> Callable[[], Any]:
    """A rollout of 8 steps in each environment, and its update."""
    model = sb3.OptionCritic("MlpPolicy", make_vec_env("CartPole-v1", n), n_steps=8, device="cpu")
    return partial(model.learn, 8 * n, reset_num_timesteps=False)


ROWS = {
    "buffer": (buffer, 100_000),
    "members": (members, 20),
    "tasks": (tasks, 80),
    "environments": (environments, 16),
}


def added_megabytes(row: str, size: int) -> float:
    """In a new process, where a small model has already loaded the libraries' code."""
    build, usual = ROWS[row]
    build(usual // 5)()
    before = resident_megabytes()
    job = build(size)
    repeat(job, 3)()
    return resident_megabytes() - before


def long_run(row: str) -> str:
    """In a new process, where no memory that was freed earlier can hide a leak."""
    case = CASES[row]
    extra = {"buffer_size": 1000} if "buffer_size" in case.settings else {}
    model = case._replace(settings={**case.settings, **extra}).model(sb3, device="cpu", compile=True)
    readings = []
    for rounds in (5, 45):
        model.learn(rounds * case.steps_per_round, reset_num_timesteps=False)
        readings.append(f"{resident_megabytes():.1f} MB after {model.num_timesteps} steps")
    return "; ".join(readings)


def main(options: Options) -> None:
    for row in options.chosen(ROWS):
        build, usual = ROWS[row]
        sizes = (usual, 10 * usual)
        jobs = {str(size): build(size) for size in sizes}
        for job in jobs.values():
            repeat(job, 110)()
        times = interleave({name: repeat(job, CALLS) for name, job in jobs.items()}, CALLS, options.rounds)
        print_milliseconds(row, times, (str(sizes[1]), str(usual)))
        for size in sizes:
            print(f"  {size}: {in_new_process(added_megabytes, row, size):.1f} MB", flush=True)
    for row in options.chosen(["sac-64", "dqn", "ppo"]):
        print(f"{row}: {in_new_process(long_run, row)}", flush=True)
