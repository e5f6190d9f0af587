"""Readers of a Gymnasium ``info``, for entries where TorchRL's own would put 0 in place of a missing one."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Binary, Composite, TensorSpec, Unbounded
from torchrl.envs.gym_like import BaseInfoDictReader

from rl_plugins._util.internals import gymnasium_env
from rl_plugins._util.spaces import mask_size


class _EntryReader(BaseInfoDictReader):
    """Writes one entry of ``info``, as ``spec`` describes it."""

    def __init__(self, key: str, spec: TensorSpec) -> None:
        self.key, self.spec = key, spec

    @property
    def info_spec(self) -> Composite:
        return Composite({self.key: self.spec}, shape=self.spec.shape)

    def _write(self, step: TensorDictBase, values: list[Any]) -> TensorDictBase:
        # Where an episode of a vector environment ends, TorchRL copies its own "final" entry over this one.
        dtype = step.get(("final", self.key), self.spec).dtype
        entry = torch.as_tensor(np.array(values, np.float64)).to(dtype)
        return step.set(self.key, entry.reshape(self.spec.shape))

    def _values(self, info: dict[str, Any], step: TensorDictBase) -> list[Any]:
        """Each environment's value, or None. A vector environment's last step has it in ``final_info``."""
        if not step.batch_size:
            return [info.get(self.key)]
        n = step.batch_size[0]
        has_ended = info.get("_final_info", np.zeros(n, bool))
        sources = [info["final_info"] if ended else info for ended in has_ended]
        is_given = [source.get(f"_{self.key}", [self.key in source] * n) for source in sources]
        return [sources[env][self.key][env] if is_given[env][env] else None for env in range(n)]


class CostReader(_EntryReader):
    """Reads each step's cost from ``info``, and raises if a step has none. A reset need not have one.

    Args:
        key: the cost's name, in ``info`` and in the data.
        spec: by default one float. A vector environment needs ``Unbounded(env.batch_size)``.

    Examples:
        >>> from torchrl.envs import GymEnv
        >>> env = GymEnv("CartPole-v1").set_info_dict_reader(CostReader())
        >>> env.rollout(1)
        Traceback (most recent call last):
        KeyError: "Every step needs a cost, but a step's info has no 'cost', only []."
    """

    def __init__(self, key: str = "cost", spec: TensorSpec | None = None) -> None:
        super().__init__(key, Unbounded(()) if spec is None else spec)

    def __call__(self, info_dict: dict[str, Any], tensordict: TensorDictBase) -> TensorDictBase:
        if "reward" not in tensordict:  # a reset
            return tensordict.set(self.key, self.spec.zero())
        costs = self._values(info_dict, tensordict)
        if any(cost is None for cost in costs):
            raise KeyError(
                f"Every step needs a cost, but a step's info has no {self.key!r}, "
                f"only {sorted(str(name) for name in info_dict if name != self.key)}."
            )
        cost = self._write(tensordict, costs)[self.key]
        # See may_be_filled_in.
        return tensordict.set(self.key, torch.where(cost == 0, cost.new_tensor(-0.0), cost))


class RewardObservedReader(_EntryReader):
    """Reads from ``info`` whether a step's reward was observed. As in SB3, it was unless ``info`` denies it.

    Args:
        key: the flag's name, in ``info`` and in the data.
        spec: by default one boolean. A vector environment needs one of the shape ``env.batch_size``.
    """

    def __init__(self, key: str = "reward_observed", spec: TensorSpec | None = None) -> None:
        super().__init__(key, Binary(shape=(), dtype=torch.bool) if spec is None else spec)

    def __call__(self, info_dict: dict[str, Any], tensordict: TensorDictBase) -> TensorDictBase:
        return self._write(
            tensordict, [flag is None or bool(flag) for flag in self._values(info_dict, tensordict)]
        )


class ActionMaskReader(_EntryReader):
    """Writes ``action_mask``, from the Gymnasium environment's ``action_masks()`` or else from ``info``.

    Args:
        env: the ``GymWrapper`` or ``GymEnv`` that is to have this reader. It must hold a single environment.

    Examples:
        >>> from torchrl.envs import GymEnv
        >>> env = GymEnv("Taxi-v4")
        >>> env.set_info_dict_reader(ActionMaskReader(env)).reset()["action_mask"].shape
        torch.Size([6])
    """

    def __init__(self, env: Any) -> None:
        if env.batch_size:
            raise ValueError(
                "ActionMaskReader reads one environment. Batch several by SerialEnv or ParallelEnv."
            )
        self.env = gymnasium_env(env)
        super().__init__("action_mask", Binary(mask_size(self.env.action_space), dtype=torch.bool))

    @property
    def info_spec(self) -> Composite:
        return Composite({self.key: self.spec})

    def __call__(self, info_dict: dict[str, Any], tensordict: TensorDictBase) -> TensorDictBase:
        method = mask_method(self.env)
        if (mask := info_dict.get(self.key) if method is None else method()) is None:
            raise KeyError("The environment has no action_masks(), and this info has no 'action_mask'.")
        flags = np.concatenate([np.ravel(x) for x in mask]) if isinstance(mask, tuple) else np.ravel(mask)
        if flags.shape != self.spec.shape or not np.isin(flags, (0, 1)).all():
            raise ValueError(f"An action mask needs {self.spec.shape[0]} entries of 0 or 1, got {flags}.")
        return tensordict.set(self.key, torch.from_numpy(flags.astype(bool)))


def mask_method(env: Any) -> Callable[[], Any] | None:
    """A Gymnasium environment's ``action_masks``, which is sb3-contrib's convention."""
    found = env.get_wrapper_attr("action_masks") if env.has_wrapper_attr("action_masks") else None
    return found if callable(found) else None


def may_be_filled_in(costs: Tensor) -> bool:
    """Whether all ``costs`` are the 0 that TorchRL puts in place of a missing entry.

    A ``CostReader`` writes a true 0 as -0.0, which is the same number, and keeps its sign in every collector.
    """
    return not (costs.any() or costs.signbit().any())
