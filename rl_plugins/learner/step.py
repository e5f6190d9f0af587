"""One update, run eagerly."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Real

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.optim import Optimizer
from torchrl.envs import exploration_type, set_exploration_type
from torchrl.objectives import CQLLoss, LossModule

from rl_plugins._util.batch import Batch, FlatBatch, as_tensordict
from rl_plugins._util.plain import plain_arguments
from rl_plugins.data.layout import is_n_step
from rl_plugins.learner.gradients import (
    Gradients,
    apply_gradients,
    compute_gradients,
    optimized_parameters,
    priority_key,
)
from rl_plugins.learner.result import UpdateResult, Weights
from rl_plugins.learner.targets import TargetPairs
from rl_plugins.objectives.base.contract import TemporalDifferenceLoss
from rl_plugins.objectives.base.stock_n_step import suits_stock_loss
from rl_plugins.objectives.meta.base import TaskLoss

_RUNNING_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_Saved = list[tuple[Tensor, Tensor]]  # each tensor, and a copy from before


class Step:
    """Gradients, optimizer and targets, applied only if everything is finite."""

    weights: Weights = ()

    def __init__(
        self, loss: LossModule, optimizer: Optimizer, max_norm: float | None, max_value: float | None
    ) -> None:
        self.loss = loss
        self.optimizer = optimizer
        self.targets = TargetPairs(loss)
        self.set_clipping(max_norm, max_value)
        self._has_statistics = True
        self._n_parameters = 0

    def set_weights(self, weights: Mapping[str, float]) -> None:
        if not isinstance(weights, Mapping) or not all(
            isinstance(name, str) and isinstance(x, Real | np.bool_) and math.isfinite(x)
            for name, x in weights.items()
        ):
            raise ValueError(f"loss_weights must map names of outputs to finite numbers, got {weights!r}.")
        # CQL's cloning term takes the place of loss_actor during a warm-up; the two are not to be summed.
        defaults = {"loss_actor_bc": 0.0} if isinstance(self.loss, CQLLoss) else {}
        self.weights = tuple(sorted((defaults | {name: float(x) for name, x in weights.items()}).items()))

    @plain_arguments
    def set_clipping(self, max_norm: float | None, max_value: float | None) -> None:
        for name, limit in (("max_grad_norm", max_norm), ("max_grad_value", max_value)):
            if limit is not None and not limit > 0:
                raise ValueError(f"{name} must be positive, or None for no clipping; got {limit}.")
        self.clipping = (max_norm, max_value)

    @property
    def settings(self) -> Hashable:
        """What ``gradients`` reads, beside the loss, the optimizer and the batch."""
        return self.clipping, self.weights

    def statistics(self) -> list[Tensor]:
        """Normalization statistics, which a forward pass on a bad batch would spoil."""
        n_parameters = sum(len(group["params"]) for group in self.optimizer.param_groups)
        if not self._has_statistics and n_parameters == self._n_parameters:  # looking is slow
            return []
        found = [buffer for name, buffer in self.loss.named_buffers() if name.endswith(_RUNNING_STATISTICS)]
        self._has_statistics, self._n_parameters = bool(found), n_parameters
        return found

    def gradients(self, given: Batch, may_read: bool = False) -> Gradients:
        # Losses write into their input, some in place: keep that away from the caller's batch.
        batch = as_tensordict(given)
        key = priority_key(self.loss)
        if key is not None and (not isinstance(given, FlatBatch) or key in given.leaves):
            batch.pop(key, None)
        parameters, verdicts = optimized_parameters(self.optimizer), self._check_n_step(batch)
        # A loss sets TorchRL's exploration type, which would otherwise be that of every thread.
        with set_exploration_type(exploration_type(), thread_local=True):
            found = compute_gradients(self.loss, batch, parameters, self.weights, *self.clipping, may_read)
        for fits in verdicts:  # a graph cannot raise
            found = found._replace(health=torch.where(fits, found.health, torch.nan))
        return found

    def apply(self, found: Gradients) -> None:
        """The optimizer's step, and then the loss's ``normalize_weights``, if it has that method."""
        apply_gradients(self.optimizer, found)
        if (normalize := getattr(type(self.loss), "normalize_weights", None)) is not None:
            normalize(self.loss)

    def _check_n_step(self, batch: TensorDictBase) -> list[Tensor]:
        """``suits_stock_loss`` for the loss and any that it wraps. Our own losses check for themselves."""
        if isinstance(self.loss, TemporalDifferenceLoss | TaskLoss) or not is_n_step(batch):
            return []
        losses = [part for part in self.loss.modules() if isinstance(part, LossModule)]
        return [fits for loss in losses if (fits := suits_stock_loss(loss, batch)) is not None]

    @contextmanager
    def keeping_statistics_on_error(self) -> Iterator[_Saved]:
        saved = [(tensor, tensor.clone()) for tensor in self.statistics()]
        try:
            yield saved
        except Exception:
            for tensor, before in saved:
                tensor.copy_(before)
            raise

    def __call__(
        self,
        batch: Batch,
        target_weight: float | None,
        wait: bool,
        traced: Callable[[Batch], Gradients] | None = None,
    ) -> UpdateResult:
        """``traced`` stands in for ``gradients``."""
        with self.keeping_statistics_on_error() as statistics:
            found = self.gradients(batch, wait) if traced is None else traced(batch)
            # A parameter's first step creates its state, so there would be none to go back to.
            if not wait and all(map(self.optimizer.state.get, found.parameters)):
                return self._without_waiting(found, statistics, target_weight)
            result = UpdateResult(found.health.item(), found.outputs, found.priority, found.raw)
            if math.isnan(result.loss):
                if traced is not None:  # only the loss itself can explain a bad batch
                    self.gradients(batch)
                raise result.non_finite_error(self.weights)
        self.apply(found)
        if target_weight:
            self.targets.blend(target_weight)
        return result

    def _without_waiting(self, found: Gradients, statistics: _Saved, weight: float | None) -> UpdateResult:
        """Takes the step whatever the gradients are, and undoes it on the device if they were not finite."""
        states = self.optimizer.state
        moments = [x for parameter in found.parameters for x in states[parameter].values()]
        guarded = [x.detach() for x in (*found.parameters, *moments) if isinstance(x, Tensor)]
        before = [tensor.clone() for tensor in guarded]
        accepted = ~found.health.isnan()
        self.apply(found)
        for tensor, old in (*zip(guarded, before, strict=True), *statistics):
            if tensor.device == accepted.device:  # a step count on the host advances regardless
                torch.where(accepted, tensor, old, out=tensor)
        if weight:
            self.targets.blend(accepted.to(found.health.dtype) * weight)
        return UpdateResult(found.health, found.outputs, found.priority, found.raw)
