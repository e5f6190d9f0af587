"""One update, run as a single compiled graph."""

import math
import sys
import time
import warnings
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from rl_plugins import _torch_internals
from rl_plugins.learner import optimizers
from rl_plugins.learner.batch import Batch, FlatBatch, with_leaves
from rl_plugins.learner.graph import Graph, restoring
from rl_plugins.learner.result import UpdateResult
from rl_plugins.learner.step import Step
from rl_plugins.learner.watch import ModuleState, Watch, layout

_MAX_GRAPHS = 8
_MAX_SIGNATURES = 32
_Update = Callable[[FlatBatch, float | None], UpdateResult]


class CompiledStep:
    """Keeps one graph for each signature: shapes, dtypes, and the Python values that a graph freezes.

    A new signature first runs eagerly. That creates lazy state, such as the optimizer's, reports bad input
    with an ordinary traceback, and spares one-off batch shapes a compile.
    """

    def __init__(self, step: Step) -> None:
        self.step = step
        self.graphs: dict[Hashable, _TracedStep] = {}
        self._seen: set[Hashable] = set()
        self._eager_reason: str | None = None
        # While the watch sees no change, the batch's form is enough to find the graph.
        self._watch = Watch()
        self._ready: dict[Hashable, _Update | None] = {}

    def __call__(self, batch: Batch, target_weight: float | None, wait: bool) -> UpdateResult:
        step, flat = self.step, FlatBatch.of(batch)
        form = (flat.form(), step.clipping, target_weight is None, optimizers.group_sizes(step.optimizer))
        if not self._watch.unchanged():
            self._ready.clear()
        update = self._ready[form] if form in self._ready else self._look_up(form, batch, target_weight)
        if update is None:
            result = step(batch, target_weight, wait)
            if self._eager_reason is None:
                self._seen.add(self._inspect(form)[0])
            return result
        result = update(flat, target_weight)
        if wait:
            result.loss = float(result.loss)
            if math.isnan(result.loss):
                self._raise_cause(batch, result)
        return result

    def _look_up(self, form: Hashable, batch: Batch, target_weight: float | None) -> _Update | None:
        # A resumed run must go on with the rounding of the run that never stopped.
        if not self._seen and self._eager_reason is None and self.step.optimizer.state:
            with restoring(self._inspect(form)[1]):
                self.step.gradients(batch)
            self._seen.add(self._inspect(form)[0])
        signature, state, watch = self._inspect(form)
        traced = self.graphs.get(signature)
        worthwhile = traced is None and (signature in self._seen or len(self._seen) >= _MAX_SIGNATURES)
        if worthwhile and self._can_compile():
            traced = self._compile(batch, state, target_weight)
            # Tracing ran the networks, which may have rebound attributes of their own.
            signature, state, watch = self._inspect(form)
            self.graphs[signature] = traced
        if traced is None and self._eager_reason is None:
            return None
        if len(self._ready) >= _MAX_SIGNATURES or not self._watch.unchanged():
            self._ready.clear()
        self._watch = watch
        self._ready[form] = None if traced is None else traced.bind(state, FlatBatch.of(batch))
        return self._ready[form]

    def _raise_cause(self, batch: Batch, result: UpdateResult) -> None:
        """A loss can explain a bad batch only when it runs eagerly, so give it the chance."""
        with self.step.keeping_statistics_on_error():
            self.step.gradients(batch)
            raise result.non_finite_error()

    def _inspect(self, form: Hashable) -> tuple[Hashable, list[Tensor], Watch]:
        loss, optimizer = self.step.loss, self.step.optimizer
        module, optimized = ModuleState(loss), optimizers.optimizer_tensors(optimizer)
        signature = (form, module.signature, layout(optimized), optimizers.frozen_values(optimizer))
        state = optimized + module.tensors
        return signature, state, Watch(module.slots + optimizers.slots(optimizer), state, module.closed)

    def _can_compile(self) -> bool:
        if self._eager_reason is None:
            if len(self.graphs) >= _MAX_GRAPHS or len(self._seen) >= _MAX_SIGNATURES:
                self._eager_reason = "batch shapes or settings keep changing"
            elif optimizers.counts_in_python(self.step.optimizer):
                self._eager_reason = "the optimizer keeps Python numbers in its state"
            elif not _torch_internals.has_cpp_compiler():
                self._eager_reason = "no C++ compiler was found (install g++ or set CXX)"
            if self._eager_reason is not None:
                warnings.warn(f"Running updates eagerly, because {self._eager_reason}.", stacklevel=5)
        return self._eager_reason is None

    def _compile(self, batch: Batch, state: list[Tensor], weight: float | None) -> "_TracedStep":
        name = type(self.step.loss).__name__
        print(f"Compiling the {name} update; this can take a minute.", file=sys.stderr, flush=True)
        start = time.perf_counter()
        try:
            traced = _TracedStep(self.step, batch, state, weight)
        except (RuntimeError, TypeError) as error:
            raise RuntimeError(
                f"The update of {name} with {type(self.step.optimizer).__name__} cannot be one graph, and "
                "nothing was changed. The usual causes are .item(), boolean indexing and branching on a "
                f"tensor. Remove them, or pass compile=False. Tracing said: {error}"
            ) from error
        print(f"Compiled in {time.perf_counter() - start:.0f} s.", file=sys.stderr, flush=True)
        return traced


class _TracedStep:
    """The graph of one signature. Its inputs are the state, the batch and a vector of scheduled numbers."""

    def __init__(self, step: Step, given: Batch, state: list[Tensor], target_weight: float | None) -> None:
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
                optimizers.apply_gradients(step.optimizer, found.parameters, found.clipped)
            with torch.no_grad():
                for tensor, old in zip(guarded, before, strict=True):
                    tensor.copy_(torch.where(accepted, _without_denormals(tensor), old))
            if target_weight is not None:
                step.targets.blend(weight * accepted)
            self._names = list(found.outputs)
            self._has_priority = found.priority is not None
            priority = [] if found.priority is None else [found.priority]
            return [found.health, *priority, *found.outputs.values(), *found.raw]

        self._graph = Graph(update, state, [*data, numbers])

    def bind(self, state: list[Tensor], example: FlatBatch) -> _Update:
        """The update on these very tensors."""
        run = self._graph.bind(state, self._data(example, None) if self._device.type == "cuda" else None)
        names, start = self._names, 1 + self._has_priority
        end = start + len(names)

        def update(batch: FlatBatch, target_weight: float | None) -> UpdateResult:
            values = run(self._data(batch, target_weight))
            outputs = dict(zip(names, values[start:end], strict=True))
            return UpdateResult(values[0], outputs, values[1] if start > 1 else None, list(values[end:]))

        return update

    def _data(self, batch: FlatBatch, target_weight: float | None) -> list[Tensor]:
        return [*map(Tensor.contiguous, batch.leaves.values()), self._numbers(target_weight)]

    def _numbers(self, target_weight: float | None) -> Tensor:
        numbers = [*optimizers.scheduled_values(self._step.optimizer), target_weight or 0.0]
        if numbers != self._last_numbers[0]:
            tensor = torch.tensor(numbers, dtype=torch.float64).to(self._device, non_blocking=True)
            self._last_numbers = (numbers, tensor)
        return self._last_numbers[1]


def _without_denormals(tensor: Tensor) -> Tensor:
    """Momentum of an idle weight decays into the denormal range and stays there, where CPUs are slow."""
    if tensor.dtype not in (torch.float32, torch.float64):
        return tensor
    return torch.where(tensor.abs() < torch.finfo(tensor.dtype).tiny, 0, tensor)
