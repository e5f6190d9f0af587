"""From arrays to the tensors and keys of a batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from tensordict import NestedKey
from torch import Tensor

CPU = torch.device("cpu")


def as_tensor(array: Any, device: Any) -> Tensor:
    """``torch.as_tensor``, in half the time where nothing has to move, and with no wait for a GPU."""
    if device == CPU:
        if type(array) is np.ndarray:
            return torch.from_numpy(array)
        if type(array) is Tensor and array.is_cpu:
            return array
    elif type(array) is np.ndarray and torch.device(device).type == "cuda":
        # Pinning copies the array, so it is free for reuse, and the host need not wait for the GPU.
        return torch.as_tensor(array).pin_memory().to(device, non_blocking=True)
    return torch.as_tensor(array, device=device)


def as_array(tensor: Tensor) -> np.ndarray:
    return tensor.numpy() if tensor.is_cpu else tensor.cpu().numpy()


def as_tensors(observation: Any, device: Any) -> Any:
    if isinstance(observation, dict):
        return {key: as_tensor(part, device) for key, part in observation.items()}
    return as_tensor(observation, device)


def observation_tensors(observation: Any, space: spaces.Space, shape: Sequence[int], device: Any) -> Any:
    """Arrays or tensors as tensors of shape ``[*shape, *space.shape]``; buffers give scalars a trailing 1."""
    if (own_shape := space.shape) is None:  # a Dict; isinstance would be slow, since that is a Mapping
        parts = space.items()  # type: ignore[attr-defined]
        return {key: observation_tensors(observation[key], part, shape, device) for key, part in parts}
    tensor, wanted = as_tensor(observation, device), (*shape, *own_shape)
    return tensor if tensor.shape == wanted else tensor.reshape(wanted)


def observation_leaves(observation: Any, *group: str) -> dict[NestedKey, Tensor]:
    """Observation tensors by their keys in a batch, under ``group``."""
    if isinstance(observation, dict):
        return {(*group, "observation", key): part for key, part in observation.items()}
    return {(*group, "observation") if group else "observation": observation}
