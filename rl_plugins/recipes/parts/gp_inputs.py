"""What a recipe's GPs see of its observations: the environment's own values, whatever the networks see."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector.utils import create_empty_array
from torch import Tensor

from rl_plugins._util.tensors import CPU, as_tensor, observation_tensors
from rl_plugins.data.transitions import Transitions
from rl_plugins.modules import RewardModel
from rl_plugins.modules.features import ObservationFeatures
from rl_plugins.modules.gp.reward_model import RAW_IMAGE_ERROR, looks_like_image
from rl_plugins.modules.values.q_layout import ObservationLayout
from rl_plugins.recipes.base.run import Problem


def gp_arguments(
    space: spaces.Space, layout: ObservationLayout | None, features: Callable[[Any], Tensor] | None
) -> tuple[int, dict[str, Any]]:
    """The size of a state, and the keyword arguments that tell a ``RewardModel`` how to read it.

    Args:
        layout: given if a candidate's features stand for the action that chooses it.
    """
    options: dict[str, Any] = {}
    context: spaces.Space | None = space
    if layout is not None:
        keys = {"candidate_key": layout.candidate_key, "action_mask_key": layout.mask_key}
        options, context = {"candidate_dim": layout.candidate_dim, **keys}, layout.context_space
    if features is None:
        if context is None:
            return 0, options
        parts: Any = list(context.values()) if isinstance(context, spaces.Dict) else [context]
        if any(looks_like_image(len(part.shape), part.dtype == np.uint8) for part in parts):
            raise ValueError(RAW_IMAGE_ERROR)
        if isinstance(context, spaces.Box):  # the model flattens it faster
            return spaces.flatdim(context), options
        features = ObservationFeatures(context)
    with torch.no_grad():
        example = features(observation_tensors(create_empty_array(space), space, (1,), CPU))
    if not isinstance(example, Tensor) or example.ndim != 2:
        raise ValueError("gp_features must map a batch of observations to a tensor [batch, features].")
    return example.shape[1], {**options, "features": features}


class GPInputs:
    """Reads observations and stored steps as tensors on ``device``, where the GPs are."""

    def __init__(self, problem: Problem, layout: ObservationLayout, gp: Any) -> None:
        self.problem, self.layout, self.gp = problem, layout, gp

    @property
    def device(self) -> torch.device:
        return self.gp.inducing.device

    def tensor(self, array: Any) -> Tensor:
        return as_tensor(array, self.device)

    def observations(self, observations: Any, shape: Sequence[int]) -> Any:
        space = self.layout.space_for(observations, self.problem.observation_space)
        return observation_tensors(observations, space, shape, self.device)

    def observations_at(
        self, replay: Transitions, rows: np.ndarray, envs: np.ndarray, following: bool
    ) -> Any:
        return self.observations(replay.observations_at(rows, envs, following), rows.shape)

    def inputs_at(
        self, model: RewardModel, replay: Transitions, rows: np.ndarray, envs: np.ndarray
    ) -> Tensor:
        """The inputs of ``model``'s GP for some stored steps."""
        state = self.observations_at(replay, rows, envs, model.kind == "next_state")
        return model.inputs(state, self.tensor(replay.actions[rows, envs]), state, torch.Size(rows.shape))

    def next_mask(self, replay: Any, following: Any, rows: np.ndarray, envs: np.ndarray) -> Tensor | None:
        """The valid actions where some stored steps led. A terminal state may have none."""
        if self.problem.has_masks and "next_action_masks" in replay.columns:
            return self.tensor(replay.next_action_masks[rows, envs])
        return None if self.layout.mask_key is None else following[self.layout.mask_key].bool()
