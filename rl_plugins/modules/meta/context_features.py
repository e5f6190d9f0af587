"""From transitions to the rows that a task's encoder reads."""

from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase, unravel_key
from torch import Tensor, nn
from torch.nn.functional import one_hot

from rl_plugins._migrations.state_dicts import without_part
from rl_plugins.functional.tensors import require_shape
from rl_plugins.modules.moments import RunningMoments


class ContextFeatures(nn.Module):
    """One row for each transition of a TensorDict: s, a, r and, with ``next_observation``, s' - s.

    Args:
        next_observation: needed where tasks differ in their dynamics. The difference shows a small change
            of state more plainly than s' itself.
        n_actions: given this, actions are indices and are one-hot encoded.
        observation_encoder: maps an observation to a vector. It trains with the context encoder.
        action_encoder: maps a continuous action to a vector of the same width, as ``ActionScale`` does.
        standardize_reward: whether r is in standard deviations from the mean of those that the loss has seen.
    """

    def __init__(
        self,
        next_observation: bool = False,
        *,
        n_actions: int | None = None,
        observation_encoder: nn.Module | None = None,
        action_encoder: nn.Module | None = None,
        standardize_reward: bool = False,
        observation_key: NestedKey = "observation",
        action_key: NestedKey = "action",
        reward_key: NestedKey = "reward",
    ) -> None:
        super().__init__()
        self.n_actions, self.action_encoder = n_actions, action_encoder
        self.observation_encoder = observation_encoder or nn.Identity()
        if standardize_reward:
            self.reward_moments = RunningMoments()
        keys = [observation_key, action_key, ("next", reward_key)]
        self.in_keys = [unravel_key(key) for key in keys + [("next", observation_key)] * next_observation]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(without_part(state, "action_encoder"))

    def track(self, transitions: TensorDictBase, mask: Tensor | None = None) -> None:
        """Take in the rewards of a training batch."""
        if hasattr(self, "reward_moments"):
            self.reward_moments.track(transitions[self.in_keys[2]], mask)

    def forward(self, transitions: TensorDictBase) -> Tensor:
        observation, action, reward, *following = (transitions[key] for key in self.in_keys)
        state = self.observation_encoder(observation)
        shape = state.shape[:-1]
        if self.n_actions is not None:
            require_shape(self.in_keys[1], action, shape, (*shape, 1))
            action = one_hot(action.reshape(shape).long(), self.n_actions)
        elif action.shape[:-1] != shape:
            raise ValueError(
                f"{self.in_keys[1]!r} has shape {tuple(action.shape)}; expected {tuple(shape)} and a width. "
                "For action indices, give ContextFeatures n_actions."
            )
        elif self.action_encoder is not None:
            action = self.action_encoder(action)
        require_shape(self.in_keys[2], reward, (*shape, 1), shape)
        if hasattr(self, "reward_moments"):
            reward = self.reward_moments.standardized(reward)
        changes = [self.observation_encoder(each) - state for each in following]
        return torch.cat([state, action, reward.reshape(*shape, 1), *changes], -1)
