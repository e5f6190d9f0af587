"""The episodes of a trial: a visit to one task, which starts with no knowledge of it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from tensordict import TensorDictBase

from rl_plugins.recipes.base.settings import COUNT, require


class EpisodePlan(NamedTuple):
    """What each episode of a trial is for. Episodes count from 0.

    Attributes:
        prior: how many episodes start from the prior.
        context: how many add to the belief about the task.
        total: how many there are.
    """

    prior: int
    context: float
    total: int

    @classmethod
    def for_evaluation(cls, n_episodes: int, adaptation_episodes: int | None = None) -> "EpisodePlan":
        """Each episode starts from what the earlier ones have shown, up to any ``adaptation_episodes``."""
        require("n_episodes", n_episodes, COUNT)
        if adaptation_episodes is None:
            return cls(1, n_episodes, n_episodes)
        require("adaptation_episodes", adaptation_episodes, COUNT)
        if adaptation_episodes >= n_episodes:
            raise ValueError(
                f"adaptation_episodes={adaptation_episodes} leaves no episode to score: n_episodes counts "
                f"both kinds, and is {n_episodes}."
            )
        return cls(1, adaptation_episodes, n_episodes)

    def is_informed(self, episode: int) -> bool:
        return episode >= self.prior

    def is_context(self, episode: int) -> bool:
        return episode < self.context

    def with_context_marked(self, steps: TensorDictBase, episodes: Sequence[int]) -> TensorDictBase:
        """One step from each of these ``episodes``, so that an agent observes only those that are context."""
        is_context = [self.is_context(episode) for episode in episodes]
        return steps if all(is_context) else steps.clone(False).set("is_context", torch.tensor(is_context))
