"""The units in which an ensemble with ``prior_scale="auto"`` works."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rl_plugins._migrations.state_dicts import upgrade_scales
from rl_plugins.functional.returns import return_size

# Larger inputs drown the biases. A network then builds a constant value from |x|, and it diverges.
_INPUT_SIZE = 0.2
_LONGEST_HORIZON = 1000
_HEADROOM = 2  # above the best possible value, for optimism, in sizes of the returns
# In a column's largest deviations so far. One that has held only noise must not explode when it first moves.
_INPUT_CLIP = 10
_NO_LIMIT = 1e38  # finite, since TorchRL's soft updates blend buffers
_LEAST_SHARE = 1e-5  # of a column's size: smaller movements are rounding errors


class _Means(nn.Module):
    """Buffers that hold means and extremes of all the rows so far."""

    count: Tensor
    low: Tensor
    high: Tensor

    def __init__(self, shape: Sequence[int] = ()) -> None:
        super().__init__()
        self.count = nn.Buffer(torch.zeros(()))
        self.low, self.high = nn.Buffer(torch.zeros(shape)), nn.Buffer(torch.zeros(shape))

    def _take_in(self, rows: Tensor) -> Tensor:
        """Returns the weight of ``rows`` in a mean."""
        low, high = rows.aminmax(dim=0)
        self.low.copy_(low.minimum(self.low) if self.count else low)
        self.high.copy_(high.maximum(self.high) if self.count else high)
        return len(rows) / self.count.add_(len(rows))


class InputScale(_Means):
    """Centres each column and divides it by its largest deviation, then fixes the root mean square.

    A standard deviation in place of the largest would blow up a column that is rarely on.
    """

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__(shape)
        self.centre, self.gain = nn.Buffer(torch.zeros(shape)), nn.Buffer(torch.ones(shape))
        self.mean_square, self.offset = nn.Buffer(torch.zeros(())), nn.Buffer(torch.zeros(()))
        self.limit = nn.Buffer(torch.tensor(_NO_LIMIT))

    def forward(self, x: Tensor) -> Tensor:
        scaled = (x.to(self.centre.dtype) - self.centre) * self.gain
        return scaled.clamp(-self.limit, self.limit) + self.offset

    def measure(self, x: Tensor) -> None:
        """Take in ``[*, *shape]``. A row that is not finite is left out."""
        rows = x.to(self.centre).reshape(-1, self.centre.numel())
        if not len(rows := rows[rows.isfinite().all(-1)].reshape(-1, *self.centre.shape)):
            return
        weight = self._take_in(rows)
        self.centre.lerp_(rows.mean(0), weight).clamp_(self.low, self.high)
        reach = torch.maximum(self.high - self.centre, self.centre - self.low)
        moves = reach > _LEAST_SHARE * self.centre.abs()
        # An observation that never changes, as a bandit's, is not left at zero, where every prior vanishes.
        self.offset.copy_(~moves.any() * _INPUT_SIZE)
        if moves.any():
            reach = reach.where(moves, reach.max())
            self.mean_square.lerp_(((rows - self.centre) / reach).square().mean(), weight)
            least = 1 / (reach.numel() * self.count)
            gain = _INPUT_SIZE * self.mean_square.maximum(least).rsqrt()
            self.gain.copy_(gain / reach)
            self.limit.copy_(gain * _INPUT_CLIP)


class Scales(_Means):
    """Normalizes what a network and its prior read, and gives the ``unit`` of their output.

    With a horizon of H steps, the unit makes the priors' root mean square 1 / √H of the returns' size.
    Nothing changes until ``EnsembleDQNLoss.calibrate`` has shown it data, or once ``is_fixed`` is set.

    Args:
        shapes: the shape of each part of a dict to normalize or, under None, of a lone tensor.
        padding: a part whose rows are real only where another part is true.
        shrinks_gaps: whether to multiply the differences between a state's actions by H^-¼. Over a long
            horizon the true ones are small beside the values, and an optimizer's jitter would hide them.
    """

    is_measuring = False

    def __init__(
        self,
        shapes: Mapping[Any, Sequence[int]],
        padding: tuple[str | None, str | None] = (None, None),
        shrinks_gaps: bool = True,
    ) -> None:
        super().__init__()
        self.keys, self.padding, self.shrinks_gaps = list(shapes), padding, shrinks_gaps
        self.inputs = nn.ModuleList(map(InputScale, shapes.values()))
        self.unit, self.is_fixed = nn.Buffer(torch.ones(())), nn.Buffer(torch.tensor(False))
        self.shrinkage, self.headroom = nn.Buffer(torch.zeros(())), nn.Buffer(torch.zeros(()))
        self.means = nn.Buffer(torch.zeros(5))  # of rewards, discounts, free and other steps, and prior²
        self._prior_square: Tensor | None = None

    def forward(self, observation: Any) -> Any:
        parts = dict(observation) if isinstance(observation, Mapping) else {None: observation}
        for key, scale in zip(self.keys, self.inputs, strict=True):
            if self.is_measuring:
                is_padded = key is not None and key == self.padding[0]
                scale.measure(parts[key][parts[self.padding[1]].bool()] if is_padded else parts[key])  # type: ignore[operator]
            parts[key] = scale(parts[key])
        return parts.get(None, parts)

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
        self.means.lerp_(torch.stack(found), self._take_in(reward.to(self.means)))
        mean_reward, mean_discount, free, other, prior_square = self.means
        horizon = 1 / (1 - mean_discount).clamp_min(1 / _LONGEST_HORIZON)
        size = return_size(self.low, self.high, mean_reward, horizon, free * other)
        self.unit.copy_(size / (horizon * prior_square.where(prior_square > 0, 1)).sqrt())
        self.shrinkage.copy_(1 - horizon**-0.25)
        self.headroom.copy_(_HEADROOM * size)
        self._prior_square = None

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        upgrade_scales(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)
