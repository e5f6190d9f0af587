"""Translating between a TorchRL environment's entries and the spaces that a recipe's networks see."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from tensordict import NestedKey, TensorDict, TensorDictBase, unravel_key
from torch import Tensor
from torch.nn.functional import one_hot
from torchrl.data import Binary, Bounded, Categorical, MultiCategorical, MultiOneHot, OneHot, TensorSpec
from torchrl.envs import EnvBase

from rl_plugins._util.spaces import action_sizes, mask_size, module_name
from rl_plugins.functional.acting import valid_actions
from rl_plugins.modules.agents.adapter import keys_named, sibling
from rl_plugins.recipes.adapter.specs import (
    MASK_CURE,
    find_mask_key,
    inspect_env,
    observed_keys,
    require_usable_bounds,
    transforms_of,
)

# Where a policy keeps a continuous action as its agent gave it, before any scaling or clipping.
AGENT_ACTION = "unclipped_action"


class Entry:
    """One entry, and its ``space``. One-hot vectors become indices, and floats take the default dtype."""

    def __init__(self, key: NestedKey, spec: TensorSpec) -> None:
        self.key, self.shape, self.dtype = key, tuple(spec.shape), spec.dtype
        self.is_one_hot, self.space = isinstance(spec, OneHot), _space_of(key, spec)

    def read(self, data: TensorDictBase) -> Tensor:
        """The entry of ``data``, as ``[*data.shape, *space.shape]``."""
        if (value := data.get(self.key, None)) is None:
            raise KeyError(f"The data has no {self.key!r}. Its entries are {list(data.keys(True, True))}.")
        return self.decode(value, data.shape)

    def decode(self, value: Tensor, shape: Sequence[int]) -> Tensor:
        """A batch of ``shape`` of the environment's values, as values of the space."""
        if self.is_one_hot:
            parts = value.reshape(*shape, -1).split(action_sizes(self.space), -1)
            value = torch.stack([part.int().argmax(-1) for part in parts], -1)
        elif value.is_floating_point():
            value = value.to(torch.get_default_dtype())
        return value.reshape((*shape, *(self.space.shape or ())))

    def encode(self, value: Tensor, shape: Sequence[int]) -> Tensor:
        """The reverse of ``decode``."""
        if self.is_one_hot:
            parts = zip(value.reshape(*shape, -1).unbind(-1), action_sizes(self.space), strict=True)
            value = torch.cat([one_hot(part, n) for part, n in parts], -1)
        elif value.is_floating_point() and not self.dtype.is_floating_point:
            value = value.round()
        return value.reshape((*shape, *self.shape)).to(self.dtype)


