"""What the pictures share."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike


def figure_and_axes(ax: Axes | None, size: tuple[float, float] = (6, 4)) -> tuple[Figure, Axes]:
    """``ax`` and its figure, or new ones."""
    if ax is None:
        return plt.subplots(figsize=size, layout="constrained")
    figure = ax.get_figure(root=True)
    assert figure is not None
    return figure, ax


def as_array(name: str, values: ArrayLike, *shape: int | str, dtype: Any = float) -> np.ndarray:
    """``values``, once they are known to have ``shape``, in which a name stands for any size but 0."""
    array = np.asarray(values, dtype)
    fits = (size > 0 if isinstance(x, str) else size == x for size, x in zip(array.shape, shape, strict=True))
    if array.ndim != len(shape) or not all(fits):
        raise ValueError(
            f"{name} must have the shape [{', '.join(map(str, shape))}], got {list(array.shape)}."
        )
    return array
