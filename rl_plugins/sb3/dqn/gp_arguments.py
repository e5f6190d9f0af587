"""What a model's GPs see of its observations."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector.utils import create_empty_array
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor

from rl_plugins.modules.q_layout import ObservationLayout
from rl_plugins.modules.reward_model import RAW_IMAGE_ERROR, looks_like_image
from rl_plugins.sb3.common.extractors import build_extractor
from rl_plugins.sb3.common.policy import Features
from rl_plugins.sb3.dqn.ensemble_policies import SAFE_RULES
from rl_plugins.sb3.dqn.gp_feeding import raw_tensors


def gp_arguments(model: Any) -> tuple[int, dict[str, Any]]:
    """The size of a state, and the keyword arguments of a ``RewardModel``."""
    # A safe agent repeats a mistake until the GP has heard of it.
    options: dict[str, Any] = {"update_interval": 8 if model.act in SAFE_RULES else 32, **model.gp_kwargs}
    space, key = model.observation_space, model._candidate_key
    if key is not None and model._reads_candidates:
        layout = ObservationLayout(space, int(model.action_space.n), model._mask_key, key)
        options |= {
            "candidate_dim": layout.candidate_dim,
            "candidate_key": key,
            "action_mask_key": model._mask_key,
        }
        space = layout.context_space
    if space is None and model.gp_features is None:
        return 0, options
    features = model.gp_features or _flattener(space)
    if model.gp_features is None and isinstance(space, spaces.Box):  # the model flattens it faster
        return spaces.flatdim(space), options
    with torch.no_grad():
        example = features(raw_tensors(model, create_empty_array(model.observation_space), (1,)))
    if not isinstance(example, torch.Tensor) or example.ndim != 2:
        raise ValueError("gp_features must map a batch of observations to a tensor [batch, features].")
    return example.shape[1], {**options, "features": features}


def _flattener(space: Any) -> Features:
    parts = list(space.values()) if isinstance(space, spaces.Dict) else [space]
    if any(looks_like_image(len(part.shape or ()), part.dtype == np.uint8) for part in parts):
        raise ValueError(RAW_IMAGE_ERROR)
    kind = CombinedExtractor if isinstance(space, spaces.Dict) else FlattenExtractor
    return Features(space, build_extractor(kind, space, {}), False)
