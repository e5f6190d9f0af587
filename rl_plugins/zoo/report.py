"""``rl-plugins report``: a table and pictures of all runs in a folder."""

import argparse
import csv
import html
import io
import itertools
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np

from rl_plugins import plot
from rl_plugins._util.files import atomic_write, write_text
from rl_plugins.recipes.constraints import Limit
from rl_plugins.scores import interquartile_mean
from rl_plugins.zoo.constraints import Constraint, parsed
from rl_plugins.zoo.results import Found, Run, find_runs, unused_name
from rl_plugins.zoo.violations import CostColumns, exact_figure, heading

_ENOUGH_SEEDS, _MOST_PANELS = 5, 6
_METHOD = (
    "A seed's score is the mean return of its last evaluation. IQM is the mean of the middle half of the "
    "seeds, with a {:.0%} percentile bootstrap interval. Curves show the same."
)


def run(flags: list[str]) -> None:
    parser = argparse.ArgumentParser("rl-plugins report", description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("logs"))
    parser.add_argument("--output", type=Path, help="the folder to write to; by default, FOLDER/report")
    parser.add_argument("--formats", nargs="+", choices=["png", "pdf", "svg"], default=["png", "pdf"])
    parser.add_argument("--confidence", type=float, default=0.95)
    parser.add_argument(
        "--constraints",
        help="""measure every run against these, such as "[Limit('cost', 5)]", not the runs' own""",
    )
    given = parser.parse_args(flags)
    if not 0 < given.confidence < 1:
        parser.error(f"--confidence must be between 0 and 1, got {given.confidence}")
    found, notes = find_runs(given.folder)
    costs = CostColumns.of(found, None if given.constraints is None else parsed(given.constraints))
    output = given.output or given.folder / "report"

    print("\n".join(_summary(found, costs, notes, given.confidence, str)))
    lines = _summary(found, costs, notes, given.confidence, _markdown)
    csv.writer(table := io.StringIO()).writerows(map(_as_cell, row) for row in _rows(found, costs))
    write_text(output / "scores.csv", table.getvalue())
    stems: set[str] = set()
    for env, groups in found.items():
        try:
            for name, figure in _pictures(groups, costs.by_env[env], given.confidence):
                figure.suptitle(_without_math(env))
                stems.add(
                    stem := unused_name(re.sub(r"[^\w.=-]+", "-", f"{env}-{name}", flags=re.A)[:200], stems)
                )
                for suffix in given.formats:
                    with atomic_write(output / f"{stem}.{suffix}") as file:
                        figure.savefig(file, format=suffix, dpi=150)
                plt.close(figure)
                lines += ["", f"![{_markdown(f'{env}: {name}')}]({stem}.{given.formats[0]})"]
        except ValueError as error:  # as when seeds were evaluated at different steps
            print(note := f"Pictures of {env} are missing: {error}")
            lines += ["", _markdown(note)]
    write_text(output / "report.md", "\n".join(lines) + "\n")
    print(f"\nWrote report.md, scores.csv and the pictures to {output}.")


def _markdown(text: str) -> str:
    """An underscore within a word marks nothing, and stays as it is."""
    marks = r"[\\`*\[\]|$~]|(?<![^\W_])_|_(?![^\W_])"
    return html.escape(re.sub(marks, r"\\\g<0>", " ".join(text.splitlines())), quote=False)


def _as_cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{value}" if isinstance(value, str) and re.match(r"\s*[-+=@]", value) else value


def _without_math(text: str) -> str:
    return text.replace("$", r"\$")


def _summary(
    found: Found, costs: CostColumns, notes: list[str], confidence: float, escape: Callable[[str], str]
) -> list[str]:
    lines = [*_table(found, costs, confidence, escape), "", _METHOD.format(confidence)]
    if any(len(runs) < _ENOUGH_SEEDS for groups in found.values() for runs in groups.values()):
        lines.append(f"With fewer than {_ENOUGH_SEEDS} seeds, such an interval is much too narrow.")
    lines += costs.method()
    for title, items in {"Unknown costs:": list(costs.notes(found)), "Left out:": notes}.items():
        if items:
            lines += ["", title, "", *(f"- {escape(item)}" for item in items)]
    return lines


