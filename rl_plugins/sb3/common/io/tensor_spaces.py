"""On tensors, for an export, the translations between an environment's spaces and a model's."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import is_image_space
from torch import Tensor

from rl_plugins._util.spaces import module_name
from rl_plugins.sb3.common.env.spaces import parts_of


def model_observation(observation: Any, space: spaces.Space, wanted: Any) -> Any:
    """What the wrappers of ``spaces.wrap_env`` do to an observation."""
    if (parts := parts_of(space)) is not None:
        names = {key: module_name(key) for key in parts}
        return {
            name: model_observation(observation[key], parts[key], wanted[name]) for key, name in names.items()
        }
    if is_image_space(wanted) and observation.shape[1:] != wanted.shape:
        observation = observation.permute(0, 3, 1, 2)
    if np.any(start := getattr(space, "start", 0)):
        observation = observation.long() - torch.tensor(start)
    if observation.shape[1:] not in (space.shape, wanted.shape):
        raise ValueError(f"Expected a batch of {space}, got the shape {tuple(observation.shape)}.")
    return observation.reshape(-1, *wanted.shape)


def env_action(action: Tensor, policy: BasePolicy, space: Any) -> Tensor:
    """``policy.env_actions`` and then ``spaces.original_action``."""
    if isinstance(tidy := policy.action_space, spaces.Box):
        action = action.reshape(-1, *tidy.shape)
        if policy.squash_output:
            low, high = (torch.tensor(bound).to(action) for bound in (tidy.low, tidy.high))
            action = low + 0.5 * (action + 1) * (high - low)
        action = action.reshape(-1, *space.shape)
        action = action.clamp(*(torch.tensor(bound).to(action) for bound in (space.low, space.high)))
        return action if space.dtype.kind == "f" else action.round().long()
    return action.reshape(-1, *space.shape).long() + torch.tensor(getattr(space, "start", 0))


def agent_action(action: Tensor, policy: BasePolicy, space: Any) -> Tensor:
    """The inverse of ``env_action``, for an agent with a flat Box or a Discrete action."""
    if not isinstance(tidy := policy.action_space, spaces.Box):
        return action.reshape(-1).long() - torch.tensor(getattr(space, "start", 0))
    low, high = (torch.tensor(bound).flatten().float() for bound in (tidy.low, tidy.high))
    action = action.reshape(-1, len(low)).float()
    return 2 * (action - low) / (high - low) - 1 if policy.squash_output else action
