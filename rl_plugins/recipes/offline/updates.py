"""The loop of offline updates."""

from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import dataclass

from rl_plugins._util.plain import plain_scalars
from rl_plugins.recipes.base.settings import COUNT, WEIGHT, WHOLE_FROM_0, require

PESSIMISM, LOG_INTERVAL = 1.0, 1000


@dataclass
class OfflinePlan:
    """The arguments of ``learn_offline``, checked before anything is stored."""

    gradient_steps: int
    pessimism: float
    log_interval: int | None
    progress_bar: bool

    def __post_init__(self) -> None:
        vars(self).update(plain_scalars(vars(self)))
        require("gradient_steps", self.gradient_steps, WHOLE_FROM_0)
        require("pessimism", self.pessimism, WEIGHT)
        if self.log_interval is not None:
            require("log_interval", self.log_interval, COUNT)

    def follow(self, updates: Generator[int, None, None]) -> Generator[bool, None, None]:
        """For each of a recipe's ``offline_updates``, whether logs are due after it."""
        with closing(updates):
            for done in _with_progress_bar(updates, self.gradient_steps) if self.progress_bar else updates:
                yield bool(
                    self.log_interval and (done % self.log_interval == 0 or done == self.gradient_steps)
                )


def _with_progress_bar(updates: Iterable[int], total: int) -> Iterable[int]:
    from tqdm.auto import tqdm

    return tqdm(updates, total=total)
