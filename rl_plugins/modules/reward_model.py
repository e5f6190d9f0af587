"""A reward GP over transitions."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from rl_plugins.functional.bounds import reward_interval
from rl_plugins.modules.reward_gp import RewardGP

_INPUTS = ("state", "state_action", "next_state")
RAW_IMAGE_ERROR = (
    "A GP cannot model rewards from raw images. Pass a feature map that turns a batch of observations into "
    "a few numbers each: features= for a RewardModel, gp_features= for GPBoundedDQN."
)


class RewardModel(nn.Module):
    """Says what a ``RewardGP``, ``self.gp``, sees of a transition.

    Args:
        state_dim: the size of an observation, or of its features.
        n_actions: the number of discrete actions, which the GP sees one-hot.
        action_dim: instead, the size of a continuous action.
        inputs: ``"state"``, ``"state_action"`` or ``"next_state"``.
        features: maps a batch of observations to ``[batch, state_dim]``. It must not change over time.
        **gp_kwargs: for the ``RewardGP``.
    """

    def __init__(
        self,
        state_dim: int,
        n_actions: int | None = None,
        *,
        action_dim: int | None = None,
        inputs: str = "state_action",
        features: Callable[[Any], Tensor] | None = None,
        **gp_kwargs: Any,
    ) -> None:
        if inputs not in _INPUTS:
            raise ValueError(f"The GP's inputs must be one of {_INPUTS}, got {inputs!r}.")
        if inputs == "state_action" and (n_actions is None) == (action_dim is None):
            raise ValueError("inputs='state_action' needs either n_actions or action_dim.")
        super().__init__()
        self.state_dim, self.n_actions, self.kind = state_dim, n_actions, inputs
        self.features = features
        action_size = (n_actions or action_dim or 0) if inputs == "state_action" else 0
        one_hot = {} if n_actions is None else {"n_unscaled": action_size}
        self.gp = RewardGP(state_dim + action_size, **{**one_hot, **gp_kwargs})

    def inputs(self, observation: Any, action: Tensor, next_observation: Any, shape: torch.Size) -> Tensor:
        """The GP's input for each of a batch of transitions of ``shape``."""
        state = self._state(next_observation if self.kind == "next_state" else observation, shape)
        if self.kind != "state_action":
            return state
        action = action.reshape(*shape, -1)
        if self.n_actions is not None and action.shape[-1] != self.n_actions:
            action = nn.functional.one_hot(action.squeeze(-1).long(), self.n_actions)
        return torch.cat([state, action.to(state)], -1)

    def require_action_bounds(self) -> int:
        """The number of actions, if the model can tell them apart before one is taken."""
        if self.kind != "state_action" or self.n_actions is None:
            raise ValueError(
                "Safe acting compares actions, so the GP needs 'state_action' inputs and n_actions."
            )
        return self.n_actions

    def action_bounds(self, observation: Any, beta: float, shape: torch.Size) -> tuple[Tensor, Tensor]:
        """μ ± βσ of every action's reward, each ``[*shape, actions]``."""
        n_actions = self.require_action_bounds()
        state = self._state(observation, shape).unsqueeze(-2).expand(*shape, n_actions, -1)
        actions = torch.eye(n_actions).to(state).expand(*shape, -1, -1)
        return reward_interval(*self.gp.predict(torch.cat([state, actions], -1)), beta)

    @torch.no_grad()
    def _state(self, observation: Any, shape: torch.Size) -> Tensor:
        def flatten(tensor: Tensor) -> Tensor:
            return tensor.reshape(math.prod(shape), *tensor.shape[len(shape) :])

        if isinstance(observation, Mapping | TensorDictBase):
            if self.features is None:
                raise ValueError("A GP over a group of observations needs a feature map: pass features=.")
            state = self.features({key: flatten(part) for key, part in observation.items()})
        elif self.features is not None:
            state = self.features(flatten(observation))
        elif looks_like_image(observation.ndim - len(shape), observation.dtype == torch.uint8):
            raise ValueError(RAW_IMAGE_ERROR)
        else:
            state = observation
        if state.numel() != math.prod(shape) * self.state_dim:
            raise ValueError(
                f"The GP expects {self.state_dim} numbers for each of {tuple(shape)} states, "
                f"got shape {tuple(state.shape)}."
            )
        return (state if state.is_floating_point() else state.float()).reshape(*shape, self.state_dim)


def looks_like_image(ndim: int, is_bytes: bool) -> bool:
    """Whether an observation of ``ndim`` dimensions is one that a GP should not be given raw."""
    return ndim >= 3 or (ndim == 2 and is_bytes)
