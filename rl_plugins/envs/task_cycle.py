"""A wrapper that changes the task by itself, for collectors that pass no reset options."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.utils import RecordConstructorArgs

from rl_plugins._util.plain import plain
from rl_plugins._util.task_setting import ANY_TRIAL_LENGTH, give_task

_EPISODES_WITHOUT_A_RECIPE = 3


class TaskCycle(gymnasium.Wrapper, RecordConstructorArgs):
    """Goes round ``tasks`` from index ``start``, and stays on each for a trial of ``n_episodes``.

    With a recipe, leave ``n_episodes`` out: a trial then lasts as its settings say. Without one, it is 3.
    The observation becomes a Dict. ``observation``, or the parts of one that was a Dict, are joined by
    ``task`` (the index in ``tasks``) and ``trial_episode`` (from 0). Keep those two out of the networks.
    A reset that follows no step does not count as an episode, and a seeded one starts a trial afresh.
    The task goes into ``reset``'s options, and to any ``set_task`` or ``reset_task``.
    """

    _start = 0
    _restored: tuple[int, int] | None = None

    def __init__(
        self, env: gymnasium.Env, tasks: Sequence[Any], n_episodes: int | None = None, start: int = 0
    ) -> None:
        self.tasks, n_episodes, start = list(tasks), plain(n_episodes), plain(start)
        RecordConstructorArgs.__init__(
            self, tasks=list(self.tasks), n_episodes=n_episodes, start=start, _disable_deepcopy=True
        )
        super().__init__(env)
        if not self.tasks:
            raise ValueError("There are no tasks: pass at least one.")
        if n_episodes is not None and n_episodes < 1:
            raise ValueError(f"n_episodes must be at least 1, got {n_episodes}.")
        self.n_episodes = n_episodes or _EPISODES_WITHOUT_A_RECIPE
        self._index, self._episode, self._stepped = start % len(self.tasks), 0, False
        self._start = self._index
        space = env.observation_space
        self._is_dict = isinstance(space, spaces.Dict)
        parts = dict(space.spaces) if isinstance(space, spaces.Dict) else {"observation": space}
        # Boxes, since TorchRL would one-hot encode a Discrete.
        counts = {"task": len(self.tasks), "trial_episode": n_episodes or ANY_TRIAL_LENGTH}
        if taken := sorted(set(parts) & set(counts)):
            raise ValueError(f"The observation already has {taken}; rename that part.")
        added = {name: spaces.Box(0, count, (1,), np.int64) for name, count in counts.items()}
        self.observation_space = spaces.Dict({**parts, **added})

    @property
    def trial_place(self) -> tuple[int, int, int]:
        """``start``, the task's index and the trial's episode.

        Assign a list of these, and the next reset goes to the one with this ``start``.
        """
        index, episode = self._restored or (self._index, self._episode)
        return self._start, index, episode

    @trial_place.setter
    def trial_place(self, places: Sequence[Sequence[int]]) -> None:
        own = {(index, episode) for start, index, episode in places if start == self._start}
        if not own or any(index >= len(self.tasks) or episode >= self.n_episodes for index, episode in own):
            raise ValueError(
                f"The saved places {places}, each (start, task, episode), do not fit a TaskCycle with "
                f"start={self._start}, {len(self.tasks)} tasks and n_episodes={self.n_episodes}."
            )
        # Environments that share a start cannot be told apart, so they begin a new trial.
        self._restored = min(own) if len(own) == 1 else (min(own)[0], 0)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        if "task" in (options or {}):
            raise ValueError("TaskCycle chooses the task itself; pass the tasks to its constructor.")
        self._episode = 0 if seed is not None else self._episode + self._stepped
        if self._episode >= self.n_episodes:
            self._index, self._episode = (self._index + 1) % len(self.tasks), 0
        if self._restored is not None:
            (self._index, self._episode), self._restored = self._restored, None
        self._stepped = False
        env, task = self.env, self.tasks[self._index]
        given = give_task(task, env.has_wrapper_attr, lambda name, value: env.get_wrapper_attr(name)(value))
        observation, info = env.reset(seed=seed, options={**(options or {}), **given})
        return self._labelled(observation), info

    def step(self, action: Any) -> Any:
        self._stepped = True
        observation, *outcome = self.env.step(action)
        return self._labelled(observation), *outcome

    def _labelled(self, observation: Any) -> dict[str, Any]:
        return {
            **(observation if self._is_dict else {"observation": observation}),
            "task": np.array([self._index], np.int64),
            "trial_episode": np.array([self._episode], np.int64),
        }
