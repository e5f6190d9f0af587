"""Separate environments as one family of tasks."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np


class EnvFamily(gymnasium.Env):
    """Task ``i`` is the environment that ``factories[i]()`` builds. Only the current one is kept open."""

    def __init__(self, factories: Sequence[Callable[[], gymnasium.Env]]) -> None:
        self.factories = list(factories)
        if not self.factories:
            raise ValueError("There are no tasks: the list of environment factories is empty.")
        if not all(map(callable, self.factories)):
            raise TypeError("Each entry must be a function that builds an environment, not an environment.")
        self.task = 0
        self._current = self.factories[0]()
        self.observation_space = self._current.observation_space
        self.action_space = self._current.action_space
        self.metadata, self.render_mode = self._current.metadata, self._current.render_mode

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        options = dict(options or {})
        task = options.pop("task", self.task)
        if not isinstance(task, int | np.integer) or not 0 <= task < len(self.factories):
            raise ValueError(f"A task is an index below {len(self.factories)}, got {task!r}.")
        if task != self.task:
            self._switch(int(task))
            seed = int(self.np_random.integers(2**31)) if seed is None else seed
        return self._current.reset(seed=seed, options=options or None)

    def _switch(self, task: int) -> None:
        env = self.factories[task]()
        if (env.observation_space, env.action_space) != (self.observation_space, self.action_space):
            env.close()
            raise ValueError(
                f"All tasks must share their spaces, but task {task} has {env.observation_space} and "
                f"{env.action_space}, and task 0 has {self.observation_space} and {self.action_space}."
            )
        self._current.close()
        self._current, self.task = env, task

    def step(self, action: Any) -> Any:
        return self._current.step(action)

    def render(self) -> Any:
        return self._current.render()

    def close(self) -> None:
        self._current.close()
