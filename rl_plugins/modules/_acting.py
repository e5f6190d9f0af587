"""What the acting modules share."""

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torchrl.data import Categorical, OneHot, TensorSpec, Unbounded
from torchrl.envs import ExplorationType, TensorDictPrimer, exploration_type

from rl_plugins.functional.acting import require_valid_action
from rl_plugins.functional.tensors import require_shape


def is_exploring() -> bool:
    """Whether to act at random, by the same rule as TorchRL's ``EGreedyModule``."""
    return exploration_type() in (ExplorationType.RANDOM, None)


def sibling(key: NestedKey, name: str) -> NestedKey:
    """``name`` in the same group as ``key``."""
    return name if isinstance(key, str) else (*key[:-1], name)


class DiscreteActor(TensorDictModuleBase):
    """Writes action indices in the encoding of the environment's spec, one-hot or categorical."""

    def __init__(self, spec: TensorSpec, action_key: NestedKey, action_mask_key: NestedKey | None) -> None:
        if type(spec) not in (OneHot, Categorical):
            raise TypeError(
                f"{type(self).__name__} needs one discrete action (a OneHot or Categorical spec), got "
                f"{type(spec).__name__}. Discretize a continuous one, as with TorchRL's ActionDiscretizer."
            )
        super().__init__()
        self.action_key = action_key
        self.action_mask_key = action_mask_key
        self._n_actions = int(spec.space.n)
        self._one_hot = isinstance(spec, OneHot)
        self._action_dtype = spec.dtype

    @property
    def _mask_keys(self) -> list[NestedKey]:
        return [] if self.action_mask_key is None else [self.action_mask_key]

    def _read_mask(self, data: TensorDictBase) -> Tensor | None:
        if self.action_mask_key is None:
            return None
        mask = data[self.action_mask_key].bool()
        require_valid_action(mask)
        return mask

    def _read_is_init(self, data: TensorDictBase, key: NestedKey, like: Tensor) -> Tensor:
        """An episode starts for all agents at once, so one flag may serve them all."""
        flag = data[key]
        require_shape(key, flag, (*like.shape, 1), (*data.shape, 1))
        return flag.reshape((*flag.shape[:-1], *[1] * (like.ndim - flag.ndim + 1))).expand_as(like)

    def _require_actions(self, n_actions: int) -> None:
        if n_actions != self._n_actions:
            raise ValueError(f"The network scores {n_actions} actions, but the spec has {self._n_actions}.")

    def _write_action(self, data: TensorDictBase, index: Tensor) -> TensorDictBase:
        action = torch.nn.functional.one_hot(index, self._n_actions) if self._one_hot else index
        return data.set(self.action_key, action.to(self._action_dtype))


def index_primer(key: NestedKey, shape: tuple[int, ...]) -> TensorDictPrimer:
    """Makes an environment carry an integer under ``key`` from step to step, and zero it on reset."""
    return TensorDictPrimer({key: Unbounded(shape, dtype=torch.long)}, expand_specs=True)
