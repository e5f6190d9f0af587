"""What safety costs."""

from collections.abc import Mapping

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from rl_plugins.plot._axes import as_array, figure_and_axes


def violations_against_return(runs: Mapping[str, ArrayLike], *, ax: Axes | None = None) -> Figure:
    """A point for each run. ``runs`` maps an agent's name to ``[run, 2]``: its violations and its return."""
    points = {name: as_array(f"The runs of {name!r}", rows, "run", 2) for name, rows in runs.items()}
    figure, ax = figure_and_axes(ax)
    for name, rows in points.items():
        ax.scatter(rows[:, 1], rows[:, 0], label=name, alpha=0.8, clip_on=False)
    ax.set_yscale("symlog", linthresh=10)  # a run may have none
    ax.set(xlabel="final return", ylabel="violations in training", ylim=(0, max(1.5 * ax.get_ylim()[1], 10)))
    ax.legend()
    return figure
