"""The procedure of an algorithm that learns from a replay buffer."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from rl_plugins._util.batch import FlatBatch
from rl_plugins.data.transitions import Draw, Sampling, Transitions
from rl_plugins.learner import UpdateResult
from rl_plugins.recipes.adapter.host import Host
from rl_plugins.recipes.adapter.off_policy import OffPolicyHost
from rl_plugins.recipes.base.recipe import Recipe
from rl_plugins.recipes.base.run import Needs
from rl_plugins.recipes.base.settings import COUNT, FREQUENCY, FROM_1, NUMBER, UNIT, WHOLE, Settings, setting
from rl_plugins.recipes.constraints import Budget, constraints_of
from rl_plugins.recipes.parts.units import with_rewards_over

_OFFLINE_LEARNING_RATE = 1e-3
_UPDATES_TO_RESPOND = 2000


@dataclass(kw_only=True)
class OffPolicySettings(Settings):
    """What every algorithm with a replay buffer has.

    Attributes:
        buffer_size: how many transitions the buffer keeps.
        learning_starts: how many transitions are collected before the first update.
        batch_size: transitions in an update.
        train_freq: steps of the environments between updates; or a pair such as ``(1, "episode")``.
        gradient_steps: how many updates are then taken; -1 takes one for each new transition.
        tau: how far the targets move at each of their updates.
        target_update_interval: how often they move.
    """

    buffer_size: int = setting(1_000_000, COUNT)
    learning_starts: int = setting(100, NUMBER)
    batch_size: int = setting(256, COUNT)
    train_freq: int | tuple[int, str] = setting(1, FREQUENCY)
    gradient_steps: int = setting(1, WHOLE)
    tau: float = setting(0.005, UNIT)
    target_update_interval: int = setting(1, FROM_1)


class OffPolicyRecipe(Recipe):
    """After each step the host calls ``on_step``, and after each ``train_freq`` it calls ``update``."""

    Settings = OffPolicySettings
    host_class: ClassVar[type[Host]] = OffPolicyHost
    scales_units: ClassVar[bool] = False  # whether the networks have scales, which follow the buffer
    is_offline, pessimism = False, 0.0

    # The buffer

    def sampling(self) -> Sampling:
        """How batches are drawn."""
        return Sampling(self.settings.n_steps, self.settings.gamma)

    def column_settings(self) -> tuple[Any, ...]:
        """What ``declare_columns`` reads, so that the host calls it again after a change. Empty for none."""
        return () if self.constraints is None or self.constraints.prices is None else (self.constraints,)

    def declare_columns(self, buffer: Transitions) -> None:
        """Have a new or loaded buffer keep what this algorithm needs beside the transitions."""
        if self.constraints is not None:
            self.constraints.declare_columns(buffer)

    def needs(self) -> Needs:
        return super().needs()._replace(fills_rewards=False)

    # Collecting

    def is_warming_up(self) -> bool:
        return self.progress.steps < self.settings.learning_starts

    def on_choice(self, columns: dict[str, Tensor], is_first: np.ndarray) -> None:
        """Runs with the agent's columns, if it has any, at each step of training. It is for logs."""

    def on_step(self) -> None:
        """Runs once a step of every environment is in the buffer."""
        if self.scales_units:
            self.units.follow(self.replay)

    def follow_units(self) -> None:
        """Before updates, since the buffer may have been loaded, or be one that can only be sampled."""
        if self.scales_units:
            self.units.follow(self.replay, self.progress.vector_steps * self.problem.n_envs)

    def on_reset(self) -> None:
        """Runs when episodes that were under way are abandoned."""

    def on_training_end(self) -> None:
        """Runs when collecting stops."""

    def updates_due(self, new_steps: int) -> int:
        """How many updates follow ``new_steps`` transitions."""
        if self.progress.steps <= self.settings.learning_starts:
            return 0
        return new_steps if self.settings.gradient_steps < 0 else self.settings.gradient_steps

    def updates_per_step(self) -> float:
        """How many updates follow each step of the environments, with one of those."""
        frequency, n_updates = self.settings.train_freq, self.settings.gradient_steps
        return (
            n_updates / (frequency[0] if isinstance(frequency, tuple) else frequency) if n_updates > 0 else 1
        )

    def response_steps(self) -> int:
        n_envs = self.problem.n_envs if self.settings.gradient_steps > 0 else 1
        return max(round(_UPDATES_TO_RESPOND * n_envs / self.updates_per_step()), _UPDATES_TO_RESPOND)

    # Training

    def update(self, n_updates: int, batch_size: int) -> list[UpdateResult]:
        """Take ``n_updates``, each on a new sample."""
        self.follow_units()
        replay, unit, results = self.replay, self.reward_unit(), []
        with self.updating(reads_results=replay.priorities is not None) as take_update:
            for _ in range(n_updates):
                draw = replay.draw(batch_size, self.importance_exponent())
                results.append(result := take_update(with_rewards_over(unit, self.batch_at(replay, draw))))
                replay.update_priorities(draw, result.priority)
        return results

    def batch_at(self, replay: Transitions, draw: Draw) -> FlatBatch:
        """What the loss reads: the drawn transitions and their columns."""
        if self.constraints is None or (rewards := self.constraints.rewards_at(replay, draw)) is None:
            return replay.batch_at(draw)
        return replay.batch_at(draw, rewards)

    def importance_exponent(self) -> float:
        """β of prioritized replay."""
        return 1.0

    # Learning from a log

    def check_offline(self, n_updates: int) -> None:
        """Raise if the recipe cannot take so many updates on a log. It runs before anything is stored."""
        if n_updates and constraints_of(self.settings, Budget):
            raise ValueError(
                "A Budget follows the costs of the agent's own episodes, and a log has none of those. Store "
                "the log with gradient_steps=0, and then train online."
            )

    def offline_updates(self, n_updates: int, pessimism: float) -> Iterator[int]:
        """Learn from the buffer alone. The host takes one update for each number that this yields."""
        self.is_offline, self.pessimism = True, pessimism
        try:
            for done in range(n_updates):
                self.progress.remaining = 1 - done / n_updates
                yield done + 1
        finally:
            self.is_offline, self.pessimism = False, 0.0

    def set_learning_rates(self, rate: float) -> float:
        """SB3's default rates suit long online runs, and barely fit a log in thousands of updates."""
        if self.is_offline and self.state.has_default_rate and rate == self.Settings.learning_rate:
            rate = _OFFLINE_LEARNING_RATE
        return super().set_learning_rates(rate)
