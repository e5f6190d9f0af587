"""What ``compile=True`` costs at the start, with an empty cache and a full one, and when it has paid."""

import os
import statistics
import tempfile
import time
from functools import partial

import torch

from benchmarks.speed.cases import CASES
from benchmarks.speed.timing import Options, in_new_process, interleave
from rl_plugins import sb3


def measure(row: str, device: str, rounds: int) -> tuple[float, float]:
    """In a new process: the seconds that compiling adds, and the seconds that it then saves per step."""
    torch.set_num_threads(1)
    case, contenders, first = CASES[row], {}, {}
    for name in ("eager", "compiled"):
        model = case.model(sb3, device=device, compile=name == "compiled")
        start = time.perf_counter()
        model.learn(case.warm_up_steps)
        first[name] = time.perf_counter() - start
        contenders[name] = partial(model.learn, case.steps_per_round, reset_num_timesteps=False)
    times = interleave(contenders, case.steps_per_round, rounds)
    eager, compiled = (statistics.median(times[name]) for name in contenders)
    return first["compiled"] - compiled * case.warm_up_steps, eager - compiled


def main(options: Options) -> None:
    variable = "TORCHINDUCTOR_CACHE_DIR"
    usual = os.environ.get(variable)
    for row in options.chosen(CASES):
        with tempfile.TemporaryDirectory() as cache:
            os.environ[variable], found = cache, []
            for rounds in (1, options.rounds):
                found.append(in_new_process(measure, row, options.device, rounds))
        (cold, _), (cached, saving) = found
        print(
            f"{row}: {cold:.0f} s cold, {cached:.1f} s cached; ahead of compile=False after",
            f"{cold / saving:.0f} and {cached / saving:.0f} steps",
            flush=True,
        )
    del os.environ[variable]
    os.environ.update({} if usual is None else {variable: usual})
