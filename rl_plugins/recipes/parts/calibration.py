"""Showing stored steps to an ensemble with ``prior_scale="auto"``, which follows their scale."""

import torch
from gymnasium import spaces
from torch import nn

from rl_plugins._util.batch import as_tensordict
from rl_plugins.data.transitions import Transitions, single_steps
from rl_plugins.modules.values.scales import Scales
from rl_plugins.objectives import EnsembleDQNLoss

_MOST_UNMEASURED_STEPS = 256
_NUMBERS_AT_ONCE = 2**20


class Calibration:
    """Measures each stored step once, for ``q_net``'s ``scales``. A network may have none."""

    def __init__(self, q_net: nn.Module) -> None:
        self.q_net = q_net
        self.scales = next((part for part in q_net.modules() if isinstance(part, Scales)), None)

    @property
    def has_measured(self) -> bool:
        return self.scales is not None and bool(self.scales.count)

    def adopt(self, replay: Transitions) -> None:
        """Measure a buffer anew if it has rewards that these scales cannot have seen."""
        if self.scales is not None and replay.normalizer is None:
            index = replay.newest_steps(replay.size())
            measured = replay.rewards[index][: max(len(index[0]) - replay.n_unmeasured * replay.n_envs, 0)]
            if (measured > float(self.scales.high)).any():
                replay.n_unmeasured = replay.size()

    def is_due(self, replay: Transitions) -> bool:
        """Whether an eighth of the buffer is new, or 256 steps. New weights have measured nothing."""
        if self.scales is None:
            return False
        if not self.scales.count:
            return True
        least = min(_MOST_UNMEASURED_STEPS, replay.size() * replay.n_envs / 8)
        return replay.n_unmeasured * replay.n_envs >= least

    def measure(self, replay: Transitions, loss: EnsembleDQNLoss) -> None:
        """Take in the new steps. The mean reward stands in for one that was not observed."""
        if (scales := self.scales) is None:
            return
        rows, envs = replay.newest_steps(replay.n_unmeasured if scales.count else replay.size())
        size = max(_NUMBERS_AT_ONCE // max(spaces.flatdim(replay.observation_space), 256), 1)
        for start in range(0, len(rows), size):
            draw = single_steps(rows[start : start + size], envs[start : start + size])
            batch = as_tensordict(replay.batch_at(draw))
            rewards = batch["next", "reward"]
            observed = torch.from_numpy(replay.reward_observed[draw.first]).to(rewards.device)
            mean = rewards[observed].mean() if observed.any() else scales.means[0]
            batch["next", "reward"] = torch.where(observed[:, None], rewards, mean)
            loss.calibrate(batch)
        replay.n_unmeasured = 0

    def hold(self) -> None:
        """Keep the present units for good."""
        if self.scales is not None:
            self.scales.is_fixed.fill_(True)
