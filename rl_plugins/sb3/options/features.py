"""Features of small images whose pixels are symbols."""

from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import Tensor

from rl_plugins._migrations.state_dicts import upgrade_image_features
from rl_plugins.modules.features import is_small_grid
from rl_plugins.sb3.common.policy import Features, scale_for


class LogScaleFeatures(Features):
    """Reads small images as log(1 + x) / 2. Divided by 255, MiniGrid's codes of 0 to 10 all look alike."""

    def __init__(
        self, space: spaces.Space, extractor: BaseFeaturesExtractor, keys: list[Any], is_on: bool, scale: Any
    ) -> None:
        super().__init__(space, extractor, True, scale)
        self.keys = tuple(keys)
        self.uses_log_scale = torch.nn.Buffer(torch.tensor(is_on))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        upgrade_image_features(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def forward(self, observation: Any) -> Tensor:
        if not isinstance(observation, dict):
            return super().forward(self._scaled(observation))
        return super().forward(observation | {key: self._scaled(observation[key]) for key in self.keys})

    def _scaled(self, image: Tensor) -> Tensor:
        image = image.float()
        return torch.where(self.uses_log_scale, image.log1p() * (255 / 2), image)  # SB3 divides by 255 next


def make_features(space: spaces.Space, extractor: Any, policy: Any) -> Features:
    """The log scale is for ``policy``'s default extractor. One that was chosen gets SB3's preprocessing."""
    parts: Any = space.spaces if isinstance(space, spaces.Dict) else {None: space}
    keys = [key for key, part in parts.items() if is_image_space(part) and is_small_grid(part)]
    scale = scale_for(policy, space)
    if keys and policy.normalize_images:
        return LogScaleFeatures(
            space, extractor, keys, policy.features_extractor_class is policy.default_extractor, scale
        )
    return Features(space, extractor, policy.normalize_images, scale)
