"""The command line and the report that the benchmarks share."""

import argparse
import ast
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.utils import LinearSchedule

from benchmarks.records import Records, Row
from rl_plugins.scores import interquartile_mean

# Defaults were tuned on seeds below 100.
REPORT_SEEDS = (100, 101, 102, 103, 104)
EVALUATION_SEED = 1_000_000
_NOT_OF_A_RUN = ("variants", "seeds", "set", "record", "plot", "curves")
# GPBoundedDQN's defaults, for the DQN that it is compared with.
GP_DEFAULTS = {
    "learning_rate": LinearSchedule(2e-3, 1e-5, 1.0),
    "batch_size": 128,
    "train_freq": 2,
    "target_update_interval": 100,
    "loss_function": "l2",
}


def parser(description: str | None, variants: Sequence[str], hosts: bool = False) -> argparse.ArgumentParser:
    """Arguments for which variants to run, on which seeds, with which changes.

    With ``hosts`` there is ``--host`` too, which ``report`` passes on as ``run(..., host=...)``. The
    functions of ``benchmarks.hosts`` take it.
    """
    torch.set_num_threads(1)
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--variants", nargs="+", choices=variants, default=variants)
    result.add_argument("--seeds", nargs="+", type=int, default=REPORT_SEEDS)
    result.add_argument(
        "--set",
        nargs="+",
        type=_setting,
        default=[],
        metavar="NAME=VALUE",
        help="arguments for the algorithm, such as compile=False",
    )
    result.add_argument(
        "--record",
        action="store_true",
        help="keep the scores in benchmarks/results, and skip the runs that this code has there already",
    )
    if hosts:
        result.add_argument("--host", choices=("sb3", "torchrl"), default="sb3")
    return result


def new_file(text: str) -> Path:
    """An argument's type, so that no run overwrites a picture."""
    if (path := Path(text)).exists():
        raise argparse.ArgumentTypeError(f"{path} exists already.")
    return path


def _setting(text: str) -> tuple[str, Any]:
    name, value = text.split("=", 1)
    return name, ast.literal_eval(value)


def report(arguments: argparse.Namespace, run: Callable[..., Row]) -> dict[str, list[Row]]:
    """Print ``run(variant, seed, **settings)`` for each seed, and the interquartile means and ranges."""
    settings = dict(arguments.set) | ({"host": arguments.host} if "host" in arguments else {})
    records = Records(Path(sys.argv[0]).stem) if arguments.record else None
    others = {name: value for name, value in vars(arguments).items() if name not in _NOT_OF_A_RUN}
    results: dict[str, list[Row]] = {variant: [] for variant in arguments.variants}
    for variant, rows in results.items():
        for seed in arguments.seeds:
            name, start = {"variant": variant, **others, **settings, "seed": seed}, time.perf_counter()
            if not (row := records and records.scores(name)):
                row = {**run(variant, seed, **settings), "seconds": round(time.perf_counter() - start)}
                if records:
                    records.add(name, row)
            rows.append(row)
            print(variant, settings or "", f"seed {seed}:", _format(row), flush=True)
        for score in (score for score in rows[0] if all(type(row[score]) in (int, float) for row in rows)):
            if len(rows) > 1 and np.isfinite(values := [row[score] for row in rows]).all():
                summary = f"{interquartile_mean(values).value:.4g} ({min(values):.4g} to {max(values):.4g})"
                print(variant, score, "IQM", summary, flush=True)
    return results


def _format(row: dict[str, Any]) -> str:
    return "  ".join(f"{name}={x:.4g}" if isinstance(x, float) else f"{name}={x}" for name, x in row.items())
