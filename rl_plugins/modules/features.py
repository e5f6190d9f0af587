"""From an observation of any space to a vector, and the heads that read that vector."""

from collections.abc import Sequence
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from rl_plugins._util.spaces import action_sizes, has_channels_last
from rl_plugins.modules.units import ObservationScale

_NATURE_MINIMUM = 36
_LONGEST_FLATTENED_SIDE = 12
_LOG_STD_RANGE = (-20, 2)


def channels_first(shape: Sequence[int]) -> tuple[int, ...]:
    return (shape[2], *shape[:2]) if has_channels_last(shape) else tuple(shape)


def is_small_grid(space: spaces.Space) -> bool:
    """Whether ``space`` is an image that is too small for the CNN of Mnih et al. (2015)."""
    if not isinstance(space, spaces.Box) or len(shape := space.shape) != 3:
        return False
    return max(min(shape[1:]), min(channels_first(shape)[1:])) < _NATURE_MINIMUM


def small_cnn(shape: Sequence[int]) -> tuple[nn.Sequential, int]:
    """A 3 × 3 convolution of 16 channels, then strided ones until no side exceeds 12; and its size."""
    channels, *sides = channels_first(shape)
    padding = int(min(sides) < 3)
    layers: list[nn.Module] = [nn.Conv2d(channels, 16, 3, padding=padding), nn.ReLU()]
    channels, sides = 16, [side - 2 + 2 * padding for side in sides]
    while max(sides) > _LONGEST_FLATTENED_SIDE:
        layers += [nn.Conv2d(channels, 32, 3, stride=2, padding=1), nn.ReLU()]
        channels, sides = 32, [(side + 1) // 2 for side in sides]
    return nn.Sequential(*layers, nn.Flatten()), channels * sides[0] * sides[1]


def nature_cnn(shape: Sequence[int]) -> tuple[nn.Sequential, int]:
    """The convolutions of Mnih et al. (2015), and their output's size."""
    channels, *sides = channels_first(shape)
    layers: list[nn.Module] = []
    for width, kernel, stride in ((32, 8, 4), (64, 4, 2), (64, 3, 1)):
        layers += [nn.Conv2d(channels, width, kernel, stride), nn.ReLU()]
        channels, sides = width, [(side - kernel) // stride + 1 for side in sides]
    return nn.Sequential(*layers, nn.Flatten()), channels * sides[0] * sides[1]


class _Vector(nn.Module):
    """Numbers as they are, and indices as one-hot vectors."""

    def __init__(self, space: spaces.Space) -> None:
        super().__init__()
        self.sizes = () if isinstance(space, spaces.MultiBinary) else action_sizes(space)
        self.size = spaces.flatdim(space)

    def forward(self, observation: Tensor) -> Tensor:
        if not self.sizes:
            return observation.reshape(-1, self.size).to(torch.get_default_dtype())
        parts = zip(observation.reshape(-1, len(self.sizes)).long().unbind(-1), self.sizes, strict=True)
        return torch.cat([nn.functional.one_hot(x, n) for x, n in parts], -1).to(torch.get_default_dtype())


class _Image(nn.Module):
    """A CNN and one dense layer. Bytes are divided by 255."""

    def __init__(self, space: spaces.Box, size: int | None, log_scale: bool) -> None:
        super().__init__()
        is_small, self.channels_last = is_small_grid(space), has_channels_last(space.shape)
        self.size, self.scale = size or (128 if is_small else 512), 255.0 if space.dtype == "uint8" else 1.0
        self.log_scale = log_scale and is_small and space.dtype == "uint8"
        self.cnn, width = (small_cnn if is_small else nature_cnn)(space.shape)
        self.linear = nn.Sequential(nn.Linear(width, self.size), nn.ReLU())

    def forward(self, image: Tensor) -> Tensor:
        image = image.reshape(-1, *image.shape[-3:]).to(torch.get_default_dtype())
        image = image.log1p() / 2 if self.log_scale else image / self.scale
        return self.linear(self.cnn(image.permute(0, 3, 1, 2) if self.channels_last else image))


class ObservationFeatures(nn.Module):
    """Maps observations, with any leading dimensions, to ``[*, size]``, as SB3's default extractors do.

    A Box of three dimensions is an image, with its channels first or last. The parts of a Dict are joined.

    Args:
        log_scale: read small images of bytes as log(1 + x) / 2. Divided by 255, MiniGrid's codes look alike.
        scaled: whether an ``ObservationScale`` comes first.

    Attributes:
        size: the number of features.
        is_image: whether the whole observation is one image.
    """

    def __init__(self, space: spaces.Space, log_scale: bool = False, scaled: bool = False) -> None:
        super().__init__()
        self.scale = ObservationScale(space) if scaled else None
        is_dict = isinstance(space, spaces.Dict)
        parts: Any = dict(space.spaces) if isinstance(space, spaces.Dict) else {None: space}
        readers = [
            _Image(x, 256 if is_dict else None, log_scale)
            if isinstance(x, spaces.Box) and len(x.shape) == 3
            else _Vector(x)
            for x in parts.values()
        ]
        self.names, self.readers = tuple(parts), nn.ModuleList(readers)
        self.ndim = len(next(iter(parts.values())).shape)
        self.size, self.is_image = (
            sum(x.size for x in readers),
            not is_dict and isinstance(readers[0], _Image),
        )

    def forward(self, observation: Any) -> Tensor:
        if self.scale is not None:
            observation = self.scale(observation)
        parts = [observation if name is None else observation[name] for name in self.names]
        features = [read(part) for read, part in zip(self.readers, parts, strict=True)]
        joined = features[0] if len(features) == 1 else torch.cat(features, -1)
        return joined.reshape(*parts[0].shape[: parts[0].ndim - self.ndim], self.size)


class Head(nn.Module):
    """``layers`` on an observation's features, joined to any other inputs."""

    def __init__(self, features: nn.Module, layers: nn.Module) -> None:
        super().__init__()
        self.features, self.layers = features, layers

    def forward(self, observation: Any, *others: Tensor) -> Any:
        return self.layers(torch.cat([self.features(observation), *others], -1))


class GaussianHead(Head):
    """A ``Head`` whose outputs are a Gaussian's mean and then its log σ. It returns the mean and σ."""

    def forward(self, observation: Any, *others: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = super().forward(observation, *others).chunk(2, -1)
        return mean, log_std.clamp(*_LOG_STD_RANGE).exp()