def _table(
    found: Found, costs: CostColumns, confidence: float, escape: Callable[[str], str]
) -> Iterator[str]:
    headings = ["Environment", "Algorithm", "Steps", "Seeds", "IQM", "Interval", "Each seed"]
    headings += map(escape, costs.table_headings())
    yield f"| {' | '.join(headings)} |"
    yield "|---" * len(headings) + "|"
    for env, groups in found.items():
        for label, runs in groups.items():
            steps, scores = ([run.curve[part][-1] for run in runs] for part in (0, 1))
            value, low, high = interquartile_mean(scores, confidence)
            interval = f"{low:.4g} to {high:.4g}" if len(runs) > 1 else "none"
            each, reached = ", ".join(f"{x:.4g}" for x in scores), dict.fromkeys([min(steps), max(steps)])
            cells = [
                escape(env),
                escape(label),
                " to ".join(f"{x:,}" for x in reached),
                len(runs),
                f"{value:.4g}",
                interval,
                each,
                *costs.table_cells(env, runs),
            ]
            yield f"| {' | '.join(map(str, cells))} |"


def _rows(found: Found, costs: CostColumns) -> Iterator[list[Any]]:
    yield ["environment", "algorithm", "seed", "steps", "score", "folder", *costs.csv_headings()]
    for env, groups in found.items():
        for label, runs in groups.items():
            for run in runs:
                last = [part[-1] for part in run.curve]
                yield [env, label, run.record.seed, *last, str(run.folder), *costs.csv_cells(env, run)]


def _pictures(
    groups: dict[str, list[Run]], constraints: list[Constraint], confidence: float
) -> Iterator[tuple[str, Any]]:
    """Each kind is drawn for the runs that have recorded what it needs."""
    groups = {_without_math(label): runs for label, runs in groups.items()}
    style: dict[str, Any] = {"statistic": "iqm", "confidence": confidence}
    yield (
        "returns",
        plot.learning_curves({label: [x.curve for x in runs] for label, runs in groups.items()}, **style),
    )
    if adapting := _having(groups, lambda run: run.evaluations.get("by_episode")):
        returns = {label: [episodes[-1].mean(0) for episodes in seeds] for label, seeds in adapting.items()}
        yield "adaptation", plot.adaptation_curve(returns, **style)
    for limit in (x for x in constraints if isinstance(x, Limit)):
        if points := _violation_points(groups, partial(exact_figure, limit)):
            figure = plot.violations_against_return(points)
            figure.axes[0].set_ylabel(_without_math(f"{heading(limit)} in training"))
            yield "violations", figure
    if points := _violation_points(groups, _logged_violations):
        yield "violations", plot.violations_against_return(points)
    for label in _having(groups, lambda run: run.logs.get("options/mean_duration")):
        yield f"options-{label}", _option_use(label, groups[label][:_MOST_PANELS])


def _having(groups: dict[str, list[Run]], read: Any) -> dict[str, list[Any]]:
    found = {label: [read(run) for run in runs] for label, runs in groups.items()}
    return {label: seeds for label, seeds in found.items() if all(x is not None for x in seeds)}


def _violation_points(groups: dict[str, list[Run]], count: Callable[[Run], float | None]) -> dict[str, Any]:
    return {
        label: [(n, run.curve[1][-1]) for n, run in zip(counts, groups[label], strict=True)]
        for label, counts in _having(groups, count).items()
    }


def _logged_violations(run: Run) -> float | None:
    """The algorithm's own count, for a run that recorded no costs. It gets a picture of its own."""
    logged = run.logs.get("safety/violations")
    return None if logged is None or run.costs is not None else logged[1][-1]


def _option_use(label: str, runs: list[Run]) -> Any:
    """One panel for each seed, since an option's number means nothing in another."""
    figure, axes = plt.subplots(
        1, len(runs), figsize=(1 + 3.5 * len(runs), 3.5), layout="constrained", squeeze=False
    )
    for run, ax in zip(runs, axes[0], strict=True):
        steps, durations = run.logs["options/mean_duration"]
        names = itertools.takewhile(run.logs.__contains__, (f"options/use_{i}" for i in itertools.count()))
        shares = [run.logs[name][1] for name in names]
        plot.option_use(steps, np.reshape(shares, (-1, len(steps))).T, durations, ax=ax)
        ax.set_title(f"{label}, seed {run.record.seed}", size=10)
    return figure
