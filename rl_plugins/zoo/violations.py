"""The report's figures on costs. All runs of an environment are measured against the same constraints."""

import math
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from rl_plugins.recipes.constraints import Budget, Limit
from rl_plugins.zoo.constraints import Constraint, bound_of, in_order
from rl_plugins.zoo.costs import LATE_SHARE, USUAL_KEY, Costs
from rl_plugins.zoo.errors import UsageError
from rl_plugins.zoo.results import Found, Run

_METHODS = {
    Limit: "Violations are the training steps whose cost exceeds the limit in the heading, for every row.",
    Budget: f"A late sum is a cost's mean sum over the last {LATE_SHARE:.0%} of the training episodes.",
}


def heading(constraint: Constraint) -> str:
    bound = repr(bound_of(constraint)).removesuffix(".0")
    if isinstance(constraint, Limit):
        return f"violations ({constraint.key} above {bound})"
    return f"late sum of {constraint.key} (budget {bound})"


def _costs_with(key: str, run: Run) -> Costs | None:
    return run.costs if run.costs is not None and key in run.costs.values else None


def _figure(constraint: Constraint, costs: Costs) -> float:
    return costs.violations(constraint) if isinstance(constraint, Limit) else costs.late_sum(constraint.key)


def _may_be_too_low(constraint: Constraint, costs: Costs) -> bool:
    return isinstance(constraint, Limit) and costs.unknown_steps(constraint.key) > 0


def exact_figure(constraint: Constraint, run: Run) -> float | None:
    """The run's violations of a ``Limit``, or its late sum for a ``Budget``. None if a cost is unknown."""
    if (costs := _costs_with(constraint.key, run)) is None or _may_be_too_low(constraint, costs):
        return None
    return None if math.isnan(value := _figure(constraint, costs)) else value


@dataclass
class CostColumns:
    """What the table and the CSV gain: a column for each constraint.

    Attributes:
        by_env: the constraints that each environment's runs are measured against.
    """

    by_env: dict[str, list[Constraint]]

    @staticmethod
    def of(found: Found, chosen: Sequence[Constraint] | None) -> "CostColumns":
        """For ``chosen``, or else for the runs' own constraints and a limit of 0 on a cost that has none."""
        by_env = {}
        for env, groups in found.items():
            recorded = [run.costs for runs in groups.values() for run in runs if run.costs is not None]
            keys = {key for costs in recorded for key in costs.values}
            own = {x for costs in recorded for x in costs.constraints}
            if not any(isinstance(x, Limit) and x.key == USUAL_KEY for x in own):
                own.add(Limit(USUAL_KEY))
            by_env[env] = in_order({x for x in (own if chosen is None else chosen) if x.key in keys})
        columns = CostColumns(by_env)
        if lacking := [x.key for x in chosen or () if x not in columns.constraints]:
            raise UsageError(
                f"No run has recorded info[{lacking[0]!r}]. Check the key, or train with "
                f"--cost-keys {shlex.quote(lacking[0])}."
            )
        return columns

    @property
    def constraints(self) -> list[Constraint]:
        return in_order({x for constraints in self.by_env.values() for x in constraints})

    @property
    def _keys(self) -> list[str]:
        return sorted({x.key for x in self.constraints})

    def table_headings(self) -> list[str]:
        return [text[0].upper() + text[1:] for text in map(heading, self.constraints)]

    def table_cells(self, env: str, runs: list[Run]) -> list[str]:
        return [_cell(x, runs) if x in self.by_env[env] else "" for x in self.constraints]

    def csv_headings(self) -> list[str]:
        return [*map(heading, self.constraints), *(f"steps with unknown {key}" for key in self._keys)]

    def csv_cells(self, env: str, run: Run) -> Iterator[float | str]:
        """What is not known is empty, a count that may be too low included."""
        for x in self.constraints:
            value = exact_figure(x, run) if x in self.by_env[env] else None
            yield "" if value is None else value
        for key in self._keys:
            yield costs.unknown_steps(key) if (costs := _costs_with(key, run)) else ""

    def method(self) -> list[str]:
        lines = list(dict.fromkeys(_METHODS[type(x)] for x in self.constraints))
        return [*lines, "A cost's cell has the mean over the seeds, then each seed."] if lines else []

    def notes(self, found: Found) -> Iterator[str]:
        """On each run whose costs are not all known."""
        for env, groups in found.items():
            for key in sorted({x.key for x in self.by_env[env]}):
                for run in (run for runs in groups.values() for run in runs):
                    if (costs := _costs_with(key, run)) is None:
                        flag = f"--cost-keys {shlex.quote(key)}"
                        yield f"{run.folder} did not record info[{key!r}]. Train it again with {flag}."
                    elif n := costs.unknown_steps(key):
                        total = costs.values[key].size
                        yield f"{run.folder} has no finite info[{key!r}] at {n:,} of {total:,} steps."


def _cell(constraint: Constraint, runs: list[Run]) -> str:
    seeds = [_costs_with(constraint.key, run) for run in runs]
    if not any(seeds):
        return "not recorded"
    is_count = isinstance(constraint, Limit)
    values = [math.nan if costs is None else _figure(constraint, costs) for costs in seeds]
    are_partial = [costs is not None and _may_be_too_low(constraint, costs) for costs in seeds]

    def text(value: float, is_partial: bool) -> str:
        number = f"{value:.1f}".removesuffix(".0") if is_count else f"{value:.4g}"
        return "unknown" if math.isnan(value) else f"at least {number}" if is_partial else number

    mean = text(float(np.mean(values)), any(are_partial))
    return f"{mean} ({', '.join(map(text, values, are_partial))})" if len(runs) > 1 else mean
