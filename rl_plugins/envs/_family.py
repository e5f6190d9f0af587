"""What the task families share."""

from typing import Any

import gymnasium
import numpy as np


class TaskFamily(gymnasium.Env):
    """Takes a task as ``reset(options={"task": task})``, and keeps it until it is given another."""

    task: Any

    def sample_tasks(self, n: int, seed: int | None = None) -> list[Any]:
        """``n`` tasks. Different seeds give different ones, for training and for testing."""
        if n < 1:
            raise ValueError(f"n must be at least 1, got {n}.")
        return self._draw_tasks(n, np.random.default_rng(seed)).tolist()

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        name, options = type(self).__name__, dict(options or {})
        given = options.pop("task", self.task)
        if options:
            raise ValueError(f"{name} takes no reset options but 'task', got {sorted(options)}.")
        task = np.array(given, float)
        if task.shape != np.shape(self.task) or not np.isfinite(task).all():
            raise ValueError(f"A task of {name} is finite and shaped like {self.task}, got {given!r}.")
        self.task = task
        return self._start(), {}

    def _draw_tasks(self, n: int, generator: np.random.Generator) -> np.ndarray:
        raise NotImplementedError

    def _start(self) -> np.ndarray:
        """An episode's first observation."""
        raise NotImplementedError
