"""Bounds on Q."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from rl_plugins.plot._axes import as_array, figure_and_axes


def q_bounds(
    lower: ArrayLike,
    middle: ArrayLike,
    upper: ArrayLike,
    truth: ArrayLike | None = None,
    *,
    ax: Axes | None = None,
) -> Figure:
    """The interval of each state-action, sorted by ``truth`` if that is given and otherwise by ``middle``.

    The arrays share one shape, such as the ``[observation, action]`` of ``GPBoundedDQN.q_bounds``.
    """
    shape = np.shape(middle)
    key = as_array("truth", middle if truth is None else truth, *shape).ravel()
    low, mid, high = (
        as_array("Each bound", x, *shape).ravel()[key.argsort()] for x in (lower, middle, upper)
    )
    figure, ax = figure_and_axes(ax)
    rank = np.arange(len(key))
    ax.fill_between(rank, low, high, alpha=0.35, linewidth=0, label="lower to upper")
    ax.plot(rank, mid, ".", markersize=3, label="middle")
    if truth is not None:
        ax.plot(rank, np.sort(key), "k", linewidth=1, label="true Q")
    ax.set(xlabel=f"state-actions, by {'middle' if truth is None else 'true'} Q", ylabel="Q")
    ax.legend()
    return figure
