"""The units in which an ensemble with ``prior_scale="auto"`` works."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from rl_plugins._migrations.state_dicts import upgrade_pickled_scales, upgrade_scales
from rl_plugins.functional.returns import return_size
from rl_plugins.modules.units import IsImage, ObservationScale, has_three_dimensions

# Larger inputs drown the biases. A network then builds a constant value from |x|, and it diverges.
_INPUT_SIZE = 0.2
_PRIOR_SHARE = 0.2
_LONGEST_HORIZON = 1000
_HEADROOM = 2  # above the best possible value, for optimism, in sizes of the returns


class Scales(nn.Module):
    """Normalizes what a network and its prior read, and gives the ``unit`` of their output.

    The unit makes the priors' root mean square a fifth of the returns' size.
    Nothing changes until ``EnsembleDQNLoss.calibrate`` has shown it data, or once ``is_fixed`` is set.

    Args:
        space: as for ``ObservationScale``, and so are ``padding`` and ``is_image``.
        shrinks_gaps: whether to multiply the differences between a state's actions by H^-¼, for a horizon
            of H steps. Over a long one the true ones are small beside the values, and an optimizer's
            jitter would hide them.
    """

    is_measuring = False

    def __init__(
        self,
        space: spaces.Space | Mapping[Any, Sequence[int]],
        padding: tuple[str | None, str | None] = (None, None),
        shrinks_gaps: bool = True,
        is_image: IsImage = has_three_dimensions,
    ) -> None:
        super().__init__()
        self.inputs, self.shrinks_gaps = ObservationScale(space, padding, _INPUT_SIZE, is_image), shrinks_gaps
        # The true extremes of the rewards: a prize that was found once is no wild reading.
        self.count, self.low, self.high = (nn.Buffer(torch.zeros(())) for _ in range(3))
        self.unit, self.is_fixed = nn.Buffer(torch.ones(())), nn.Buffer(torch.tensor(False))
        self.shrinkage, self.headroom = nn.Buffer(torch.zeros(())), nn.Buffer(torch.zeros(()))
        self.prior_share = nn.Buffer(torch.tensor(_PRIOR_SHARE))
        self.means = nn.Buffer(torch.zeros(5))  # of rewards, discounts, free and other steps, and prior²
        self._prior_square: Tensor | None = None

    def forward(self, observation: Any) -> Any:
        if self.is_measuring:
            self.inputs.measure(observation)
        return self.inputs(observation)

    def values(self, learned: Tensor, prior: Tensor) -> Tensor:
        """Q, ``[*, actions]``, in the environment's units."""
        if self.is_measuring:
            self._prior_square = prior.square().mean()
        values = learned + prior
        if self.shrinks_gaps:
            values = values - self.shrinkage * (values - values.mean(-1, keepdim=True))
        return self.unit * values

    def measure_returns(self, reward: Tensor, discount: Tensor) -> None:
        """Take in the steps, ``[n]``, whose observations the network has just read."""
        kinds = [(discount > 0) & kind for kind in (reward == 0, reward != 0)]
        found = [x.to(self.means).mean() for x in (reward, discount, *kinds, self._prior_square)]  # type: ignore[union-attr]
        low, high = reward.to(self.means).aminmax()
        self.low.copy_(low.minimum(self.low) if self.count else low)
        self.high.copy_(high.maximum(self.high) if self.count else high)
        self.means.lerp_(torch.stack(found), len(reward) / self.count.add_(len(reward)))
        mean_reward, mean_discount, free, other, prior_square = self.means
        horizon = 1 / (1 - mean_discount).clamp_min(1 / _LONGEST_HORIZON)
        size = return_size(self.low, self.high, mean_reward, horizon, free * other)
        self.unit.copy_(self.prior_share * size / prior_square.where(prior_square > 0, 1).sqrt())
        self.shrinkage.copy_(1 - horizon**-0.25)
        self.headroom.copy_(_HEADROOM * size)
        self._prior_square = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(upgrade_pickled_scales(state, ObservationScale))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        upgrade_scales(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)
