"""The logs of an algorithm that trains on advantages."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.distributions import Distribution

from rl_plugins.data.rollouts import Rollout
from rl_plugins.functional.policy_gradient import policy_statistics
from rl_plugins.learner.gradients import optimized_parameters

_COMPARED_STATES = 512


class TrainingLog:
    """What the updates on one rollout did. Build it before them, and call ``finish`` after them."""

    def __init__(self, optimizer: Any) -> None:
        self._parameters = optimized_parameters(optimizer)
        with torch.no_grad():
            self._old_weights = torch.cat(list(map(Tensor.flatten, self._parameters)))

    def finish(self, rollout: Rollout, **figures: float) -> dict[str, float]:
        """Keep ``figures``, and return them with the critic's explained variance."""
        values, returns, self._advantages = rollout.estimates()
        self._figures = figures | {"explained_variance": _explained_variance(values.ravel(), returns.ravel())}
        return self._figures

    @torch.no_grad()
    def figures(
        self, newest: Rollout, distributions: Callable[[TensorDictBase], Sequence[Distribution]]
    ) -> dict[str, float]:
        """Adds the costly ones: the policy before the updates against the present one, on ``newest``."""
        figures = self._figures | {"advantage_abs": float(np.abs(self._advantages).mean())}
        if (steps := newest.some_steps(_COMPARED_STATES)) is None:
            return figures
        with _swapped(self._parameters, self._old_weights):
            old = distributions(steps)
        if not old:
            return figures
        every = torch.ones(len(steps), dtype=torch.bool, device=self._old_weights.device)
        return figures | policy_statistics(old, distributions(steps), every)


def _explained_variance(values: np.ndarray, returns: np.ndarray) -> float:
    """SB3's figure. Its two calls of ``np.var`` take 2% of A2C's time."""
    spread, error = (x - x.sum() / len(x) for x in (returns, returns - values))
    return 1 - float(error @ error) / total if (total := float(spread @ spread)) else np.nan


@contextmanager
def _swapped(parameters: list[Tensor], weights: Tensor) -> Iterator[None]:
    present = [parameter.data for parameter in parameters]
    try:
        if sum(sizes := [x.numel() for x in present]) == len(weights):  # unless a layer was resized since
            for parameter, value in zip(parameters, weights.split(sizes), strict=True):
                parameter.data = value.view_as(parameter).to(parameter)
        yield
    finally:
        for parameter, value in zip(parameters, present, strict=True):
            parameter.data = value
