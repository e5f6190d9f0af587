"""The steps that an on-policy algorithm trains on, and the ways of cutting them into minibatches."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from tensordict import TensorDictBase

from rl_plugins._util.batch import FlatBatch, as_tensordict


class Estimates(NamedTuple):
    """One number for each step of a rollout."""

    values: np.ndarray
    returns: np.ndarray
    advantages: np.ndarray


class Rollout:
    """Steps under the names that losses read. A host with a buffer of its own overrides these methods."""

    def __init__(self, steps: FlatBatch) -> None:
        self._steps = steps

    def steps(self) -> FlatBatch:
        """All of them, ``[time, env]``."""
        return self._steps._replace(leaves=dict(self._steps.leaves))

    @property
    def has_advantages(self) -> bool:
        return "advantage" in self._steps.leaves

    def with_advantages(self, steps: TensorDictBase) -> "Rollout":
        """The rollout to train on, given this one's ``steps`` to which a loss has added advantages."""
        return Rollout(FlatBatch.of(steps.exclude("next")))

    def estimates(self) -> Estimates:
        keys = ("state_value", "value_target", "advantage")
        return Estimates(*(self._steps.leaves[key].numpy(force=True) for key in keys))

    def shuffled(self, size: int | None) -> Iterator[FlatBatch]:
        """One epoch in minibatches of ``size`` steps, or in one. The order is the one that SB3 would draw."""
        leaves, (n_steps, n_envs), _ = self.steps()
        order = torch.from_numpy(np.random.permutation(n_steps * n_envs)).to(leaves["is_init"].device)
        for rows in order.split(size or len(order)):
            time, env = rows % n_steps, rows // n_steps
            yield FlatBatch({key: leaf[time, env] for key, leaf in leaves.items()}, (len(rows),))

    def some_steps(self, most: int) -> TensorDictBase | None:
        """Up to ``most`` evenly spaced steps, or None while there are none."""
        steps = as_tensordict(self.steps()._replace(names=None))
        return steps.reshape(-1)[:: -(-steps.numel() // most)] if steps.numel() else None


def sequences(rollout: FlatBatch, size: int | None, length: int) -> Iterator[FlatBatch]:
    """One epoch over a ``[time, env]`` rollout, in minibatches ``[time, sequence]`` of ``size`` steps.

    They are made of runs of ``length`` steps, cut at new places in each epoch. Their entry ``continues``
    marks each step that follows the one above it within an episode.
    """
    n_steps, n_envs = rollout.shape
    total = n_steps * n_envs
    size = size or total
    length = min(length, size, n_steps)
    order = torch.arange(total).roll(int(torch.randint(length, ())) if length < n_steps else 0)
    runs = order.split(length)
    order = torch.cat([runs[i] for i in torch.randperm(len(runs)).tolist()])
    for chosen in order.to(rollout.leaves["is_init"].device).split(size):
        n = len(chosen)
        rows = chosen.reshape(-1, next(k for k in range(min(length, n), n + 1) if n % k == 0)).T.contiguous()
        time, env = rows % n_steps, rows // n_steps
        leaves = {key: leaf[time, env] for key, leaf in rollout.leaves.items()}
        leaves["continues"] = (rows == rows.roll(1, 0) + 1) & (time > 0) & ~leaves["is_init"]
        yield FlatBatch(leaves, tuple(rows.shape))
