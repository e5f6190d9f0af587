"""The logs of an algorithm that trains on advantages."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from rl_plugins._util.tensors import as_tensors, observation_tensors
from rl_plugins.functional.policy_gradient import policy_statistics
from rl_plugins.learner.gradients import optimized_parameters
from rl_plugins.sb3.common.on_policy import OnPolicy

_COMPARED_STATES = 512
# The action's independent parts at some observations, which are the given rows of the flat buffer.
PolicyParts = Callable[[Any, slice], Sequence[Distribution]]


class TrainingLog:
    """What one ``train`` did. Build it before the updates.

    SB3's figures are recorded at once, where callbacks look for them, and ours when logs are written.
    """

    def __init__(self, model: OnPolicy) -> None:
        self._parameters = optimized_parameters(model.policy.optimizer)
        with torch.no_grad():
            self._old_weights = torch.cat(list(map(Tensor.flatten, self._parameters)))

    def summarize(self, model: OnPolicy, **figures: float) -> "TrainingLog":
        buffer = model.rollout_buffer
        figures["explained_variance"] = _explained_variance(buffer.values.ravel(), buffer.returns.ravel())
        if (log_std := getattr(model.policy, "log_std", None)) is not None:
            figures["std"] = log_std.detach().exp().mean().item()
        self._figures, self._advantages = figures, buffer.advantages
        model._record("train", figures)
        model.logger.record("train/n_updates", model._n_updates, exclude="tensorboard")
        return self

    def record(self, model: OnPolicy, policy_parts: PolicyParts) -> None:
        """Where a name is both SB3's and the loss's, SB3's meaning holds."""
        advantage = {"advantage_abs": float(np.abs(self._advantages).mean())}
        model._record("train", self._figures | advantage | self._compare_policies(model, policy_parts))

    @torch.no_grad()
    def _compare_policies(self, model: OnPolicy, policy_parts: PolicyParts) -> dict[str, float]:
        """The policy before the updates against the present one, on states of the newest rollout."""
        buffer, device = model.rollout_buffer, model.device
        if not (stored := buffer.size() * model.n_envs):
            return {}
        rows = slice(0, stored, -(-stored // _COMPARED_STATES))
        flat = observation_tensors(buffer.observations, model.observation_space, (-1,), "cpu")
        picked = {key: part[rows] for key, part in flat.items()} if isinstance(flat, dict) else flat[rows]
        observations = as_tensors(picked, device)
        model.policy.set_training_mode(False)
        with _swapped(self._parameters, self._old_weights):
            old = policy_parts(observations, rows)
        if not old:
            return {}
        every = torch.ones(len(range(stored)[rows]), dtype=torch.bool, device=device)
        return policy_statistics(old, policy_parts(observations, rows), every)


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
