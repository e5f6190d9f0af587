"""The scales of observations, rewards and actions, which make their units irrelevant."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from rl_plugins._migrations.state_dicts import (
    upgrade_action_scale,
    upgrade_column_scale,
    upgrade_reward_scale,
)
from rl_plugins._util.spaces import WIDEST_ACTIONS, has_channels_last
from rl_plugins.functional.outliers import MOST_WILD, WILD_DEVIATION, n_wild
from rl_plugins.functional.returns import running_returns

_EXTREMES = MOST_WILD + 1  # kept at either end of a column
_LARGEST_SCALED = 4  # no reading of the range is more spreads than this from the centre
_ROUNDING = 1e-6  # of a column's size: smaller movements are rounding errors
_LARGEST = 1e18  # its square is still finite
_LONGEST_HORIZON = 10_000
_HUGE = 1e38  # finite, since TorchRL's soft updates blend buffers
RETURN_BOUND = 5.0
IsImage = Callable[[spaces.Box], bool]


class _Moments(nn.Module):
    """Each column's mean, variance and range so far. A few wild readings have no lasting effect on them.

    The range leaves out up to seven readings at either end, and a reading counts as clipped to that range.

    Attributes:
        is_fixed: makes ``measure`` do nothing.
    """

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.count, self.is_fixed = nn.Buffer(torch.zeros(())), nn.Buffer(torch.tensor(False))
        self.centre, self.variance = nn.Buffer(torch.zeros(shape)), nn.Buffer(torch.zeros(shape))
        self.lowest = nn.Buffer(torch.full((_EXTREMES, *shape), _HUGE))
        self.highest = nn.Buffer(torch.full((_EXTREMES, *shape), -_HUGE))

    def _is_empty(self, low: Tensor, high: Tensor) -> Tensor:
        """Whether this range says nothing of the column's scale."""
        return (low == 0) & (high == 0)

    def _range(self) -> tuple[Tensor, Tensor]:
        """A column that is rarely on has nothing but its extremes, and so keeps them."""
        trimmed = n_wild(int(self.count))
        low, high = self.lowest[trimmed], self.highest[trimmed]
        is_empty = self._is_empty(low, high)
        return self.lowest[0].where(is_empty, low), self.highest[0].where(is_empty, high)

    def _take_in(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Returns ``rows`` clipped to the range, and their weight in a mean."""
        rows = rows.clamp(-_LARGEST, _LARGEST)
        self.lowest.copy_(torch.cat([self.lowest, rows]).topk(_EXTREMES, 0, largest=False).values)
        self.highest.copy_(torch.cat([self.highest, rows]).topk(_EXTREMES, 0).values)
        weight = len(rows) / self.count.add_(len(rows))
        low, high = self._range()
        rows = rows.clamp(low, high)
        # Clamping removes what is left of a wild reading that came before it could be told from the others.
        variance, mean = torch.var_mean(rows, 0, correction=0)
        before = (
            self.variance.minimum((high - low).square() / 4)
            + weight * (mean - self.centre.clamp_(low, high)) ** 2
        )
        self.variance.copy_(before.lerp(variance, weight))
        self.centre.lerp_(mean, weight)
        return rows, weight


class ColumnScale(_Moments):
    """Centres each column of ``[*, *shape]``, gives it the spread ``std``, and clips it far beyond its range.

    The spread is the standard deviation, or a quarter of the largest deviation if that is more, so a column
    that is rarely on is not blown up. One that has never moved gives 0. Before ``measure``, nothing changes.

    Args:
        std: the default is about that of a reading between -1 and 1. With 1, VariBAD adapted worse.
        size: in its place, the root mean square of the whole result. A column that moves for the first time
            then shows at once, and a constant input is not left at 0. An ensemble's priors need both.
    """

    def __init__(self, shape: Sequence[int], size: float | None = None, std: float = 0.5) -> None:
        super().__init__(shape)
        self.size, self.std = size, std
        self.gain, self.limit = nn.Buffer(torch.ones(shape)), nn.Buffer(torch.full(tuple(shape), _HUGE))
        self.offset = nn.Buffer(torch.zeros(()))

    def forward(self, x: Tensor) -> Tensor:
        scaled = (x.to(self.centre.dtype) - self.centre) * self.gain
        return scaled.clamp(-self.limit, self.limit) + self.offset

    @torch.no_grad()
    def measure(self, x: Tensor) -> None:
        """Take in new readings, each once. A row that is not finite is left out."""
        rows = x.to(self.centre).reshape(-1, self.centre.numel())
        if self.is_fixed or not len(rows := rows[rows.isfinite().all(-1)].reshape(-1, *self.centre.shape)):
            return
        self._take_in(rows)
        low, high = self._range()
        moves, reach = ~self._is_empty(low, high), torch.maximum(high - self.centre, self.centre - low)
        spread = self.variance.sqrt().maximum(reach / _LARGEST_SCALED)
        gain = torch.where(moves, 1 / spread, 0)
        limit = torch.where(moves, WILD_DEVIATION * reach * gain, _LARGEST_SCALED)
        factor: Any = self.std
        if self.size is not None:
            self.offset.copy_(~moves.any() * self.size)
            square = (self.variance.sqrt() * gain).square().mean()
            factor = self.size * square.rsqrt() if square else self.size / _LARGEST_SCALED
            first_move = (_ROUNDING**0.5 * self.centre.abs()).clamp_min(_HUGE**-0.5)
            gain = gain.where(moves, 1 / first_move)
        self.gain.copy_(factor * gain)
        self.limit.copy_(factor * limit)

    def damp(self, factor: Tensor) -> None:
        """Multiply the result by ``factor``, until the next ``measure``."""
        for buffer in (self.gain, self.limit):
            buffer.mul_(factor.to(buffer))

    def hide_until_measured(self, hidden: bool = True) -> None:
        """Give 0 for any input until ``measure``, so that not even the first actions depend on the units."""
        if not (self.count or self.is_fixed):
            self.gain.fill_(not hidden)

    def leave_alone(self) -> None:
        """Change nothing from now on, unless this has been measured or is to give a ``size``."""
        if not self.count and self.size is None:
            self.gain.fill_(1)
            self.is_fixed.fill_(True)

    def _is_empty(self, low: Tensor, high: Tensor) -> Tensor:
        return high - low <= _ROUNDING * high.abs()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        upgrade_column_scale(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)


class _ChannelsFirstScale(ColumnScale):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.movedim(-3, -1)).movedim(-1, -3)

    def measure(self, x: Tensor) -> None:
        super().measure(x.movedim(-3, -1))


def has_three_dimensions(box: spaces.Box) -> bool:
    return len(box.shape) == 3


class ObservationScale(nn.ModuleList):
    """A ``ColumnScale`` for an observation, or for each part of a dict. Other parts pass through.

    Recipes but the four drop-ins measure each one in their networks, so your own may start with one.

    Args:
        space: each entry of a ``Box`` is a column. An image's channels are its columns, but one of integers
            or in [0, 1] is left alone. Or the shape of each part to scale, under None for a lone tensor.
        padding: a part whose rows share one scale, and are real only where another part is true.
        size: as for ``ColumnScale``.
        is_image: which Boxes are read as images. By default, those of three dimensions.

    Examples:
        >>> scale = ObservationScale(spaces.Box(0, 5000, (2,)))
        >>> scale.measure(torch.tensor([[20.0, 1000.0], [22.0, 3000.0]]))
        >>> scale(torch.tensor([23.0, 1000.0]))
        tensor([ 1.0000, -0.5000])
    """

    def __init__(
        self,
        space: spaces.Space | Mapping[Any, Sequence[int]],
        padding: tuple[str | None, str | None] = (None, None),
        size: float | None = None,
        is_image: IsImage = has_three_dimensions,
    ) -> None:
        if isinstance(space, spaces.Space):
            scales = _scales_for(space, padding, size, is_image)
        else:
            scales = {key: ColumnScale(shape, size) for key, shape in space.items()}
        super().__init__(scales.values())
        self.keys, self.padding, self.size = tuple(scales), padding, size

    def forward(self, observation: Any) -> Any:
        parts = dict(observation) if isinstance(observation, Mapping) else {None: observation}
        for key, scale in zip(self.keys, self, strict=True):
            parts[key] = scale(parts[key])
        return parts.get(None, parts)

    def measure(self, observation: Any) -> None:
        """Take in new observations, each once."""
        scale: Any
        for key, scale in zip(self.keys, self, strict=True):
            part = observation if key is None else observation[key]
            is_padded = key is not None and key == self.padding[0]
            scale.measure(part[observation[self.padding[1]].bool()] if is_padded else part)


def _scales_for(
    space: spaces.Space, padding: tuple[str | None, str | None], size: float | None, is_image: IsImage
) -> dict[Any, ColumnScale]:
    """Vectors, the padded part, and then images: the order in which files hold them."""
    parts: dict[Any, Any] = dict(space.items()) if isinstance(space, spaces.Dict) else {None: space}
    padded = {key: parts.pop(key) for key in padding if key is not None and key in parts}.get(padding[0])  # type: ignore[arg-type]
    boxes = {key: part for key, part in parts.items() if isinstance(part, spaces.Box)}
    scales = {key: ColumnScale(box.shape, size) for key, box in boxes.items() if not is_image(box)}
    if padded is not None:
        scales[padding[0]] = ColumnScale(padded.shape[-1:], size)
    for key, box in boxes.items():
        if key not in scales and box.dtype.kind == "f" and ((box.low != 0) | (box.high != 1)).any():  # type: ignore[union-attr]
            is_last = has_channels_last(box.shape)
            scales[key] = (
                ColumnScale(box.shape[2:], size) if is_last else _ChannelsFirstScale(box.shape[:1], size)
            )
    return scales


class RewardScale(_Moments):
    """What to divide rewards by. They are not shifted, which would change what ending an episode is worth.

    Each is 1 until ``measure`` has seen a reward other than 0.

    Attributes:
        typical: E r² / E |r|, the size of the rewards that make up most of a return, however rare they are.
        rms: the rewards' root mean square.
        for_returns: the standard deviation of discounted returns, or more if that is needed to keep the
            largest so far within ±5.
        is_normalized: says that the rewards come scaled already, which keeps ``typical`` at 1.
    """

    def __init__(self) -> None:
        super().__init__(())
        self.typical, self.rms, self.for_returns = (nn.Buffer(torch.ones(())) for _ in range(3))
        self.mean_size, self.last_return = nn.Buffer(torch.zeros(())), nn.Buffer(torch.zeros(()))
        self.returns, self.is_normalized = _Moments(()), nn.Buffer(torch.tensor(False))

    @torch.no_grad()
    def measure(self, rewards: Tensor, terminated: Tensor, gamma: float, in_order: bool = True) -> None:
        """Take in new steps, each once. A return runs on past a time limit, as Q does.

        Steps that are not ``in_order`` count as lasting for ever. A reward that is not finite is left out.
        """
        rewards, terminated = rewards.to(self.centre).flatten(), terminated.flatten().bool()
        rewards, terminated = rewards[finite := rewards.isfinite()], terminated[finite]
        if self.is_fixed or not len(rewards):
            return
        rewards, weight = self._take_in(rewards)
        low, high = self._range()
        largest, horizon = torch.maximum(-low, high), 1 / max(1 - gamma, 1 / _LONGEST_HORIZON)
        self.mean_size.clamp_(max=largest).lerp_(rewards.abs().mean(), weight)
        if in_order:
            returns = running_returns(rewards, terminated, gamma, self.last_return)
            self.last_return.copy_(returns[-1].where(~terminated[-1], 0))
        else:
            returns = rewards.where(terminated, horizon * rewards)
        self.returns._take_in(returns)
        if square := self.variance + self.centre.square():
            extreme = torch.maximum(-self.returns.lowest[0], self.returns.highest[0])
            bound = extreme.minimum(horizon * largest) / RETURN_BOUND
            self.typical.copy_((square / self.mean_size).minimum(largest).where(~self.is_normalized, 1))
            self.rms.copy_(square.sqrt())
            self.for_returns.copy_(self.returns.variance.sqrt().clamp(bound, RETURN_BOUND * bound))

    def reset(self) -> None:
        """Forget all steps."""
        self.load_state_dict(type(self)().state_dict())

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        upgrade_reward_scale(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)


class ActionScale(nn.Module):
    """Between a continuous action and [-1, 1]. A component without finite bounds keeps its own units."""

    def __init__(self, low: Any, high: Any) -> None:
        super().__init__()
        low, high = (torch.as_tensor(bound, device="cpu").flatten().double() for bound in (low, high))
        is_bounded, dtype = (low < high) & (high - low <= WIDEST_ACTIONS), torch.get_default_dtype()
        self.centre = nn.Buffer(torch.where(is_bounded, (low + high) / 2, 0).to(dtype))
        self.radius = nn.Buffer(torch.where(is_bounded, (high - low) / 2, 1).to(dtype))

    def forward(self, action: Tensor) -> Tensor:
        """``action`` in [-1, 1]."""
        return (action - self.centre) / self.radius

    def stretched(self, mean: Tensor, std: Tensor) -> tuple[Tensor, Tensor]:
        """A Gaussian over [-1, 1], as one over the action."""
        return self.centre + self.radius * mean, self.radius * std

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        upgrade_action_scale(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)


def forget_readings(networks: nn.Module) -> None:
    """For a copy that only acts, and may be shared: its scales keep extreme readings only to measure more."""
    for part in networks.modules():
        if isinstance(part, _Moments):
            part.lowest.zero_()
            part.highest.zero_()
