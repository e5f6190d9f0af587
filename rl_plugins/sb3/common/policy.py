"""An agent as an SB3 policy, and the parts that policies share."""

import os
from contextlib import nullcontext
from typing import Any, Self

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import is_image_space, preprocess_obs
from stable_baselines3.common.torch_layers import (
    BaseFeaturesExtractor,
    CombinedExtractor,
    FlattenExtractor,
    NatureCNN,
)
from stable_baselines3.common.utils import get_device
from tensordict import TensorDict
from torch import Tensor, nn

from rl_plugins._migrations import names
from rl_plugins._migrations.state_dicts import keep_what_a_partial_load_lacks, without_part
from rl_plugins._util.files import atomic_write
from rl_plugins._util.observations import count_observations
from rl_plugins._util.tensors import observation_tensors
from rl_plugins.learner.graph.internals import set_mode as set_mode
from rl_plugins.modules import Agent, ObservationScale
from rl_plugins.modules.units import IsImage, has_three_dimensions
from rl_plugins.sb3.common.env.masks import action_space_for, as_mask, mask_in, valid_mask
from rl_plugins.sb3.common.extractors import SmallCNN, make_extractor

Observation = np.ndarray | dict[str, np.ndarray]
State = tuple[np.ndarray, ...]


class SavablePolicy(BasePolicy):
    """SB3's ``save`` and ``load`` of a policy alone, with this package's writer and its moved classes."""

    def save(self, path: Any) -> None:
        """As in SB3. If this fails or is cut short, a file that was at ``path`` is still whole."""
        file: Any
        with atomic_write(path) if isinstance(path, str | os.PathLike) else nullcontext(path) as file:
            super().save(file)

    @classmethod
    def load(cls, path: Any, device: torch.device | str = "auto") -> Self:
        """As in SB3. The file holds pickles, so it must be trusted."""
        device = get_device(device)
        saved = torch.load(path, device, pickle_module=names, weights_only=False)
        policy = cls(**saved["data"])
        policy.load_state_dict(saved["state_dict"])
        return policy.to(device)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        keep_what_a_partial_load_lacks(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)


class AgentPolicy(SavablePolicy):
    """A policy that acts through ``agent``. The ``state`` of ``predict`` is the agent's, as arrays."""

    action_mask_key: str | None = None
    action_mask = mask_in
    make_features_extractor = make_extractor

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls._predict is not AgentPolicy._predict:
            raise TypeError(
                f"{cls.__name__} overrides _predict, but this policy keeps a state and never acts through "
                "that method. Override the property `agent` instead."
            )

    @property
    def agent(self) -> Agent:
        """The agent on this policy's present networks and settings."""
        raise NotImplementedError

    def env_actions(self, actions: np.ndarray) -> np.ndarray:
        """A batch of the agent's actions, as the environment takes them."""
        space = self.action_space
        if self.squash_output and isinstance(space, spaces.Box):
            actions = self.unscale_action(actions.reshape(-1, *space.shape))
        return clip_actions(actions, space)

    def predict(
        self,
        observation: Observation,
        state: State | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[np.ndarray, State]:
        """The action, and the ``state`` to pass in at the next step. ``state=None`` starts an episode."""
        return predict(self, self.agent, observation, state, episode_start, deterministic, action_masks)

    @torch.no_grad()
    def observe(
        self,
        state: State | None,
        observation: Observation,
        action: Any,
        reward: Any,
        next_observation: Observation,
    ) -> State | None:
        """The ``state`` after a transition, or after one in each environment."""
        if not (agent := self.agent).observes:
            return state
        self.set_training_mode(False)
        before, after = (self.obs_to_tensor(each)[0] for each in (observation, next_observation))
        n, space = count_observations(before), self.action_space
        if np.size(reward) != n or np.size(action) != n * np.prod(space.shape or 1):
            raise ValueError(
                f"Got {n} observations, actions of shape {np.shape(action)} and {np.size(reward)} rewards."
            )
        if not np.isfinite(np.asarray(reward, float)).all():
            raise ValueError(f"The reward is not finite: {reward}.")
        action = np.reshape(action, (n, *(space.shape or ())))
        if isinstance(space, spaces.Box):
            action = self.scale_action(action) if self.squash_output else action
            action = action.reshape(n, -1).astype(np.float32)
        following = {"observation": after, "reward": np.reshape(reward, (n, 1)).astype(np.float32)}
        step = TensorDict({"observation": before, "action": action, "next": following}, [n], self.device)
        return tuple(part.cpu().numpy() for part in agent.observe(self._read_state(agent, state, n), step))

    def _read_state(self, agent: Agent, state: State | None, n: int) -> tuple[Tensor, ...]:
        """A state of one row serves every observation."""
        initial = agent.initial_state(n, device=self.device)
        if state is None:
            return initial
        sizes, row_sizes = [np.size(part) for part in state], [part[0].numel() for part in initial]
        if sizes not in (row_sizes, [n * size for size in row_sizes]):
            raise ValueError(
                f"There are {n} observations, so the state must be arrays of shapes "
                f"{[tuple(part.shape) for part in initial]}, as predict() and any adapt() return it. "
                f"Got {[np.shape(part) for part in state]}."
            )
        self._check_state(state)
        return tuple(
            like.copy_(torch.tensor(np.reshape(part, (-1, *like.shape[1:]))))
            for part, like in zip(state, initial, strict=True)
        )

    def _check_state(self, state: State) -> None:
        """Raise if the values in a user's ``state`` cannot be right."""

    def _predict(self, observation: Any, deterministic: bool = False) -> Tensor:
        """The action at an episode's first step."""
        agent, n, device = self.agent, count_observations(observation), self.device
        state, is_first = (
            agent.initial_state(n, device=device),
            torch.ones(n, dtype=torch.bool, device=device),
        )
        return agent.act(observation, state, is_first, deterministic, self.action_mask(observation)).action

    def forward(self, observation: Any, deterministic: bool = False) -> Tensor:
        return self._predict(observation, deterministic)


@torch.no_grad()
def predict(
    policy: Any,
    agent: Agent,
    observation: Observation,
    state: State | None,
    episode_start: np.ndarray | None,
    deterministic: bool,
    action_masks: Any,
) -> tuple[np.ndarray, Any]:
    """``agent`` behind SB3's ``predict``. Only an ``AgentPolicy``'s may have a state."""
    if isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], dict):
        raise ValueError("predict() got the (observation, info) pair of env.reset(); pass the observation.")
    if policy.training:
        policy.set_training_mode(False)
    tensors, vectorized = policy.obs_to_tensor(observation)
    n, is_ours = count_observations(tensors), isinstance(policy, AgentPolicy)
    starts = np.zeros(n, bool) if episode_start is None else np.asarray(episode_start, bool).reshape(-1)
    if len(starts) != n and (starts.any() or len(starts) != 1):
        raise ValueError(f"There are {n} observations and {len(starts)} episode_start flags.")
    is_first = torch.as_tensor(np.resize(starts, n) | (state is None), device=policy.device)
    mask = mask_for(policy, tensors, action_masks)
    carried = policy._read_state(agent, state, n) if is_ours else ()
    action, carried, _ = agent.act(tensors, carried, is_first, deterministic, mask)
    actions = policy.env_actions(action.cpu().numpy()) if is_ours else action.cpu().numpy()
    following = tuple(part.cpu().numpy() for part in carried) if is_ours else state
    return actions if vectorized else actions.squeeze(0), following


