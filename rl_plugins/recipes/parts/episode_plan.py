"""The episodes of a trial: a visit to one task, which starts with no knowledge of it."""

from typing import NamedTuple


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
    def for_evaluation(cls, n_episodes: int) -> "EpisodePlan":
        """Each episode starts from all that the earlier ones have shown."""
        return cls(1, n_episodes, n_episodes)

    def is_informed(self, episode: int) -> bool:
        return episode >= self.prior

    def is_context(self, episode: int) -> bool:
        return episode < self.context
