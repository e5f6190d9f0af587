"""One update, run as a single compiled graph, or with its gradients from a traced one."""

import math
import sys
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from rl_plugins._util.batch import Batch, FlatBatch, with_leaves
from rl_plugins._util.devices import widest_float
from rl_plugins.learner.gradients import Gradients, members, optimized_parameters
from rl_plugins.learner.graph import internals, optimizers
from rl_plugins.learner.graph.cache import GraphCache, Pack, TracedPass, device_type_of
from rl_plugins.learner.graph.graph import Graph, restoring
from rl_plugins.learner.graph.watch import Snapshot
from rl_plugins.learner.result import UpdateResult
from rl_plugins.learner.step import Step

_Update = Callable[[FlatBatch, float | None], UpdateResult]


class TracedStep:
    """The eager step, to the bit, without the Python of the loss and of autograd."""

    def __init__(self, step: Step) -> None:
        self.step, self._pass = step, TracedPass("updates", step.loss, "trace")

    @property
    def graphs(self) -> dict[Hashable, Any]:
        return self._pass.graphs

    def __call__(self, batch: Batch, target_weight: float | None, wait: bool) -> UpdateResult:
        return self.step(batch, target_weight, wait, self._gradients)

    def _gradients(self, batch: Batch) -> Gradients:
        step, flat = self.step, FlatBatch.of(batch)
        given = list(flat.leaves.values())

        def function(leaves: Sequence[Tensor]) -> tuple[Sequence[Tensor], Pack]:
            return step.gradients(batch if leaves is given else with_leaves(batch, leaves)).flatten()

        parameters = tuple(map(id, optimized_parameters(step.optimizer)))
        for parameter in optimized_parameters(step.optimizer):
            parameter.grad = None
        return self._pass(
            function, given, (tuple(flat.leaves), flat.shape, flat.names, step.settings, parameters)
        )


class CompiledStep(GraphCache):
    """Loss, gradients, clipping, optimizer and targets as one graph."""

    def __init__(self, step: Step, in_background: bool = False) -> None:
        super().__init__("updates")
        self.step, self.in_background = step, in_background

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.step, self.in_background)

    def __call__(self, batch: Batch, target_weight: float | None, wait: bool) -> UpdateResult:
        step, flat = self.step, FlatBatch.of(batch)
        form = (flat.form(), step.settings, target_weight is None, optimizers.group_sizes(step.optimizer))
        return self._call(form, device_type_of(flat.leaves.values()), batch, flat, target_weight, wait)

    def _eager(self, batch: Batch, _: FlatBatch, weight: float | None, wait: bool) -> UpdateResult:  # type: ignore[override]
        return self.step(batch, weight, wait)

    def _inspect(self) -> Snapshot:
        snapshot = Snapshot(self.step.loss, self.step.optimizer)
        if optimizers.counts_in_python(self.step.optimizer):
            snapshot.obstacle = "the optimizer keeps Python numbers in its state"
        elif any(map(internals.has_own_step, members(self.step.optimizer))):
            snapshot.obstacle = "the optimizer's step was replaced"
        return snapshot

    def _prepare(self, form: Hashable, arguments: tuple[Any, ...]) -> Snapshot:
        # A resumed run takes no eager step, so that it rounds like the run that never stopped.
        is_resumed = self.step.optimizer.state and not (self._steady or self._n_unsteady)
        if is_resumed and (before := self._inspect()).obstacle is None:
            with restoring(before.tensors):
                self.step.gradients(arguments[0])
            self._compare(form, before)
            if self._n_unsteady:
                before.restore_settings()
        return super()._prepare(form, arguments)

    def _build(self, snapshot: Snapshot, batch: Batch, _: FlatBatch, weight: float | None, __: bool) -> Any:  # type: ignore[override]
        name, start = type(self.step.loss).__name__, time.perf_counter()
        if self.in_background:
            print(f"Compiling the {name} update in the background.", file=sys.stderr, flush=True)
            return _UpdateGraph(self.step, batch, snapshot.tensors, weight, in_background=True)
        print(f"Compiling the {name} update; this can take a minute.", file=sys.stderr, flush=True)
        built = _UpdateGraph(self.step, batch, snapshot.tensors, weight)
        print(f"Compiled in {time.perf_counter() - start:.0f} s.", file=sys.stderr, flush=True)
        return built

    def _bind(self, built: Any, snapshot: Snapshot, *arguments: Any) -> Callable[..., UpdateResult]:
        update = built.bind(snapshot.tensors)

        def run(batch: Batch, flat: FlatBatch, target_weight: float | None, wait: bool) -> UpdateResult:
            result = update(flat, target_weight)
            if wait:
                result.loss = float(result.loss)
                if math.isnan(result.loss):
                    # A loss can explain a bad batch only when it runs eagerly, so give it the chance.
                    with self.step.keeping_statistics_on_error():
                        self.step.gradients(batch)
                        raise result.non_finite_error(self.step.weights)
            return result

        return run


