"""Finding finished runs, and grouping the seeds of each setting."""

import csv
import zipfile
from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from rl_zoo3.utils import EnvironmentName

from rl_plugins.zoo.costs import Costs
from rl_plugins.zoo.errors import UsageError
from rl_plugins.zoo.identity import as_text, short_digest
from rl_plugins.zoo.runs import DAMAGE, LOGS, RECORD, Record, final_model, is_finished

_LONGEST_VALUE = 80
_DRAWN_LOGS = ("safety/violations", "options/")


@dataclass
class Run:
    """What ``rl-plugins train`` or RL Zoo wrote to ``folder``.

    Attributes:
        logs: the steps and values of each figure that the report draws from the training logs.
        costs: of its training steps, if it recorded any.
    """

    folder: Path
    record: Record
    evaluations: dict[str, np.ndarray]
    logs: dict[str, np.ndarray]
    costs: Costs | None

    @staticmethod
    def read(folder: Path) -> "Run":
        """Reads all that the report needs, and raises one of ``DAMAGE`` if any of it is unusable."""
        record = Record.read(folder)
        if not zipfile.is_zipfile(final_model(folder, EnvironmentName(record.env))):
            raise ValueError("its final model is not whole")
        with (folder / "evaluations.npz").open("rb") as file, np.load(file) as arrays:
            evaluations = dict(arrays)
        steps, results = evaluations["timesteps"], evaluations["results"]
        if results.ndim != 2 or not results.size or steps.shape != results.shape[:1]:
            raise ValueError(
                f"evaluations.npz has steps of shape {steps.shape} and results of {results.shape}"
            )
        if not all(
            np.isfinite(evaluations.get(name, 0)).all() for name in ("timesteps", "results", "by_episode")
        ):
            raise ValueError("an evaluation's return is not finite")
        return Run(folder, record, evaluations, _read_logs(folder / LOGS), Costs.read(folder))

    @property
    def curve(self) -> tuple[np.ndarray, np.ndarray]:
        return self.evaluations["timesteps"], self.evaluations["results"].mean(1)


Found = dict[str, dict[str, list[Run]]]


def _read_logs(path: Path) -> dict[str, np.ndarray]:
    found = defaultdict(list)
    for row in csv.DictReader(path.read_text(errors="replace").splitlines() if path.exists() else []):
        for name, value in row.items():
            if value and str(name).startswith(_DRAWN_LOGS):
                found[name].append((float(row["time/total_timesteps"]), float(value)))
    return {name: np.array(rows).T for name, rows in found.items()}


def find_runs(folder: Path) -> tuple[Found, list[str]]:
    """The runs under ``folder`` by environment and label, and a note on each that is left out."""
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a folder. Name the one that `train` wrote to, by default logs.")
    groups: dict[tuple[str, str, str], dict[int, Run]] = defaultdict(dict)
    notes = []
    started = {x.parents[1] for x in folder.rglob("args.yml")} | {x.parent for x in folder.rglob(RECORD)}
    for path in sorted(started, key=lambda x: (len(x.name), x)):
        if isinstance(run := _run_or_reason(path), str):
            notes.append(f"{path} {run}.")
            continue
        seeds = groups[run.record.env, run.record.algo, as_text(run.record.settings)]
        if (earlier := seeds.get(run.record.seed)) is not None:
            notes.append(f"{earlier.folder} has the settings and the seed of {path}, which is used.")
        seeds[run.record.seed] = run
    if not groups:
        raise UsageError("\n".join([f"There is no finished, evaluated run under {folder}.", *notes]))
    found: Found = defaultdict(dict)
    for (env, algo, _), seeds in sorted(groups.items()):
        runs = [seeds[seed] for seed in sorted(seeds)]
        peers = [
            next(iter(x.values())).record.settings for key, x in groups.items() if key[:2] == (env, algo)
        ]
        found[env][unused_name(_label(algo, runs[0].record.settings, peers), found[env])] = runs
    return found, notes


def _run_or_reason(folder: Path) -> Run | str:
    try:
        if not is_finished(folder):
            return "is unfinished"
        if not (folder / "evaluations.npz").exists():
            return "was never evaluated: see --eval-freq"
        return Run.read(folder)
    except DAMAGE as error:
        return f"is damaged: {str(error).rstrip('.')}"


def unused_name(name: str, taken: Container[str]) -> str:
    """``name``, with a number after it if it is ``taken``."""
    result, number = name, 1
    while result in taken:
        result = f"{name}-{(number := number + 1)}"
    return result


def _label(algo: str, settings: dict[str, str], peers: list[dict[str, str]]) -> str:
    """The algorithm, its constraints, and the settings in which its runs differ."""
    shown = [x for x in settings if x == "constraints" or any(peer.get(x) != settings[x] for peer in peers)]
    return " ".join([algo, *(f"{name}={_shortened(settings[name])}" for name in shown)])


def _shortened(text: str) -> str:
    plain = text.replace("'", "")
    return (
        plain if len(plain) <= _LONGEST_VALUE else f"{plain[: _LONGEST_VALUE // 2]}...#{short_digest(text)}"
    )
