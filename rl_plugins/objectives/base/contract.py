"""What all of this package's losses share of TorchRL's loss contract."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from tensordict import NestedKey, TensorDict, TensorDictBase, unravel_key
from torch import Tensor, nn
from torchrl.objectives import LossModule, ValueEstimators
from torchrl.objectives.common import AUTO_LOSS_MASK_KEYS
from torchrl.objectives.value import GAE, TD0Estimator, TD1Estimator, TDLambdaEstimator

from rl_plugins._migrations.state_dicts import upgrade_loss
from rl_plugins.data.layout import FILLED_KEY, OBSERVED_KEY
from rl_plugins.data.padding import bare_padding_mask
from rl_plugins.functional.acting import require_all, valid_actions
from rl_plugins.functional.returns import n_step_discount, trajectory_ends
from rl_plugins.functional.tensors import masked_reduce, require_shape
from rl_plugins.modules.agents.adapter import find_mask_key
from rl_plugins.objectives.base.estimators import TRACEABLE, estimate_returns, is_stock_td0
from rl_plugins.objectives.base.multi_step import MULTI_STEP_DISCOUNT_KEY, has_end_flags, has_same_gamma
from rl_plugins.objectives.base.networks import LiveNetwork, Role, frozen, live_networks, run
from rl_plugins.objectives.base.time import OUT_OF_ORDER, as_sequences, find_time_dim, jumps, memory_keys

Reduction = Literal["mean", "sum", "none"]
Distance = Literal["l2", "smooth_l1", "l1"]
# An episode's start, what a buffer reads and writes, and a key that is given in full.
_NOT_IN_A_GROUP = ("is_init", "priority", "priority_weight", "discount", "action_mask")
_UNOBSERVED = (
    "The batch marks rewards as not observed, in ('next', 'reward_observed'). Give the buffer a "
    "GPRewardBounds, which fills them in. If you filled them in yourself, exclude that entry."
)


class TemporalDifferenceLoss(LossModule):
    """Checked reading, returns and weighted reduction, for a loss that bootstraps from the next state.

    Throughout, ``shape`` is the batch shape of the network's output. It can be longer than the TensorDict's
    batch size, as when agents share a policy.
    """

    reduction: str
    check_time_order = True
    _network_names: ClassVar[tuple[str, ...]] = ()
    _estimators: ClassVar[dict[ValueEstimators, type]] = {
        ValueEstimators.TD0: TD0Estimator,
        ValueEstimators.TD1: TD1Estimator,
        ValueEstimators.TDLambda: TDLambdaEstimator,
    }

    def make_value_estimator(self, value_type: Any = None, **hyperparams: Any) -> "TemporalDifferenceLoss":
        """Choose ``TD0``, ``TD1`` or ``TDLambda`` returns, with ``gamma`` and, for the last, ``lmbda``.

        The on-policy losses also take ``GAE``, whose value targets are those of ``TDLambda``. Given an
        estimator, or a subclass of one of those four, the loss calls its ``value_estimate``.
        """
        value_type = self.default_value_estimator if value_type is None else value_type
        estimator = self._estimators.get(value_type, value_type)
        kind = estimator if isinstance(estimator, type) else type(estimator)
        if not issubclass(kind, tuple(self._estimators.values())):
            names = ", ".join(known.name for known in self._estimators)
            raise NotImplementedError(f"{type(self).__name__} has {names}; not {value_type}.")
        if isinstance(estimator, type):
            defaults = {
                "gamma": 0.99,
                **({"lmbda": 0.95} if issubclass(kind, TDLambdaEstimator | GAE) else {}),
            }
            rates = {name: float(hyperparams.pop(name, default)) for name, default in defaults.items()}
            if not all(0 <= rate <= 1 for rate in rates.values()):
                raise ValueError(f"gamma and lmbda must be in [0, 1], got {rates}.")
            device = hyperparams.pop("device", next(self.parameters()).device)
            critic = getattr(self, "critic_network", None)
            estimator = TRACEABLE.get(kind, kind)(value_network=critic, device=device, **rates)
        averages = [name for name in ("average_rewards", "average_gae") if getattr(estimator, name, False)]
        if hyperparams or averages:
            raise TypeError(f"{type(self).__name__} does not support {sorted(hyperparams) or averages}.")
        LossModule.make_value_estimator(self, estimator)
        self.value_type = next(name for name, known in self._estimators.items() if issubclass(kind, known))
        self.set_keys()
        return self

    def set_group(self, group: NestedKey) -> None:
        """Look in ``group`` for what each agent has its own of: outputs, action, reward and end flags.

        Keys that are nested already stay as they are, and ``set_keys`` can move any back.
        """
        keys = {name: key for name, key in vars(self.tensor_keys).items() if name not in _NOT_IN_A_GROUP}
        self.set_keys(
            **{name: unravel_key((group, key)) for name, key in keys.items() if isinstance(key, str)}
        )

    def __setattr__(self, name: str, value: Any) -> None:
        """TorchRL refuses most NumPy scalars as a coefficient's new value."""
        super().__setattr__(name, value.item() if isinstance(value, np.generic) else value)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        upgrade_loss(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def convert_to_functional(self, module: Any, module_name: str, *args: Any, **kwargs: Any) -> None:
        """As in TorchRL, unless the module is to run as it is."""
        if isinstance(module, nn.Module) and live_networks(module):
            self.add_module(module_name, module)
        else:
            super().convert_to_functional(module, module_name, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """A live network's ``*_params`` are a new view at each use, which cannot fall out of date."""
        if name.endswith("_params"):
            owner = name.removeprefix("target_").removesuffix("_params")
            if owner not in vars(self) and (network := getattr(self, owner, None)) is not None:
                params = TensorDict.from_module(network)
                if name.startswith("target_") and getattr(network, "target", None) is not None:
                    params.set("network", params["target"])
                return params.exclude("target")
        return super().__getattr__(name)

    def _run(self, name: str, data: TensorDictBase, role: Role = "online") -> Any:
        """The outputs, by key, of the network called ``name``. ``data`` is left alone."""
        network = getattr(self, name)
        if isinstance(network, LiveNetwork):
            return network.outputs(data, role)
        if role in ("online", "fixed"):
            return run(network, self._params(name, role), data)
        with frozen(network):
            return run(network, self._params(name, role), data)

    def _memory(self) -> dict[NestedKey, NestedKey]:
        return memory_keys(*[getattr(self, name) for name in self._network_names])

    def _network_inputs(self, data: TensorDictBase, following: bool = False) -> TensorDictBase:
        """The present or the next states, cut into sequences if a network is recurrent."""
        if not self._memory():
            return data.get("next") if following else data
        if self._read_discount(data, data.shape) is not None:  # n-step transitions overlap
            return as_sequences(data, None, following)
        time_dim = self._time_dim(data)
        if time_dim != data.ndim - 1:
            raise ValueError(f"A recurrent network needs time as the last dimension, got {data.names}.")
        done = self._read_scalar(data, ("next", self.tensor_keys.done), data.shape).bool()
        return as_sequences(data, self._sequence_ends(data, done, time_dim), following)

    def _params(self, name: str, role: Role) -> TensorDictBase:
        params = getattr(self, f"target_{name}_params" if role == "target" else f"{name}_params")
        return params.detach() if role == "fixed" else params

    def _register_coefficients(self, **coefficients: float | None) -> None:
        """As buffers, so that assigning to one takes effect in a compiled update too."""
        device = next(self.parameters()).device
        for name, value in coefficients.items():
            if isinstance(value, Sequence | Mapping):
                raise TypeError(f"{type(self).__name__} takes one number as {name}, got {value}.")
            if value is not None and not value >= 0:
                raise ValueError(f"{name} cannot be negative, got {value}.")
            if hasattr(self, name):  # a TorchRL base class has set its default
                delattr(self, name)
            self.register_coeff_buffer(name, None if value is None else float(value), device=device)

    def _transition_keys(self, network_keys: Sequence[NestedKey], *others: NestedKey) -> list[NestedKey]:
        keys = self.tensor_keys
        following = (*network_keys, keys.reward, keys.done, keys.terminated)
        wanted = (*network_keys, keys.action, *others, *[("next", key) for key in following])
        return list(dict.fromkeys(map(unravel_key, wanted)))

    def _read(self, data: TensorDictBase, key: NestedKey, *shapes: Sequence[int]) -> Tensor:
        value = data.get(key, None)
        if value is None:
            raise KeyError(f"{type(self).__name__} needs {key!r}, which is not in the batch. See set_keys().")
        require_shape(key, value, *shapes)
        return value

    def _read_scalar(self, data: TensorDictBase, key: NestedKey, shape: Sequence[int]) -> Tensor:
        """One number per transition, stored with or without TorchRL's trailing 1."""
        value = self._read(data, key, (*shape, 1), shape)
        return value.squeeze(-1) if value.ndim > len(shape) else value

    def _read_action(self, data: TensorDictBase, shape: Sequence[int], n_actions: int) -> Tensor:
        """Action indices, from indices or from one-hot vectors."""
        action = self._read(data, self.tensor_keys.action, shape, (*shape, 1), (*shape, n_actions))
        if action.ndim > len(shape) and action.shape[-1] == n_actions:
            return action.long().argmax(-1)
        if action.is_floating_point():
            raise TypeError(f"{self.tensor_keys.action!r} must hold integer indices or one-hot vectors.")
        return action.reshape(shape).long()

    def _read_mask(
        self,
        data: TensorDictBase,
        key: NestedKey,
        shape: Sequence[int],
        *,
        following: bool = False,
        sizes: Sequence[int] | None = None,
    ) -> Tensor:
        """The valid actions, of ``shape``, now or in the next state. Where no action counts, all are valid.

        A graph cannot refuse an empty mask. Its loss is not finite, and the learner reruns this to say why.
        """
        mask = self._read(data, ("next", key) if following else key, shape).bool()
        if (valid := self._read_valid(data, shape[:-1])) is not None:
            mask = mask | ~valid.unsqueeze(-1)
        if following:
            terminated = self._read_per_item(data, ("next", self.tensor_keys.terminated), shape[:-1])
            mask = mask | terminated.bool().unsqueeze(-1)
        return valid_actions(mask, sizes)

    def _read_action_mask(
        self, data: TensorDictBase, shape: Sequence[int], following: bool, sizes: Sequence[int] | None = None
    ) -> Tensor | None:
        """As ``_read_mask``, if the batch has an action mask."""
        source, keys = data.get("next") if following else data, self.tensor_keys
        key = find_mask_key(source, keys.action, keys.action_mask)
        return None if key is None else self._read_mask(data, key, shape, following=following, sizes=sizes)

    def _read_valid(self, data: TensorDictBase, shape: Sequence[int]) -> Tensor | None:
        """Which transitions are not padding, if the batch says."""
        chosen = self.loss_mask_key
        valid = None
        for key in AUTO_LOSS_MASK_KEYS if chosen == "auto" else [chosen] if chosen else []:
            if chosen != "auto" or data.get(key, None) is not None:
                mask = self._read_per_item(data, key, shape).bool()
                valid = mask if valid is None else valid & mask
        if chosen == "auto" and (bare := bare_padding_mask(data)) is not None:
            mask = bare.bool().reshape((*data.shape, *[1] * (len(shape) - data.ndim))).expand(shape)
            valid = mask if valid is None else valid & mask
        return valid

    def _read_weight(self, data: TensorDictBase, shape: Sequence[int]) -> Tensor | None:
        """Importance weights from a prioritized buffer, if the batch has them."""
        key = self.tensor_keys.priority_weight
        if not self.use_prioritized_weights or (
            self.use_prioritized_weights == "auto" and data.get(key, None) is None
        ):
            return None
        return self._read_per_item(data, key, shape)

    def _read_per_item(self, data: TensorDictBase, key: NestedKey, shape: Sequence[int]) -> Tensor:
        """Flags, masks and weights may be given once for all the agents of a transition."""
        if len(shape) == data.ndim:  # no agents
            return self._read_scalar(data, key, shape)
        value = self._read(data, key, shape, (*shape, 1), data.shape, (*data.shape, 1))
        own: Sequence[int] = shape if value.shape in (tuple(shape), (*shape, 1)) else data.shape
        return value.reshape((*own, *[1] * (len(shape) - len(own)))).expand(shape)

    def _returns(
        self, data: TensorDictBase, reward: Tensor, next_value: Tensor, valid: Tensor | None
    ) -> Tensor:
        """The value estimator's returns for ``reward`` and ``next_value``, both ``[*shape, heads]``."""
        keys, estimator = self.tensor_keys, self.value_estimator
        shape, reward = next_value.shape[:-1], self._require_observed(data, reward, valid)
        terminated = self._read_per_item(data, ("next", keys.terminated), shape).bool()
        done = self._read_per_item(data, ("next", keys.done), shape)
        cut = (terminated if valid is None else terminated | ~valid).unsqueeze(-1).expand_as(reward)
        next_value = torch.where(cut, 0, next_value)  # a final state's value may be -inf or NaN
        discount = self._read_discount(data, shape)
        if is_stock_td0(estimator):
            gamma = estimator.gamma if discount is None else discount.unsqueeze(-1).to(reward.dtype)
            return reward + gamma * next_value
        if discount is not None:
            raise ValueError("The batch already holds n-step transitions; use TorchRL's TD0 value estimator.")
        done, time_dim = done.bool() | terminated, None
        if not isinstance(estimator, TD0Estimator):
            time_dim = self._time_dim(data)
            done = self._sequence_ends(data, done, time_dim)
            if valid is not None:  # a return must not run on into padding
                done = done | ~valid | ~valid.roll(-1, time_dim)
                reward = torch.where(valid.unsqueeze(-1), reward, 0)
        done = done.unsqueeze(-1).expand_as(reward)
        return estimate_returns(estimator, data, reward, next_value, done, cut, time_dim)

    def _time_dim(self, data: TensorDictBase) -> int:
        return find_time_dim(data, getattr(self.value_estimator, "time_dim", None))

    def _unobserved_keys(self) -> list[NestedKey]:
        """Inputs whose value under ``next`` need not be that of the following step."""
        return ["is_init", *self._memory()]

    def _sequence_ends(self, data: TensorDictBase, done: Tensor, time_dim: int) -> Tensor:
        """Adds the steps that the next does not continue, as where a flat batch joins two environments.

        An end that nothing marks is refused. A graph cannot raise, and ends the sequence there.
        """
        trajectory, is_init = (
            None if data.get(key, None) is None else self._read_per_item(data, key, done.shape)
            for key in (("collector", "traj_ids"), getattr(self.tensor_keys, "is_init", "is_init"))
        )
        ends = trajectory_ends(done, trajectory, is_init, time_dim)
        # Only an environment or a buffer writes these. A batch made by hand need not be consistent.
        if not self.check_time_order or all(data.get(key, None) is None for key in ("done", "index")):
            return ends
        read, skipped = self.in_keys, self._unobserved_keys()
        observed = [key for key in read if key not in skipped and unravel_key(("next", key)) in read]
        jumped, valid = jumps(data, observed, ends, time_dim), self._read_valid(data, ends.shape)
        excused = ends if valid is None else ends | ~valid | ~valid.roll(-1, time_dim)
        require_all(excused | ~jumped, OUT_OF_ORDER)
        if done.ndim > data.ndim:  # a collector's trajectory ends with any agent's, though the others go on
            agents = tuple(range(data.ndim, done.ndim))
            goes_on = done.any(agents, keepdim=True) & ~jumped.any(agents, keepdim=True)
            ends = torch.where(goes_on, trajectory_ends(done, None, is_init, time_dim), ends)
        return ends | jumped

    def _read_discount(self, data: TensorDictBase, shape: Sequence[int]) -> Tensor | None:
        """Each transition's own discount, if the batch holds n-step transitions."""
        keys, estimator = self.tensor_keys, self.value_estimator

        def read(key: NestedKey) -> Tensor | None:
            return None if data.get(key, None) is None else self._read_per_item(data, key, shape)

        discount, steps = read(keys.discount), read(estimator.tensor_keys.steps_to_next_obs)
        if steps is None:
            return discount
        valid = self._read_valid(data, shape)
        fits = torch.ones_like(steps).bool()
        if discount is None:  # one of TorchRL's transforms stored these
            ended, discount = ~fits if valid is None else ~valid, read(MULTI_STEP_DISCOUNT_KEY)
            for flag in (keys.done, keys.terminated, "truncated"):
                if (flags := read(("next", flag))) is not None:
                    ended = ended | flags.bool()
            fits = has_end_flags(steps, ended)
        if discount is not None:
            fits = fits & has_same_gamma(discount, steps, estimator.gamma, valid)
        return torch.where(fits, n_step_discount(steps, estimator.gamma), torch.nan)

    def _require_observed(self, data: TensorDictBase, reward: Tensor, valid: Tensor | None) -> Tensor:
        """``reward``, once it is known to hold no placeholder. In a graph, a placeholder becomes NaN."""
        key = ("next", OBSERVED_KEY)
        if data.get(key, None) is None or data.get(FILLED_KEY, None) is not None:
            return reward
        observed = self._read_per_item(data, key, reward.shape[:-1]).bool()
        observed = observed if valid is None else observed | ~valid
        require_all(observed, _UNOBSERVED)
        return torch.where(observed.unsqueeze(-1), reward, torch.nan)

    def _reduced(self, loss: Tensor, valid: Tensor | None, weight: Tensor | None) -> Tensor:
        """mean(w·ℓ), as in Schaul et al. (2016); TorchRL's own losses divide by Σw."""
        return masked_reduce(loss if weight is None else loss * weight.to(loss.dtype), valid, self.reduction)

    def _write_priority(self, data: TensorDictBase, error: Tensor, valid: Tensor | None) -> None:
        """``error`` is |δ|, detached."""
        data.set(self.tensor_keys.priority, masked_reduce(error, valid, "none").unsqueeze(-1))


def checked_reduction(reduction: str | None) -> str:
    """``reduction``, or TorchRL's default, once it is known to be valid."""
    if reduction not in (None, "mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}.")
    return reduction or "mean"