class _UpdateGraph:
    """The graph of one case. Its inputs are the state, the batch and a vector of scheduled numbers."""

    def __init__(
        self,
        step: Step,
        given: Batch,
        state: list[Tensor],
        target_weight: float | None,
        in_background: bool = False,
    ) -> None:
        self._step = step
        self._device = state[0].device
        self._last_numbers: tuple[list[float], Tensor] = ([], torch.empty(0))
        # Each leaf gets its own memory, or two keys that share a tensor today would share an input for good.
        leaves = FlatBatch.of(given).leaves.values()
        data = [leaf.detach().clone(memory_format=torch.contiguous_format) for leaf in leaves]
        batch = with_leaves(given, data)
        numbers = self._numbers(target_weight)

        def update() -> list[Tensor]:
            guarded = optimizers.optimizer_tensors(step.optimizer) + step.statistics()
            before = [tensor.detach().clone() for tensor in guarded]
            found = step.gradients(batch)
            accepted = ~found.health.isnan()
            *scheduled, weight = numbers.unbind()
            with optimizers.traceable(step.optimizer, scheduled):
                step.apply(found)
            with torch.no_grad():
                for tensor, old in zip(guarded, before, strict=True):
                    tensor.copy_(torch.where(accepted, _without_denormals(tensor), old))
            if target_weight is not None:
                step.targets.blend(weight * accepted)
            tensors, self._pack = found.flatten()
            return tensors

        self.graph = Graph(update, state, [*data, numbers], compile=True, in_background=in_background)

    def bind(self, state: list[Tensor]) -> _Update:
        """The update on these very tensors."""
        run = self.graph.bind(state, capture=self._device.type == "cuda")
        pack = self._pack

        def update(batch: FlatBatch, target_weight: float | None) -> UpdateResult:
            found = pack(run(self._data(batch, target_weight)))
            for parameter, gradient in zip(found.parameters, found.clipped, strict=True):
                parameter.grad = gradient
            return UpdateResult(found.health, found.outputs, found.priority, found.raw)

        return update

    def _data(self, batch: FlatBatch, target_weight: float | None) -> list[Tensor]:
        return [*map(Tensor.contiguous, batch.leaves.values()), self._numbers(target_weight)]

    def _numbers(self, target_weight: float | None) -> Tensor:
        numbers = [*optimizers.scheduled_values(self._step.optimizer), target_weight or 0.0]
        if numbers != self._last_numbers[0]:
            tensor = torch.tensor(numbers, dtype=widest_float(self._device), device="cpu")
            self._last_numbers = (numbers, tensor.to(self._device, non_blocking=True))
        return self._last_numbers[1]


def _without_denormals(tensor: Tensor) -> Tensor:
    """Momentum of an idle weight decays into the denormal range and stays there, where CPUs are slow."""
    if tensor.dtype not in (torch.float32, torch.float64):
        return tensor
    return torch.where(tensor.abs() < torch.finfo(tensor.dtype).tiny, 0, tensor)
