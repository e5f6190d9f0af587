"""Tuning the deliberation cost to a mean duration."""

import math
from dataclasses import dataclass
from typing import Any

from tensordict import TensorDictBase

_SCALE_MEMORY = 20  # updates
_STEP_SIZE, _LARGEST_LEVEL, _DAMPING = 0.02, 3.0, 4.0


@dataclass
class DurationTuner:
    """Sets an Option-Critic loss's ``deliberation_cost`` so that options last ``duration`` steps on average.

    The cost is a multiple of the critic's mean error, so it follows the scale of the rewards. That multiple
    adds up the log of ``duration`` over the expected one. The latest log also goes into
    ``termination_margin``, which damps the loop and, if options last too long, is negative.

    Examples:
        >>> tuner = DurationTuner(10)
        >>> tuner.observe(termination_probability=0.5, first_steps=0.0, mean_error=2.0)
        >>> tuner.cost, tuner.margin
        (0.04, 8.0)
    """

    duration: float
    cost: float = 0.0
    margin: float = 0.0
    _scale: float = 0.0
    _level: float = 0.0
    _n_updates: int = 0

    def __post_init__(self) -> None:
        if not 1 <= self.duration < math.inf:
            raise ValueError(f"The duration must be finite and at least 1, got {self.duration}.")

    def observe(self, termination_probability: float, first_steps: float, mean_error: float) -> None:
        """Take in an update: its mean β, the share of its steps that start an episode, and its mean |δ|."""
        self._n_updates += 1
        self._scale += (mean_error - self._scale) / min(self._n_updates, _SCALE_MEMORY)
        rate = first_steps + (1 - first_steps) * termination_probability
        shortfall = min(math.log(max(rate * self.duration, 1 / math.e)), 1.0)
        self._level = min(max(self._level + _STEP_SIZE * shortfall, -_LARGEST_LEVEL), _LARGEST_LEVEL)
        self.cost = self._scale * max(self._level, 0.0)
        self.margin = self._scale * (min(self._level, 0.0) + _DAMPING * shortfall)

    def step(self, loss: Any, batch: TensorDictBase, outputs: Any) -> None:
        """Call this after each update, with the ``outputs`` of the loss or of the learner's result."""
        first_steps, errors = batch[loss.tensor_keys.is_init].float(), batch[loss.tensor_keys.priority]
        self.observe(
            float(outputs["termination_probability"]), float(first_steps.mean()), float(errors.mean())
        )
        loss.deliberation_cost.fill_(self.cost)
        loss.termination_margin.fill_(self.margin)
