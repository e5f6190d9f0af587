"""Features extractors for the observations on which SB3's defaults fail."""

from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_flattened_obs_dim, is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, NatureCNN
from torch import Tensor, nn

from rl_plugins._util.spaces import has_channels_last
from rl_plugins.modules.features import is_small_grid, small_cnn


class SmallCNN(BaseFeaturesExtractor):
    """For grids of under 36 cells a side, with the channels first or last.

    A 3 × 3 convolution of 16 channels, strided ones until no side exceeds 12, and one dense layer.
    """

    def __init__(self, observation_space: spaces.Box, features_dim: int = 128) -> None:
        super().__init__(observation_space, features_dim)
        self.channels_last = has_channels_last(observation_space.shape)
        self.cnn, width = small_cnn(observation_space.shape)
        self.linear = nn.Sequential(nn.Linear(width, features_dim), nn.ReLU())

    def forward(self, observations: Tensor) -> Tensor:
        return self.linear(self.cnn(observations.permute(0, 3, 1, 2) if self.channels_last else observations))


class DictExtractor(BaseFeaturesExtractor):
    """SB3's ``CombinedExtractor``, for small images too, and for keys that cannot name a submodule."""

    def __init__(
        self, observation_space: spaces.Dict, cnn_output_dim: int = 256, normalized_image: bool = False
    ) -> None:
        networks: list[nn.Module] = []
        size = 0
        for part in observation_space.values():
            if is_image_space(part, normalized_image=normalized_image):
                options = {"features_dim": cnn_output_dim, "normalized_image": normalized_image}
                networks.append(build_extractor(NatureCNN, part, options))
                size += cnn_output_dim
            else:
                networks.append(nn.Flatten())
                size += get_flattened_obs_dim(part)
        super().__init__(observation_space, int(size))
        self.keys, self.extractors = tuple(observation_space), nn.ModuleList(networks)

    def forward(self, observations: dict[str, Tensor]) -> Tensor:
        pairs = zip(self.keys, self.extractors, strict=True)
        return torch.cat([extractor(observations[key]) for key, extractor in pairs], 1)


def build_extractor(kind: Any, space: Any, options: dict[str, Any]) -> BaseFeaturesExtractor:
    """``kind(space, **options)``, unless that is one of SB3's and cannot read ``space``."""
    if kind is NatureCNN and is_small_grid(space):
        return SmallCNN(space, **{name: x for name, x in options.items() if name != "normalized_image"})
    if kind is CombinedExtractor and isinstance(space, spaces.Dict):
        normalized, taken = options.get("normalized_image", False), nn.ModuleDict()
        for key, part in space.items():
            is_small_image = is_image_space(part, normalized_image=normalized) and is_small_grid(part)
            if is_small_image or not key or hasattr(taken, key):
                return DictExtractor(space, **options)
    return kind(space, **options)


def make_extractor(policy: Any) -> BaseFeaturesExtractor:
    """A features extractor for the policy's observations."""
    kind, options = policy.features_extractor_class, policy.features_extractor_kwargs
    return build_extractor(kind, policy.observation_space, options)
