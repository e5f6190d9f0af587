"""What the acting modules share."""

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torchrl.data import Bounded, Categorical, OneHot, TensorSpec, Unbounded
from torchrl.envs import ExplorationType, TensorDictPrimer, exploration_type

from rl_plugins.functional.acting import require_valid_action
from rl_plugins.functional.tensors import require_shape


def is_exploring() -> bool:
    """Whether to act at random, by the same rule as TorchRL's ``EGreedyModule``."""
    return exploration_type() in (ExplorationType.RANDOM, None)


def sibling(key: NestedKey, name: str) -> NestedKey:
    """``name`` in the same group as ``key``."""
    return name if isinstance(key, str) else (*key[:-1], name)


def unclipped_key(action_key: NestedKey) -> NestedKey:
    """Where a continuous action is kept as it was drawn. Its probability is that of the draw."""
    return sibling(action_key, "unclipped_action")


def read_carried(data: TensorDictBase, key: NestedKey) -> Tensor:
    """An entry that the environment's transforms supply."""
    if (value := data.get(key, None)) is None:
        raise KeyError(
            f"{key!r} is missing. Append InitTracker() and get_primers_from_module(policy) to the "
            "environment, or give the Collector auto_register_policy_transforms=True."
        )
    return value


class Actor(TensorDictModuleBase):
    """Writes actions as the environment's spec wants them: indices, one-hot vectors, or within bounds."""

    def __init__(self, spec: TensorSpec, action_key: NestedKey) -> None:
        self.continuous = isinstance(spec, Bounded | Unbounded) and spec.dtype.is_floating_point
        if not self.continuous and type(spec) not in (OneHot, Categorical):
            raise TypeError(
                f"{type(self).__name__} needs one discrete action (a OneHot or Categorical spec) or a vector "
                f"of floats (a Bounded or Unbounded spec), got {type(spec).__name__}."
            )
        super().__init__()
        self.action_key = action_key
        self._n_actions = int(spec.shape[-1:].numel() if self.continuous else spec.space.n)
        self._one_hot = isinstance(spec, OneHot)
        self._action_dtype = spec.dtype
        self._bounds = _shared_bounds(spec, self._n_actions) if isinstance(spec, Bounded) else None

    def _read_is_init(self, data: TensorDictBase, key: NestedKey, like: Tensor) -> Tensor:
        """An episode starts for all agents at once, so one flag may serve them all."""
        flag = read_carried(data, key)
        require_shape(key, flag, (*like.shape, 1), (*data.shape, 1))
        return flag.reshape((*flag.shape[:-1], *[1] * (like.ndim - flag.ndim + 1))).expand_as(like)

    def _require_actions(self, n_actions: int) -> None:
        if n_actions != self._n_actions:
            raise ValueError(f"The network scores {n_actions} actions, but the spec has {self._n_actions}.")

    def _write_action(self, data: TensorDictBase, action: Tensor) -> TensorDictBase:
        if self.continuous:
            data.set(unclipped_key(self.action_key), action)
            if self._bounds is not None:
                action = action.clamp(*(bound.to(action) for bound in self._bounds))
        elif self._one_hot:
            action = torch.nn.functional.one_hot(action, self._n_actions)
        return data.set(self.action_key, action.to(self._action_dtype))


def _shared_bounds(spec: Bounded, size: int) -> list[Tensor]:
    """The bounds without the spec's batch dimensions, so that the actor serves a batch of any shape."""
    bounds = [bound.reshape(-1, size) for bound in (spec.space.low, spec.space.high)]
    if any((bound != bound[0]).any() for bound in bounds):
        raise ValueError("Environments and agents that share a policy must have the same action bounds.")
    return [bound[0] for bound in bounds]


class DiscreteActor(Actor):
    """An actor for one discrete action, which may be masked."""

    def __init__(self, spec: TensorSpec, action_key: NestedKey, action_mask_key: NestedKey | None) -> None:
        if type(spec) not in (OneHot, Categorical):
            raise TypeError(
                f"{type(self).__name__} needs one discrete action (a OneHot or Categorical spec), got "
                f"{type(spec).__name__}. Discretize a continuous one, as with TorchRL's ActionDiscretizer."
            )
        super().__init__(spec, action_key)
        self.action_mask_key = action_mask_key

    @property
    def _mask_keys(self) -> list[NestedKey]:
        return [] if self.action_mask_key is None else [self.action_mask_key]

    def _read_mask(self, data: TensorDictBase) -> Tensor | None:
        if self.action_mask_key is None:
            return None
        mask = data[self.action_mask_key].bool()
        require_valid_action(mask)
        return mask


def index_primer(key: NestedKey, shape: tuple[int, ...]) -> TensorDictPrimer:
    """Makes an environment carry an integer under ``key`` from step to step, and zero it on reset."""
    return TensorDictPrimer({key: Unbounded(shape, dtype=torch.long)}, expand_specs=True)