def mask_for(policy: Any, tensors: Any, action_masks: Any) -> Tensor | None:
    """The actions that both a batch of observations and ``predict``'s ``action_masks`` allow."""
    mask = policy.action_mask(tensors) if hasattr(policy, "action_mask") else None
    if action_masks is None:
        return mask
    space = action_space_for(mask, policy.action_space)
    given = as_mask(action_masks, space, count_observations(tensors)).to(policy.device)
    return given if mask is None else valid_mask(mask & given, space)


def require_indices(state: np.ndarray, n: int) -> None:
    if np.min(state) < 0 or np.max(state) >= n:
        raise ValueError(f"The state must hold indices below {n}, got {state}.")


class Features(nn.Module):
    """SB3's preprocessing and a features extractor, over any number of batch dimensions.

    Without an extractor, a Discrete observation passes through as an index.
    """

    def __init__(
        self,
        space: spaces.Space,
        extractor: BaseFeaturesExtractor | None,
        normalize_images: bool,
        scale: ObservationScale | None = None,
    ) -> None:
        super().__init__()
        self.space, self.scale = space, scale
        self.extractor = extractor
        self.normalize_images = normalize_images
        self.size = spaces.flatdim(space) if extractor is None else extractor.features_dim

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(without_part(state, "scale"))

    def forward(self, observation: Any) -> Tensor:
        if self.extractor is None:
            return observation.reshape(observation.shape[0])
        if self.scale is not None:
            observation = self.scale(observation)
        space, sample = self.space, observation
        if isinstance(space, spaces.Dict):
            key, space = next(iter(space.items()))
            sample = observation[key]
        batch = sample.shape[: sample.ndim - len(space.shape or ())]
        flat = observation_tensors(observation, self.space, (-1,), None)
        return self.extractor(preprocess_obs(flat, self.space, self.normalize_images)).reshape(*batch, -1)


def images_of(policy: Any) -> IsImage | None:
    """Which Boxes the policy reads as images. None for a user's extractor, which may count on the units."""
    if policy.features_extractor_class in (FlattenExtractor, CombinedExtractor):
        return is_image_space
    return has_three_dimensions if policy.features_extractor_class in (NatureCNN, SmallCNN) else None


def scale_for(
    policy: Any, space: spaces.Space, padding: tuple[str | None, str | None] = (None, None)
) -> ObservationScale | None:
    return (
        None if (is_image := images_of(policy)) is None else ObservationScale(space, padding, None, is_image)
    )


def clip_actions(actions: np.ndarray, space: spaces.Space) -> np.ndarray:
    """A batch of actions as the environment takes them: for a Box, in its shape and within its bounds."""
    if isinstance(space, spaces.Box):
        return np.clip(actions.reshape(-1, *space.shape), space.low, space.high)
    return actions
