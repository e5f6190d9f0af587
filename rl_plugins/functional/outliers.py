"""Telling wild readings from the others."""

from torch import Tensor

MOST_WILD = 7  # at either end of a column. What happens more often is no accident.
WILD_DEVIATION = 4  # in the largest deviation of the other readings
_READINGS_PER_WILD = 32


def n_wild(n_readings: int) -> int:
    """How many readings at either end of a column may be wild."""
    return min(n_readings // _READINGS_PER_WILD, MOST_WILD)


def without_wild(rows: Tensor) -> Tensor:
    """``rows``, ``[n, columns]``, with wild readings clipped. A column that is rarely on stays as it is."""
    ordered, trimmed = rows.sort(0).values, n_wild(len(rows))
    low, high = ordered[trimmed], ordered[-1 - trimmed]
    margin = (WILD_DEVIATION - 1) * (high - low) / 2
    return rows.clamp(low - margin, high + margin).where(high > low, rows)
