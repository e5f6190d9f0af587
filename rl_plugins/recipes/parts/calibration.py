"""Showing stored steps to an ensemble with ``prior_scale="auto"``, which follows their scale."""

from torch import nn

from rl_plugins.data.transitions import Transitions
from rl_plugins.modules.values.scales import Scales
from rl_plugins.objectives import EnsembleDQNLoss
from rl_plugins.recipes.parts.units import Units, is_due, unmeasured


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
        """New weights have measured nothing."""
        return self.scales is not None and (not self.scales.count or is_due(replay, self._has_rewards))

    @property
    def _has_rewards(self) -> bool:
        return self.scales is not None and bool(self.scales.high - self.scales.low or self.scales.high)

    def measure(self, replay: Transitions, loss: EnsembleDQNLoss, units: Units) -> None:
        """Take in the new steps, also for any scale in a user's features."""
        if (scales := self.scales) is not None:
            for steps in unmeasured(replay, not scales.count, scales.means[0]):
                units.measure(steps)
                loss.calibrate(steps)

    def hold(self) -> None:
        """Keep the present units for good."""
        if self.scales is not None:
            self.scales.is_fixed.fill_(True)
