"""One update, run eagerly."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from tensordict import TensorDictBase
from torch import Tensor
from torch.optim import Optimizer
from torchrl.objectives import LossModule

from rl_plugins.learner.gradients import Gradients, compute_gradients, priority_key
from rl_plugins.learner.optimizers import apply_gradients, optimized_parameters
from rl_plugins.learner.result import UpdateResult
from rl_plugins.learner.targets import TargetPairs

_RUNNING_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


class Step:
    """Gradients, optimizer and targets, applied only if everything is finite."""

    def __init__(
        self, loss: LossModule, optimizer: Optimizer, max_norm: float | None, max_value: float | None
    ) -> None:
        self.loss = loss
        self.optimizer = optimizer
        self.targets = TargetPairs(loss)
        self.set_clipping(max_norm, max_value)
        self._has_statistics = any(name.endswith(_RUNNING_STATISTICS) for name, _ in loss.named_buffers())

    def set_clipping(self, max_norm: float | None, max_value: float | None) -> None:
        for name, limit in (("max_grad_norm", max_norm), ("max_grad_value", max_value)):
            if limit is not None and not limit > 0:
                raise ValueError(f"{name} must be positive, or None for no clipping; got {limit}.")
        self.clipping = (max_norm, max_value)

    def statistics(self) -> list[Tensor]:
        """Normalization statistics, which a forward pass on a bad batch would spoil."""
        if not self._has_statistics:
            return []
        return [buffer for name, buffer in self.loss.named_buffers() if name.endswith(_RUNNING_STATISTICS)]

    def gradients(self, batch: TensorDictBase) -> Gradients:
        # Losses write into their input, some in place: keep that away from the caller's batch.
        batch = batch.clone(False)
        if (key := priority_key(self.loss)) is not None:
            batch.pop(key, None)
        return compute_gradients(self.loss, batch, optimized_parameters(self.optimizer), *self.clipping)

    @contextmanager
    def keeping_statistics_on_error(self) -> Iterator[None]:
        saved = [(tensor, tensor.clone()) for tensor in self.statistics()]
        try:
            yield
        except Exception:
            for tensor, before in saved:
                tensor.copy_(before)
            raise

    def __call__(self, batch: TensorDictBase, target_weight: float | None) -> UpdateResult:
        with self.keeping_statistics_on_error():
            found = self.gradients(batch)
            result = UpdateResult(found.health.item(), found.outputs, found.priority, found.raw)
            if math.isnan(result.loss):
                raise result.non_finite_error()
        apply_gradients(self.optimizer, found.parameters, found.clipped)
        if target_weight:
            self.targets.blend(target_weight)
        return result
