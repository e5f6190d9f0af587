"""Between SB3's observations and networks and TorchRL's TensorDicts."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModule
from torch import Tensor, nn

Observation = np.ndarray | dict[str, np.ndarray]
_CPU = torch.device("cpu")


def as_tensor(array: Any, device: Any) -> Tensor:
    """``torch.as_tensor``, in half the time where nothing has to move."""
    if device == _CPU:
        if type(array) is np.ndarray:
            return torch.from_numpy(array)
        if type(array) is Tensor and array.is_cpu:
            return array
    return torch.as_tensor(array, device=device)


def observation_tensors(observation: Any, space: spaces.Space, shape: Sequence[int], device: Any) -> Any:
    """Arrays or tensors as tensors of shape ``[*shape, *space.shape]``; buffers give scalars a trailing 1."""
    if isinstance(space, spaces.Dict):
        return {
            key: observation_tensors(observation[key], part, shape, device) for key, part in space.items()
        }
    tensor, wanted = as_tensor(observation, device), (*shape, *(space.shape or ()))
    return tensor if tensor.shape == wanted else tensor.reshape(wanted)


def observation_leaves(observation: Any, *group: str) -> dict[NestedKey, Tensor]:
    """Observation tensors by their keys in a batch, under ``group``."""
    if isinstance(observation, dict):
        return {(*group, "observation", key): part for key, part in observation.items()}
    return {(*group, "observation") if group else "observation": observation}


class Features(nn.Module):
    """SB3's preprocessing and a features extractor, over any number of batch dimensions.

    Without an extractor, a Discrete observation passes through as an index.
    """

    def __init__(
        self, space: spaces.Space, extractor: BaseFeaturesExtractor | None, normalize_images: bool
    ) -> None:
        super().__init__()
        self.space = space
        self.extractor = extractor
        self.normalize_images = normalize_images
        self.size = spaces.flatdim(space) if extractor is None else extractor.features_dim

    def forward(self, observation: Any) -> Tensor:
        if self.extractor is None:
            return observation.reshape(len(observation))
        space, sample = self.space, observation
        if isinstance(space, spaces.Dict):
            key, space = next(iter(space.items()))
            sample = observation[key]
        batch = sample.shape[: sample.ndim - len(space.shape or ())]
        flat = observation_tensors(observation, self.space, (batch.numel(),), None)
        return self.extractor(preprocess_obs(flat, self.space, self.normalize_images)).reshape(*batch, -1)


def plain_observation(observation: Any) -> Any:
    """A Dict observation as the dict that SB3's networks take, if it came as a TensorDict."""
    return dict(observation.items()) if isinstance(observation, TensorDictBase) else observation


class PlainInputs(nn.Module):
    """``network`` on a ``plain_observation`` and any further inputs."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, observation: Any, *others: Any) -> Any:
        return self.compute(plain_observation(observation), *others)

    def compute(self, *inputs: Any) -> Any:
        return self.network(*inputs)


def as_tensordict_module(network: nn.Module, out_keys: Sequence[str]) -> TensorDictModule:
    """``network``, reading ``observation``: a tensor, or a group of them for a Dict space."""
    return TensorDictModule(PlainInputs(network), ["observation"], list(out_keys))


def share_memory(target_network: nn.Module, target_params: TensorDictBase) -> None:
    """Make the loss's target parameters views of the policy's target network."""
    tensors = chain(
        target_network.named_parameters(remove_duplicate=False),
        target_network.named_buffers(remove_duplicate=False),
    )
    for name, tensor in tensors:
        target_params.get(("module", "network", *name.split("."))).data = tensor.data


def fast_adam(
    optimizer_class: type[torch.optim.Optimizer], kwargs: Mapping[str, Any] | None
) -> dict[str, Any]:
    """Optimizer arguments that select Adam's fused kernel, unless the user chose an implementation."""
    kwargs = dict(kwargs or {})
    if optimizer_class in (torch.optim.Adam, torch.optim.AdamW) and "foreach" not in kwargs:
        kwargs.setdefault("fused", True)
    return kwargs


class StatefulPolicy(BasePolicy):
    """A policy whose ``predict`` carries one index per environment through an episode, in ``state``."""

    n_states: int

    def act(self, observation: Any, state: Tensor, is_first: Tensor, deterministic: bool) -> Sequence[Tensor]:
        """The actions and the new state, for a batch of observation tensors."""
        raise NotImplementedError

    def predict(
        self,
        observation: Observation,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        """The action, and the ``state`` to pass in at the next step. ``state=None`` starts an episode."""
        if isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], dict):
            raise ValueError(
                "predict() got the (observation, info) pair of env.reset(); pass the observation."
            )
        if self.training:
            self.set_training_mode(False)
        tensors, vectorized = self.obs_to_tensor(observation)
        n = count_observations(tensors)
        carried = np.zeros(n, np.int64) if state is None else np.asarray(state[0]).reshape(-1)
        starts = np.zeros(n, bool) if episode_start is None else np.asarray(episode_start, bool).reshape(-1)
        if len(carried) != n or len(starts) != n:
            raise ValueError(
                f"There are {n} observations, {len(carried)} states and {len(starts)} episode_start flags."
            )
        if carried.min() < 0 or carried.max() >= self.n_states:
            raise ValueError(f"The state must hold indices below {self.n_states}, got {carried}.")
        with torch.no_grad():
            action, following, *_ = self.act(
                tensors,
                torch.as_tensor(carried, dtype=torch.long, device=self.device),
                torch.as_tensor(starts | (state is None), device=self.device),
                deterministic,
            )
        actions = clip_actions(action.cpu().numpy(), self.action_space)
        return actions if vectorized else actions.squeeze(0), (following.cpu().numpy(),)

    def _predict(self, observation: Any, deterministic: bool = False) -> Tensor:
        """The action at an episode's first step."""
        state = torch.zeros(count_observations(observation), dtype=torch.long, device=self.device)
        return self.act(observation, state, state == 0, deterministic)[0]

    def forward(self, observation: Any, deterministic: bool = False) -> Tensor:
        return self._predict(observation, deterministic)


def clip_actions(actions: np.ndarray, space: spaces.Space) -> np.ndarray:
    """A batch of actions as the environment takes them: for a Box, in its shape and within its bounds."""
    if isinstance(space, spaces.Box):
        return np.clip(actions.reshape(-1, *space.shape), space.low, space.high)
    return actions


def count_observations(observation: Any) -> int:
    return len(next(iter(observation.values())) if isinstance(observation, dict) else observation)
