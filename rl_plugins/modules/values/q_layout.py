"""From an observation, which may hold a mask and candidates, to action values."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rl_plugins._migrations.state_dicts import without_part
from rl_plugins.functional.acting import valid_actions
from rl_plugins.modules.values.q_networks import CandidateScorer


class ObservationLayout:
    """Which parts of a Dict observation are the action mask and the candidates, and what is left."""

    def __init__(
        self, space: spaces.Space, n_actions: int, mask_key: str | None, candidate_key: str | None
    ) -> None:
        self.mask_key, self.candidate_key = mask_key, candidate_key
        self.context_space: spaces.Space | None = space
        self.candidate_dim, self.n_outputs = 0, n_actions if candidate_key is None else 1
        if mask_key is None:
            if candidate_key is not None:
                raise ValueError("candidate_key needs action_mask_key, which marks the real candidates.")
            return
        parts = dict(space.items()) if isinstance(space, spaces.Dict) else {}
        for key, ndim in ((mask_key, 1), (candidate_key, 2)):
            if key is None:
                continue
            if key not in parts:
                raise ValueError(f"{key!r} must be a key of a Dict observation; the space is {space}.")
            shape = parts.pop(key).shape or ()
            if len(shape) != ndim or shape[0] != n_actions:
                expected = f"({n_actions},)" if ndim == 1 else f"({n_actions}, features)"
                raise ValueError(
                    f"{key!r} has shape {shape}; with {n_actions} actions it must be {expected}."
                )
            self.candidate_dim = shape[1] if ndim == 2 else 0
        if not parts and candidate_key is None:
            raise ValueError(f"The observation holds nothing but the mask {mask_key!r}.")
        self.context_space = spaces.Dict(parts) if parts else None

    def space_for(self, observation: Any, space: Any) -> spaces.Space:
        """``space``, with as many candidates as ``observation`` has."""
        key, mask_key = self.candidate_key, self.mask_key
        if key is None or not isinstance(observation, dict) or not {key, mask_key} <= observation.keys():
            return space
        shape, mask_shape = np.shape(observation[key]), np.shape(observation[mask_key])
        if not mask_shape or shape != (*mask_shape, self.candidate_dim):
            raise ValueError(
                f"{key!r} has shape {tuple(shape)} and {mask_key!r} {tuple(mask_shape)}; each entry of the "
                f"mask needs a row of {self.candidate_dim} features."
            )
        if shape[-2:] == space[key].shape:
            return space
        slate = {key: spaces.Box(-np.inf, np.inf, shape[-2:]), mask_key: spaces.MultiBinary(shape[-2])}
        return spaces.Dict(list({**space.spaces, **slate}.items()))

    def mask(self, observation: Any) -> Tensor | None:
        """The valid actions. Raises if a state has none."""
        return None if self.mask_key is None else valid_actions(torch.as_tensor(observation[self.mask_key]))


class QNetwork(nn.Module):
    """Any ``features``, which have a ``size``, and a head that rates all actions or each candidate.

    Any ``scale`` comes first.
    """

    def __init__(
        self,
        layout: ObservationLayout,
        features: Any,
        make_head: Callable[[int], nn.Module],
        scale: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.layout, self.scale = layout, scale
        self.features = features
        head = make_head(layout.candidate_dim + (0 if features is None else features.size))
        self.head = head if layout.candidate_key is None else CandidateScorer(head)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(without_part(state, "scale"))

    def forward(self, observation: Any) -> Tensor:
        layout, observation = self.layout, observation if self.scale is None else self.scale(observation)
        features = None if self.features is None else self.features(observation)
        if layout.candidate_key is None:
            return self.head(features)
        return self.head(observation[layout.candidate_key].float(), observation[layout.mask_key], features)
