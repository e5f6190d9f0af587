"""Learning alike in any units: the scales in an algorithm's networks follow the steps that it collects."""

from collections.abc import Iterator
from typing import Any

import torch
from gymnasium import spaces
from tensordict import TensorDictBase
from torch import Tensor

from rl_plugins._util.batch import FlatBatch, as_tensordict
from rl_plugins.data.transitions import Draw, Transitions, single_steps
from rl_plugins.modules.scales import ColumnScale, ObservationScale, RewardScale
from rl_plugins.objectives.base.networks import plain

_MOST_UNMEASURED_STEPS = 256
_NUMBERS_AT_ONCE = 2**20


class Units:
    """Measures each step once, for every ``ObservationScale`` and the ``reward_units`` of ``networks``.

    The scales are buffers of the networks, and so are saved, exported and sent to workers with the weights.
    """

    def __init__(self, networks: Any, gamma: float) -> None:
        self.networks, self.gamma = networks, gamma
        self.rewards: RewardScale = networks.reward_units

    def measure(self, steps: TensorDictBase) -> None:
        """Take in new ``steps``, whose last dimension is time."""
        for scale in self.networks.modules():
            if isinstance(scale, ObservationScale):
                scale.measure(plain(steps["observation"]))
        self.rewards.measure(steps["next", "reward"], steps["next", "terminated"], self.gamma)

    def follow(self, replay: Any) -> None:
        """Measure a replay buffer's new steps, if that is due. A first reward makes it due at once."""
        if (rewards := self.rewards).is_fixed:
            return
        is_new = not rewards.count
        if not isinstance(replay, Transitions):  # a user's buffer gives nothing but samples
            if is_new or rewards.count + _MOST_UNMEASURED_STEPS <= replay.n_stored():
                self.measure(as_tensordict(replay.batch_at(replay.draw(_MOST_UNMEASURED_STEPS, 1.0))))
        elif (
            is_new
            or is_due(replay)
            or (not rewards.mean_size and replay.rewards[replay.newest_steps(replay.n_unmeasured)].any())
        ):
            for _, steps in unmeasured(replay, is_new):
                self.measure(steps)


def hide_until_measured(networks: Any) -> None:
    """Before training collects anything: what is not measured yet must not steer the first actions."""
    for scale in networks.modules():
        if isinstance(scale, ColumnScale):
            scale.hide_until_measured()


def is_due(replay: Transitions) -> bool:
    """Whether an eighth of the buffer is new, or 256 steps."""
    least = min(_MOST_UNMEASURED_STEPS, replay.size() * replay.n_envs / 8)
    return replay.n_unmeasured * replay.n_envs >= least


def unmeasured(replay: Transitions, everything: bool) -> Iterator[tuple[Draw, TensorDictBase]]:
    """The new steps, or all, in batches of bounded size, and one environment after another."""
    newest = replay.newest_steps(replay.size() if everything else replay.n_unmeasured)
    rows, envs = (index.reshape(-1, replay.n_envs).T.ravel() for index in newest)
    size = max(_NUMBERS_AT_ONCE // max(spaces.flatdim(replay.observation_space), 256), 1)
    for start in range(0, len(rows), size):
        draw = single_steps(rows[start : start + size], envs[start : start + size])
        yield draw, as_tensordict(replay.batch_at(draw))
    replay.n_unmeasured = 0


def with_rewards_over(unit: Tensor, batch: FlatBatch) -> FlatBatch:
    """``batch``, with its rewards divided by ``unit``."""
    rewards = batch.leaves["next", "reward"]
    return batch._replace(leaves=batch.leaves | {("next", "reward"): torch.div(rewards, unit)})
