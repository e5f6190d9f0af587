"""Paths in the plane."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from rl_plugins.plot._axes import as_array, figure_and_axes


def adaptation_paths(paths: ArrayLike, goal: ArrayLike, *, ax: Axes | None = None) -> Figure:
    """Where each draw of the task latent leads, from a square to a dot, with a star at the goal.

    Args:
        paths: ``[draw, step, 2]``.
        goal: ``[2]``.
    """
    paths, goal = as_array("paths", paths, "draw", "step", 2), as_array("goal", goal, 2)
    figure, ax = figure_and_axes(ax, (4, 4))
    ax.plot(*paths.T, color="tab:blue", alpha=0.3, linewidth=1, marker="o", markevery=[-1], markersize=3)
    ax.plot(*goal, "*", color="tab:red", markersize=15)
    ax.plot(*paths[:, 0].T, "s", color="black")
    ax.set_aspect(1)
    return figure
