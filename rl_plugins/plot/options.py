"""Where and when options act."""

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.image import AxesImage
from numpy.typing import ArrayLike

from rl_plugins.plot._axes import as_array, figure_and_axes

_ARROWS = "↑↓←→"
_LEAST_SHARE_FOR_ARROW = 0.1


def option_maps(
    walls: ArrayLike,
    visits: ArrayLike,
    termination: ArrayLike,
    actions: ArrayLike | None = None,
    *,
    goal: tuple[int, int] | None = None,
    figure: Figure | SubFigure | None = None,
) -> Figure:
    """For each option, a map of where it acts and a map of where it ends.

    Args:
        walls: ``[row, column]``. The cells are the others, in reading order.
        visits: ``[cell, option]``, the steps taken there under that option.
        termination: ``[cell, option]``, β.
        actions: ``[cell, option]``, each one of up, down, left and right, from 0 to 3.
        goal: a row and column to mark.
        figure: an empty figure or subfigure to draw on.
    """
    walls = as_array("walls", walls, "row", "column", dtype=bool)
    cells = np.argwhere(~walls)
    visits = as_array("visits", visits, len(cells), "option")
    termination = as_array("termination", termination, *visits.shape)
    moves = None if actions is None else as_array("actions", actions, *visits.shape, dtype=int)
    n_options, share = visits.shape[1], visits / visits.sum(1, keepdims=True).clip(min=1e-12)
    figure = figure or plt.figure(figsize=(2.2 * n_options + 1, 5), layout="constrained")
    acts, ends = figure.subplots(2, n_options, squeeze=False)
    for option in range(n_options):
        acting = _draw_map(acts[option], walls, share[:, option], "Blues", goal)
        ending = _draw_map(ends[option], walls, termination[:, option], "Oranges", goal)
        use = visits[:, option].sum() / (visits.sum() or 1)
        acts[option].set_title(f"Option {option}: {use:.0%} of steps", size=11)
        if moves is not None:
            for cell in np.flatnonzero(share[:, option] > _LEAST_SHARE_FOR_ARROW):
                arrow, colour = _ARROWS[moves[cell, option]], "w" if share[cell, option] > 0.6 else "k"
                acts[option].text(*cells[cell, ::-1], arrow, ha="center", va="center", color=colour, size=9)
    figure.colorbar(acting, ax=acts, label="Acts: share of the cell's visits", shrink=0.9)
    figure.colorbar(ending, ax=ends, label="Ends: termination probability", shrink=0.9)
    return figure_and_axes(acts[0])[0]


def option_timeline(
    options: ArrayLike, episode_starts: ArrayLike | None = None, *, ax: Axes | None = None
) -> Figure:
    """One row for each option, filled where it was active.

    Args:
        options: ``[step]``, from one environment.
        episode_starts: ``[step]``, true where a line should mark a new episode.
    """
    options = as_array("options", options, "step", dtype=int)
    figure, ax = figure_and_axes(ax, (8, 2.5))
    begins = np.flatnonzero(np.diff(options, prepend=-1))
    lengths, active = np.diff(begins, append=len(options)), options[begins]
    ax.barh(active, lengths, left=begins, color=[f"C{option}" for option in active], linewidth=0)
    if episode_starts is not None:
        for step in np.flatnonzero(as_array("episode_starts", episode_starts, len(options))):
            ax.axvline(int(step), color="k", linewidth=0.8)
    ax.set(xlabel="step", ylabel="option", xlim=(0, len(options)), yticks=range(options.max() + 1))
    return figure


def _draw_map(
    ax: Axes, walls: np.ndarray, values: np.ndarray, colours: str, goal: tuple[int, int] | None
) -> AxesImage:
    grid = np.full(walls.shape, np.nan)
    grid[~walls] = values
    if goal is not None:
        ax.plot(*goal[::-1], "*", color="green", markersize=12)
    ax.set_axis_off()
    return ax.imshow(grid, plt.get_cmap(colours).with_extremes(bad="0.3"), vmin=0, vmax=1)
