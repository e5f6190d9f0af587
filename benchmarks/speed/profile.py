"""Where a step of a compiled ``learn()`` spends its time, by sampling the stack. Needs Unix."""

import signal
import time
from collections import Counter
from pathlib import Path
from typing import Any

from benchmarks.speed.cases import CASES
from benchmarks.speed.timing import Options
from rl_plugins import sb3

SECONDS = 4
# A sample counts for the first part whose functions are all on the stack.
PARTS = {
    "the environment, with its wrappers": {"stepping._step_members"},
    "checking its step": {"acting_model._step_env"},
    "watching for edits": {"watch.is_current"},
    "the acting graph": {"acting_model._act", "graph.run"},
    "around it": {"acting_model._act"},
    "the update's graph": {"recipe.__call__", "graph.run"},
    "around that": {"recipe.__call__"},
    "sampling and logging": {"train"},
    "storing, returns and the loop": set(),
}


def sample(model: Any, steps: int) -> dict[str, float]:
    """Microseconds per step."""
    counts: Counter[str] = Counter()

    def note(_: int, frame: Any) -> None:
        stack = set()
        while frame is not None:
            stack |= {frame.f_code.co_name, f"{Path(frame.f_code.co_filename).stem}.{frame.f_code.co_name}"}
            frame = frame.f_back
        counts[next(name for name, functions in PARTS.items() if functions <= stack)] += 1

    start = time.perf_counter()
    model.learn(steps, reset_num_timesteps=False)
    per_step = (time.perf_counter() - start) / steps
    signal.signal(signal.SIGPROF, note)
    signal.setitimer(signal.ITIMER_PROF, 0.002, 0.002)
    model.learn(int(SECONDS / per_step), reset_num_timesteps=False)
    signal.setitimer(signal.ITIMER_PROF, 0)
    return {name: 1e6 * per_step * counts[name] / counts.total() for name in PARTS}


def main(options: Options) -> None:
    for row in options.chosen(CASES):
        case = CASES[row]
        model = case.model(sb3, device="cpu", compile=True).learn(case.warm_up_steps)
        parts = sample(model, 4 * case.steps_per_round)
        print(
            f"{row}: {sum(parts.values()):.0f} µs;",
            "; ".join(f"{x} {t:.0f}" for x, t in parts.items()),
            flush=True,
        )
