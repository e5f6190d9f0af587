"""One update, run as a single compiled graph."""

import math
import sys
import time
import warnings
from collections.abc import Hashable
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from rl_plugins import _torch_internals
from rl_plugins.learner import optimizers
from rl_plugins.learner.graph import Graph
from rl_plugins.learner.result import UpdateResult
from rl_plugins.learner.step import Step

_MAX_GRAPHS = 8
_MAX_SIGNATURES = 32
_PLAIN = (bool, int, float, str)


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
        self._find_modules()

    def __call__(self, batch: TensorDictBase, target_weight: float | None) -> UpdateResult:
        signature, state, data = self._inspect(batch, target_weight)
        traced = self.graphs.get(signature)
        worthwhile = traced is None and (signature in self._seen or len(self._seen) >= _MAX_SIGNATURES)
        if worthwhile and self._can_compile():
            traced = self._compile(batch, state, target_weight)
            # Tracing ran the networks, which may have rebound attributes of their own.
            self.graphs[self._inspect(batch, target_weight)[0]] = traced
        if traced is None:
            result = self.step(batch, target_weight)
            if self._eager_reason is None:
                self._find_modules()
                self._seen.add(self._inspect(batch, target_weight)[0])
            return result
        result = traced(state, data, target_weight)
        if math.isnan(result.loss):
            self._raise_cause(batch, result)
        return result

    def _raise_cause(self, batch: TensorDictBase, result: UpdateResult) -> None:
        """A loss can explain a bad batch only when it runs eagerly, so give it the chance."""
        with self.step.keeping_statistics_on_error():
            self.step.gradients(batch)
            raise result.non_finite_error()

    def _find_modules(self) -> None:
        loss = self.step.loss
        # TorchRL keeps networks outside the module tree, and their parameters inside it.
        networks = [x for part in loss.modules() for x in vars(part).values() if isinstance(x, nn.Module)]
        self._holders = list(loss.modules())
        configured = [part for part in self._holders if not isinstance(part, TensorDictBase)]
        configured += [part for network in networks for part in network.modules()]
        self._settings = [
            (vars(module), name)
            for module in dict.fromkeys(configured)
            for name, value in vars(module).items()
            if isinstance(value, (*_PLAIN, Tensor)) or (value is None and not name.startswith("_"))
        ]

    def _inspect(
        self, batch: TensorDictBase, target_weight: float | None
    ) -> tuple[Hashable, list[Tensor], list[Tensor]]:
        step = self.step
        state = optimizers.optimizer_tensors(step.optimizer) + _torch_internals.own_tensors(self._holders)
        data = _leaves(batch)
        signature = (
            tuple((x.shape, x.stride(), x.dtype, x.device, x.requires_grad) for x in state),
            tuple((key, x.shape, x.dtype, x.device) for key, x in data.items()),
            batch.batch_size,
            tuple(batch.names),
            tuple(_frozen(holder.get(name)) for holder, name in self._settings),
            str(list(vars(step.loss.tensor_keys).values())),
            step.loss.loss_mask_key,
            tuple(map(id, step.loss.children())),  # a new value estimator, say
            optimizers.frozen_values(step.optimizer),
            step.clipping,
            target_weight is None,
        )
        return signature, state, [x.contiguous() for x in data.values()]

    def _can_compile(self) -> bool:
        if self._eager_reason is None:
            if len(self.graphs) >= _MAX_GRAPHS or len(self._seen) >= _MAX_SIGNATURES:
                self._eager_reason = "batch shapes or settings keep changing"
            elif optimizers.counts_in_python(self.step.optimizer):
                self._eager_reason = "the optimizer keeps Python numbers in its state"
            elif not _torch_internals.has_cpp_compiler():
                self._eager_reason = "no C++ compiler was found (install g++ or set CXX)"
            if self._eager_reason is not None:
                warnings.warn(f"Running updates eagerly, because {self._eager_reason}.", stacklevel=4)
        return self._eager_reason is None

    def _compile(self, batch: TensorDictBase, state: list[Tensor], weight: float | None) -> "_TracedStep":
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

    def __init__(
        self, step: Step, batch: TensorDictBase, state: list[Tensor], target_weight: float | None
    ) -> None:
        self._step = step
        self._device = state[0].device
        # Each leaf gets its own memory, or two keys that share a tensor today would share an input for good.
        batch = batch.clone(False)
        for key, leaf in _leaves(batch).items():
            batch.set(key, leaf.detach().clone(memory_format=torch.contiguous_format))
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

        self._graph = Graph(update, [*state, *_leaves(batch).values(), numbers])

    def __call__(self, state: list[Tensor], data: list[Tensor], target_weight: float | None) -> UpdateResult:
        values = iter(self._graph([*state, *data, self._numbers(target_weight)]))
        loss = next(values).item()
        priority = next(values) if self._has_priority else None
        return UpdateResult(loss, {name: next(values) for name in self._names}, priority, list(values))

    def _numbers(self, target_weight: float | None) -> Tensor:
        numbers = [*optimizers.scheduled_values(self._step.optimizer), target_weight or 0.0]
        return torch.tensor(numbers, dtype=torch.float64, device=self._device)


def _frozen(value: Any) -> Hashable:
    """What a graph has fixed of a module's attribute: a plain value itself, and anything else's identity."""
    return value if value is None or isinstance(value, _PLAIN) else id(value)


def _without_denormals(tensor: Tensor) -> Tensor:
    """Momentum of an idle weight decays into the denormal range and stays there, where CPUs are slow."""
    if tensor.dtype not in (torch.float32, torch.float64):
        return tensor
    return torch.where(tensor.abs() < torch.finfo(tensor.dtype).tiny, 0, tensor)


def _leaves(batch: TensorDictBase) -> dict[Any, Tensor]:
    return {key: value for key, value in batch.items(True, True) if isinstance(value, Tensor)}
