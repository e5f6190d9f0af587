"""Time and memory of sampling 16 tasks x 256 transitions, with 64 of context each, at the cheetah's sizes."""

import statistics
import timeit
from typing import Any

import torch
from tensordict import TensorDict

from benchmarks.common import parser, report
from rl_plugins.data import TaskReplayBuffer

# tasks, transitions in each
SIZES = {"100x3k": (100, 3000), "1000x300": (1000, 300), "100x30k": (100, 30_000)}


def run(variant: str, seed: int) -> dict[str, Any]:
    torch.manual_seed(seed)
    n_tasks, n = SIZES[variant]
    ended = torch.zeros(n, 1, dtype=torch.bool)
    following = {
        "observation": torch.randn(n, 17),
        "reward": torch.randn(n, 1),
        "done": ended,
        "terminated": ended,
    }
    steps = TensorDict(
        observation=torch.randn(n, 17), action=torch.randn(n, 6), next=following, batch_size=[n]
    )
    buffer = TaskReplayBuffer(n_tasks)
    for task in range(n_tasks):
        buffer.extend(steps, task)
    rounds = timeit.repeat(lambda: buffer.sample(16, 256, 64), number=200, repeat=7)
    return {
        "ms": statistics.median(rounds) * 5,
        "allocated_over_stored": buffer.transitions.storage.max_size / len(buffer),
    }


if __name__ == "__main__":
    report(parser(__doc__, list(SIZES)).parse_args(), run)