class Entries:
    """Where an environment has its observation, action, reward and any mask.

    Args:
        squashes: whether the agent's continuous actions lie in [-1, 1], and are stretched over the bounds.
        mask_part: a part of the observation that is the mask. Then no other mask is read.
        left_out: entries that the networks do not read, unless ``observation_keys`` names them.
    """

    def __init__(
        self,
        env: EnvBase,
        observation_keys: Sequence[NestedKey] | None,
        squashes: bool,
        uses_masks: bool,
        mask_part: str | None,
        left_out: Sequence[str] = (),
    ) -> None:
        found = inspect_env(env, reads_masks=uses_masks and mask_part is None)
        if len(env.action_keys) != 1 or len(env.reward_keys) != 1:
            raise ValueError(
                f"A recipe trains one agent, but the environment has the actions {env.action_keys} and the "
                f"rewards {env.reward_keys}. Compose the loss and the learner yourself for several."
            )
        if (shape := env.full_reward_spec_unbatched[env.reward_key].shape).numel() != 1:
            raise ValueError(
                f"A recipe needs one reward for a step, but the reward has the shape {tuple(shape)}."
            )
        self.done_key = min(keys_named(env.done_keys, "done"), key=lambda key: len(_path(key)))
        self.terminated_key = sibling(self.done_key, "terminated")
        self.action = Entry(env.action_key, env.full_action_spec_unbatched[env.action_key])
        self.reward_key, self.mask_part, self.bounds = (
            env.reward_key,
            mask_part and module_name(mask_part),
            None,
        )
        self.mask_key = None
        if action_sizes(self.action.space):
            self.mask_key = find_mask_key(
                env, [*found.mask_keys, "action_mask"], mask_size(self.action.space)
            )
        if found.has_unread_masks and self.mask_key is None:
            raise ValueError(
                f"The Gymnasium environment gives action masks, which TorchRL drops. {MASK_CURE}"
            )
        self.squashes = squashes and isinstance(self.action.space, spaces.Box)
        if self.squashes:
            require_usable_bounds(env.full_action_spec_unbatched[env.action_key])
        if isinstance(space := self.action.space, spaces.Box):
            self.bounds = [torch.tensor(bound).flatten() for bound in (space.low, space.high)]

        specs = env.full_observation_spec_unbatched
        if observation_keys is None:
            observation_keys = observed_keys(env, found, [*left_out, *[self.mask_key] * (mask_part is None)])
        elif isinstance(observation_keys, str):
            observation_keys = [observation_keys]
        keys = [unravel_key(key) for key in observation_keys]
        if not keys or any(key not in specs.keys(True, True) for key in keys):
            raise ValueError(f"observation_keys must be some of {list(specs.keys(True, True))}, got {keys}.")
        self.parts = {part_name(key): Entry(key, specs[key]) for key in keys}
        if len(self.parts) < len(keys):
            raise ValueError(f"Two of the entries {keys} have the same name. Rename one.")
        self.is_dict = len(keys) > 1 or mask_part is not None
        if not uses_masks or mask_part is not None:
            self.mask_key = None
        self.changed_by = transforms_of(env, [*keys, self.action.key, self.reward_key])

    @property
    def observation_space(self) -> spaces.Space:
        parts = {name: entry.space for name, entry in self.parts.items()}
        return spaces.Dict(parts) if self.is_dict else next(iter(parts.values()))

    @property
    def in_keys(self) -> list[NestedKey]:
        return [*(entry.key for entry in self.parts.values()), *[self.mask_key] * (self.mask_key is not None)]

    def observation(self, data: TensorDictBase) -> Any:
        parts = {name: entry.read(data) for name, entry in self.parts.items()}
        return parts if self.is_dict else next(iter(parts.values()))

    def mask(self, data: TensorDictBase) -> Tensor | None:
        """The actions that are valid now. It raises if a state has none."""
        if self.mask_part is None and self.mask_key is None:
            return None
        if self.mask_part is None and self.mask_key not in data:
            raise KeyError(f"The data has no {self.mask_key!r}. {MASK_CURE}")
        mask = data[self.mask_key] if self.mask_part is None else self.parts[self.mask_part].read(data)
        sizes = action_sizes(self.action.space)
        return valid_actions(mask, sizes if len(sizes) > 1 else None)

    def write_action(self, data: TensorDictBase, action: Tensor) -> None:
        """Write the agent's ``action``, ``[*data.shape, ...]``, as the environment takes it."""
        if self.bounds is not None:
            data.set(AGENT_ACTION, action.reshape(*data.shape, -1))
        data.set(self.action.key, self.env_action(action, data.shape))

    def env_action(self, action: Tensor, shape: Sequence[int]) -> Tensor:
        """A batch of ``shape`` of the agent's actions, as the environment takes them."""
        if self.bounds is not None:
            action = action.reshape(*shape, -1)
            low, high = (bound.to(action) for bound in self.bounds)
            action = (low + 0.5 * (action + 1) * (high - low) if self.squashes else action).clamp(low, high)
        return self.action.encode(action, shape)

    def from_env_action(self, action: Tensor, shape: Sequence[int]) -> Tensor:
        """The reverse of ``env_action``."""
        action = self.action.decode(action, shape)
        if self.bounds is None:
            return action.long()
        action = action.reshape(*shape, -1).to(torch.get_default_dtype())
        low, high = (bound.to(action) for bound in self.bounds)
        return torch.where(high > low, 2 * (action - low) / (high - low) - 1, 0) if self.squashes else action

    def agent_action(self, data: TensorDictBase) -> Tensor:
        """The reverse of ``write_action``, which also reads what another policy wrote."""
        if self.bounds is not None and (action := data.get(AGENT_ACTION, None)) is not None:
            return action
        return self.from_env_action(data[self.action.key], data.shape)

    def transitions(self, data: TensorDictBase) -> TensorDictBase:
        """``data`` under the plain names that losses read, with observations and actions as the agent's."""
        following, flag_shape = data["next"], (*data.shape, 1)
        steps = TensorDict(
            observation=self.observation(data), action=self.agent_action(data), batch_size=data.shape
        )
        done = following[self.done_key].reshape(flag_shape)
        steps["next"] = {
            "observation": self.observation(following),
            "reward": following[self.reward_key].reshape(flag_shape).to(torch.get_default_dtype()),
            "done": done,
            "terminated": following.get(self.terminated_key, done).reshape(flag_shape),
        }
        if self.mask_key is not None:
            allowed = following[self.mask_key].bool()
            steps["action_mask"] = data[self.mask_key].bool()
            steps["next", "action_mask"] = (
                allowed | steps["next", "terminated"] | ~allowed.any(-1, keepdim=True)
            )
        return steps


def _path(key: NestedKey) -> tuple[str, ...]:
    return (key,) if isinstance(key, str) else key


def part_name(key: NestedKey) -> str:
    """As SB3 would name it. A Dict that TorchRL keeps under ``observation`` loses that prefix."""
    path = (key,) if isinstance(key, str) else key[1:] if key[0] == "observation" else key
    return module_name("_".join(path))


def _space_of(key: NestedKey, spec: TensorSpec) -> spaces.Space:
    if isinstance(spec, Binary) or (type(spec) is Categorical and spec.dtype == torch.bool):
        return spaces.MultiBinary(spec.shape[0] if spec.ndim == 1 else list(spec.shape) or 1)
    if isinstance(spec, MultiCategorical | MultiOneHot):
        return spaces.MultiDiscrete(np.ravel(torch.as_tensor(spec.nvec).tolist()))
    if isinstance(spec, Categorical | OneHot):  # TorchRL stacks parts of equal size
        shape, n = spec.shape[:-1] if isinstance(spec, OneHot) else spec.shape, int(spec.space.n)
        return spaces.Discrete(n) if shape.numel() == 1 else spaces.MultiDiscrete([n] * shape.numel())
    if not isinstance(spec.dtype, torch.dtype) or -1 in spec.shape:
        raise ValueError(f"{key!r} is no tensor of a fixed shape. Choose the entries with observation_keys.")
    shape = tuple(spec.shape) or (1,)
    dtype = torch.empty(0, dtype=None if spec.dtype.is_floating_point else spec.dtype).numpy().dtype
    if not isinstance(spec, Bounded):
        limits = np.iinfo(dtype) if dtype.kind in "iu" else None
        return spaces.Box(limits.min if limits else -np.inf, limits.max if limits else np.inf, shape, dtype)
    low, high = (x.cpu().numpy().reshape(shape).astype(dtype) for x in (spec.low, spec.high))
    return spaces.Box(low, high, dtype=dtype)
