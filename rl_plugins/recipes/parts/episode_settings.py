"""The settings of PEARL and VariBAD that follow the episodes which training has seen."""

from dataclasses import dataclass, field
from typing import Any

from tensordict import TensorDictBase

from rl_plugins.recipes.base.recipe import State
from rl_plugins.recipes.base.run import Progress

_LEAST_WARM_UP_STEPS = 1000
_WARM_UP_EPISODES, _WARM_UP_SHARE = 500, 1 / 3
_HORIZON_FACTOR = 5
_TRANSITIONS_PER_BATCH = 256
_LONG_EPISODE = 64
_TASKS, _CONTEXT_SIZES = (16, 8), (40, 100)  # for short episodes, and for long ones


@dataclass
class EpisodeState(State):
    """What has been seen of the episodes.

    Attributes:
        n_episodes: how many have ended.
        n_informative: those of them whose rewards were not all equal.
        n_runs: how many episodes, or pieces of one, were stored.
        n_moved: for each column of the observation, in how many of those it moved.
    """

    longest_episode: int = 1
    n_episodes: int = 0
    n_informative: int = 0
    is_warmed_up: bool = False
    n_runs: int = 0
    n_moved: dict[str, list[int]] = field(default_factory=dict)


@dataclass(frozen=True)
class EpisodeSettings:
    """Each property is the setting of its name or, where that is None, what the episodes suggest."""

    settings: Any
    state: EpisodeState

    def observe(self, steps: TensorDictBase, progress: Progress) -> None:
        """Take in an episode, or as much of one as was played."""
        state, rewards = self.state, steps["next", "reward"]
        state.n_runs += 1
        state.longest_episode = max(state.longest_episode, len(steps))
        if steps["next", "done"][-1]:
            state.n_episodes += 1
            state.n_informative += bool(rewards.min() < rewards.max())
        state.is_warmed_up |= (
            state.n_informative >= _WARM_UP_EPISODES or progress.remaining < 1 - _WARM_UP_SHARE
        )

    def adopt(self, lengths: list[int]) -> None:
        """Take in the lengths of episodes that were stored elsewhere."""
        self.state.longest_episode = max([self.state.longest_episode, *lengths])
        self.state.n_episodes += len(lengths)

    def is_warming_up(self, progress: Progress) -> bool:
        """Whether actions are random.

        A trained policy heads for its task's goal, so from its steps alone an encoder learns to believe
        whatever the policy already does.
        """
        is_extended = self.settings.learning_starts is None and not self.state.is_warmed_up
        return is_extended or progress.steps < self.learning_starts

    @property
    def learning_starts(self) -> int:
        return self._given("learning_starts", _LEAST_WARM_UP_STEPS)

    @property
    def gamma(self) -> float:
        return self._given("gamma", 1 - (_HORIZON_FACTOR * self.state.longest_episode) ** -0.5)

    @property
    def tasks_per_update(self) -> int:
        return self._given("tasks_per_update", _TASKS[self._has_long_episodes])

    @property
    def batch_size(self) -> int:
        return self._given("batch_size", max(_TRANSITIONS_PER_BATCH // self.tasks_per_update, 1))

    @property
    def context_size(self) -> int:
        """PEARL's alone. It has two values, so that episodes which grow need few graphs."""
        return self._given("context_size", _CONTEXT_SIZES[self._has_long_episodes])

    @property
    def _has_long_episodes(self) -> bool:
        return self.state.longest_episode > _LONG_EPISODE

    def _given(self, name: str, derived: Any) -> Any:
        return derived if (value := getattr(self.settings, name)) is None else value
