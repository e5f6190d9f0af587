"""An exported policy refuses a NaN or infinite observation, as ``predict`` does."""

from typing import Any

from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import Tensor, nn

from rl_plugins._util.library_code import is_library_code
from rl_plugins.modules.graph_checks import NOT_FINITE, checked


def check_custom_features(policy: nn.Module) -> None:
    """A custom extractor may give NaN a meaning, such as a missing reading, so its output is checked."""
    for extractor in _custom_extractors(policy):
        extractor.register_forward_hook(_checked_features)


def checked_observation(observation: Any, policy: nn.Module) -> Any:
    """A batch of tensors, if all that reaches a network is finite. Padding among candidates does not."""
    if isinstance(observation, dict):
        layout, parts = getattr(policy, "layout", None), {}
        for name, part in observation.items():
            if layout is not None and name == layout.candidate_key:
                is_padding = ~observation[layout.mask_key].bool().unsqueeze(-1)
                parts[name] = checked(part, part.isfinite() | is_padding, NOT_FINITE)
            else:
                parts[name] = checked_observation(part, policy)
        return parts
    if not observation.is_floating_point() or _custom_extractors(policy):
        return observation
    return checked(observation, observation.isfinite(), NOT_FINITE)


def _custom_extractors(policy: nn.Module) -> list[nn.Module]:
    return [
        x for x in policy.modules() if isinstance(x, BaseFeaturesExtractor) and not is_library_code(type(x))
    ]


def _checked_features(_extractor: nn.Module, _inputs: Any, features: Tensor) -> Tensor:
    return checked(features, features.isfinite(), NOT_FINITE)
