"""What the grid worlds share: moves, planning and drawing."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

Cell = tuple[int, int]

MOVES: tuple[Cell, ...] = ((-1, 0), (1, 0), (0, -1), (0, 1))  # up, down, left, right
_COLOURS = {
    " ": (245, 245, 245),
    "#": (60, 60, 70),
    "A": (40, 100, 220),
    "G": (40, 170, 80),
    "!": (220, 70, 60),
}
_CELL_PIXELS = 16


def checked_action(action: Any, space: spaces.Space) -> int:
    """``action`` as an int. A negative index would otherwise wrap around silently."""
    if not space.contains(action):
        raise ValueError(f"The action must be an integer in {space}, got {action!r}.")
    return int(action)


def checked_render_mode(render_mode: str | None, metadata: dict[str, Any]) -> str | None:
    if render_mode not in (modes := [*metadata["render_modes"], None]):
        raise ValueError(f"render_mode must be one of {modes}, got {render_mode!r}.")
    return render_mode


def value_iteration(transitions: np.ndarray, rewards: np.ndarray, gamma: float) -> np.ndarray:
    """Optimal Q ``[S, A]``. Probability missing from a row of ``transitions`` ends the episode."""
    q = np.zeros_like(rewards, dtype=np.float64)
    for _ in range(100_000):
        q, previous = rewards + gamma * transitions @ q.max(-1), q
        if np.abs(q - previous).max() < 1e-10:
            return q
    raise ValueError(f"Value iteration does not converge with gamma={gamma}; use a smaller one.")


class GridEnv(gymnasium.Env):
    """An environment that renders a grid of symbols as text or as a picture."""

    metadata = {"render_modes": ["rgb_array", "ansi"], "render_fps": 8}  # noqa: RUF012

    def __init__(self, render_mode: str | None) -> None:
        self.render_mode = checked_render_mode(render_mode, self.metadata)

    def _symbols(self) -> np.ndarray:
        raise NotImplementedError

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        symbols = self._symbols()
        if self.render_mode == "ansi":
            return "\n".join("".join(row) for row in symbols)
        picture = np.array([[_COLOURS[symbol] for symbol in row] for row in symbols], dtype=np.uint8)
        return picture.repeat(_CELL_PIXELS, 0).repeat(_CELL_PIXELS, 1)
