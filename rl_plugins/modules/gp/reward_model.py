"""A reward GP over transitions."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from rl_plugins._util.gradients import without_gradients
from rl_plugins._util.memory import require_memory
from rl_plugins.functional.bounds import reward_interval
from rl_plugins.functional.safety import safe_or_best, safe_set
from rl_plugins.functional.tensors import pick_row, require_shape
from rl_plugins.modules.gp.reward_gp import RewardGP
from rl_plugins.modules.graph_checks import NOT_FINITE, checked

_INPUTS = ("state", "state_action", "next_state")
_MOST_ONE_HOT = 4096  # one state's inputs for all actions then take 128 MiB
_MOST_INPUTS = 2**24  # numbers prepared at once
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
        candidate_dim: the size of a candidate's features, which then stand for the action that chooses it.
            An observation is a group of entries, and the state is by default all its others, side by side.
        candidate_key: the entry that holds the candidates, ``[*, n_actions, candidate_dim]``.
        action_mask_key: the entry that marks the real ones.
        **gp_kwargs: for the ``RewardGP``.
    """

    candidate_dim = 0

    def __init__(
        self,
        state_dim: int,
        n_actions: int | None = None,
        *,
        action_dim: int | None = None,
        inputs: str = "state_action",
        features: Callable[[Any], Tensor] | None = None,
        candidate_dim: int = 0,
        candidate_key: str = "candidates",
        action_mask_key: str = "action_mask",
        **gp_kwargs: Any,
    ) -> None:
        if inputs not in _INPUTS:
            raise ValueError(f"The GP's inputs must be one of {_INPUTS}, got {inputs!r}.")
        if inputs == "state_action" and (n_actions is None) == (action_dim is None):
            raise ValueError("inputs='state_action' needs either n_actions or action_dim.")
        if candidate_dim and (n_actions is None or (inputs != "state_action" and not state_dim)):
            raise ValueError(
                "Candidates need n_actions and, if nothing else is observed, 'state_action' inputs."
            )
        super().__init__()
        self.state_dim, self.n_actions, self.kind = state_dim, n_actions, inputs
        self.features, self.candidate_dim = features, candidate_dim
        self.candidate_key, self.action_mask_key = candidate_key, action_mask_key
        action_size = (candidate_dim or n_actions or action_dim or 0) if inputs == "state_action" else 0
        one_hot = 0 if n_actions is None or candidate_dim else action_size
        if one_hot > _MOST_ONE_HOT:
            raise MemoryError(
                f"A GP takes at most {_MOST_ONE_HOT} one-hot actions, got {one_hot}. Describe each action by "
                "a few features, as a candidate, or model the reward from the state alone."
            )
        self.gp = RewardGP(state_dim + action_size, **{"n_unscaled": one_hot, **gp_kwargs})

    def inputs(self, observation: Any, action: Tensor, next_observation: Any, shape: torch.Size) -> Tensor:
        """The GP's input for each of a batch of transitions of ``shape``."""
        state = self._state(next_observation if self.kind == "next_state" else observation, shape)
        if self.kind != "state_action":
            return state
        action = action.reshape(*shape, -1)
        n_actions = observation[self.action_mask_key].shape[-1] if self.candidate_dim else self.n_actions
        is_index = n_actions is not None and action.shape[-1] != n_actions
        if self.candidate_dim:
            index = action.squeeze(-1).long() if is_index else action.long().argmax(-1)
            action = pick_row(self._candidates(observation, shape), index)
        elif is_index and self.n_actions is not None:
            action = nn.functional.one_hot(action.squeeze(-1).long(), self.n_actions)
        return torch.cat([state, action.to(state)], -1)

    def require_action_bounds(self) -> int:
        """The number of actions, if the model can tell them apart before one is taken."""
        if self.kind != "state_action" or self.n_actions is None:
            raise ValueError(
                "Safe acting compares actions, so the GP needs 'state_action' inputs and n_actions."
            )
        return self.n_actions

    def action_inputs(self, observation: Any, shape: torch.Size) -> Tensor:
        """The GP's input for every action, ``[*shape, actions, inputs]``."""
        n_numbers = math.prod(shape) * self.require_action_bounds() * self.gp.input_dim
        if not torch.compiler.is_exporting() and n_numbers > _MOST_INPUTS:
            require_memory(
                6 * 8 * n_numbers, f"Judging {self.n_actions} actions in {math.prod(shape)} states"
            )
        return beside(self._state(observation, shape), self._actions(observation, shape))

    def action_bounds(self, observation: Any, beta: float, shape: torch.Size) -> tuple[Tensor, Tensor]:
        """μ ± βσ of every action's reward, each ``[*shape, actions]``."""
        state, actions = self._state(observation, shape), self._actions(observation, shape)
        state = checked(state, state.isfinite(), NOT_FINITE)
        if self.candidate_dim:
            actions = checked(actions, actions.isfinite(), NOT_FINITE)
        size = max(_MOST_INPUTS // (actions.shape[-2] * self.gp.input_dim), 1)
        if torch.compiler.is_exporting() or math.prod(shape) <= size:
            return reward_interval(*self.gp.predict(beside(state, actions)), beta)
        states, actions = state.flatten(0, -2), actions.flatten(0, -3)
        blocks = zip(states.split(size), actions.split(size), strict=True)
        mean, std = torch.cat([torch.stack(self.gp.predict(beside(*block))) for block in blocks], 1)
        return reward_interval(mean.view(*shape, -1), std.view(*shape, -1), beta)

    def allowed_actions(
        self, observation: Any, beta: float, threshold: float, shape: torch.Size, mask: Tensor | None = None
    ) -> Tensor:
        """The valid actions whose lower bound reaches ``threshold`` or, with none, that with the highest."""
        lower = self.action_bounds(observation, beta, shape)[0]
        return safe_or_best(safe_set(lower, threshold, mask), lower, mask)

    def _actions(self, observation: Any, shape: torch.Size) -> Tensor:
        n_actions = self.require_action_bounds()
        if self.candidate_dim:
            return self._candidates(observation, shape)
        return torch.eye(n_actions).expand(*shape, -1, -1)

    def _candidates(self, observation: Any, shape: torch.Size) -> Tensor:
        """With zeros for padding, which may hold anything."""
        candidates, mask = observation[self.candidate_key], observation[self.action_mask_key]
        require_shape(self.candidate_key, candidates, (*shape, mask.shape[-1], self.candidate_dim))
        return torch.where(mask.bool().unsqueeze(-1), candidates, 0)

    @without_gradients
    def _state(self, observation: Any, shape: torch.Size) -> Tensor:
        def flatten(tensor: Tensor) -> Tensor:
            return tensor.reshape(math.prod(shape), *tensor.shape[len(shape) :])

        if self.candidate_dim and self.features is None:
            own = (self.candidate_key, self.action_mask_key)
            parts = [x.unsqueeze(-1).flatten(len(shape)) for key, x in observation.items() if key not in own]
            state = torch.cat([observation[self.candidate_key].new_zeros(*shape, 0), *parts], -1)
        elif isinstance(observation, Mapping | TensorDictBase):
            if self.features is None:
                raise ValueError("A GP over a group of observations needs a feature map: pass features=.")
            entries = dict(observation.items())
            if self.candidate_dim:
                entries[self.candidate_key] = self._candidates(observation, shape)
            state = self.features({key: flatten(part) for key, part in entries.items()})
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


def beside(state: Tensor, actions: Tensor) -> Tensor:
    return torch.cat([state.unsqueeze(-2).expand(*actions.shape[:-1], -1), actions.to(state)], -1)


def looks_like_image(ndim: int, is_bytes: bool) -> bool:
    """Whether an observation of ``ndim`` dimensions is one that a GP should not be given raw."""
    return ndim >= 3 or (ndim == 2 and is_bytes)
