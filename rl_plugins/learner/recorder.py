"""Run a pass through a module from a record of its operations, without the Python around them."""

import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rl_plugins import _torch_internals
from rl_plugins.learner.cuda_graph import Call
from rl_plugins.learner.graph import Graph
from rl_plugins.learner.stock import is_stock
from rl_plugins.learner.watch import ModuleState, Watch

_MAX_GRAPHS = 4
_MAX_COUNTED = 32
Pack = Callable[[Sequence[Tensor]], Any]
Pass = Callable[[Sequence[Tensor]], tuple[Sequence[Tensor], Pack]]


class Recorder:
    """Keeps a graph for each form of input and each set of ``module``'s settings, and follows its weights.

    It runs the function itself while a hook, autocast or anomaly detection is on. It does so for good once
    ``module`` holds a user's code, whose Python state a graph would freeze, or if it cannot record.

    Args:
        compile: hand each record to Inductor. If not, a replay calls the same kernels in the same order as
            the function does, and so gives the same bits.
        patience: how many calls of one form run before it is recorded.
    """

    def __init__(self, module: nn.Module, compile: bool, patience: int = 0) -> None:
        self.module, self.compile, self.patience = module, compile, patience
        self.graphs: dict[Hashable, tuple[Graph, Pack]] = {}
        self._calls: Counter[Hashable] = Counter()
        self._gave_up = False
        self._watch = Watch()
        self._hooks = _torch_internals.Hooks([], [])
        self._ready: dict[Hashable, tuple[Call, Pack]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.module, self.compile, self.patience)

    def __call__(self, function: Pass, tensors: Sequence[Tensor], key: Hashable = None) -> Any:
        """``pack(outputs)``, where ``function(tensors)`` returns both. ``key`` is whatever else it reads."""
        found = None
        if not (self._gave_up or torch.is_anomaly_enabled() or _is_autocast(tensors[0])):
            form = (key, tuple([(x.shape, x.stride(), x.dtype, x.device) for x in tensors]))
            if not self._watch.unchanged():
                self._ready.clear()
            found = self._ready.get(form) or self._look_up(form, function, tensors)
        if found is None or self._hooks.any():
            outputs, pack = function(tensors)
            return pack(outputs)
        return found[1](found[0](tensors))

    def _look_up(self, form: Hashable, function: Pass, tensors: Sequence[Tensor]) -> tuple[Call, Pack] | None:
        if len(self._calls) > _MAX_COUNTED:
            self._calls.clear()
        self._calls[form] += 1
        if self._calls[form] <= self.patience or self._hooks.any():
            return None
        state = ModuleState(self.module)
        if not all(map(is_stock, state.parts)):
            self._gave_up = True
            return None
        self._hooks = _torch_internals.Hooks(state.parts, state.tensors)
        if self._hooks.any():
            return None
        if (recorded := self.graphs.get((form, state.signature))) is None:
            if (recorded := self._record(state, function, tensors)) is None:
                self._gave_up = True
                return None
            state = ModuleState(self.module)  # recording may have rebound attributes
            self.graphs[form, state.signature] = recorded
        self._watch = Watch(state.slots, state.tensors, state.closed)
        self._ready[form] = recorded[0].bind(state.tensors), recorded[1]
        return self._ready[form]

    def _record(
        self, state: ModuleState, function: Pass, tensors: Sequence[Tensor]
    ) -> tuple[Graph, Pack] | None:
        if self.compile and not _torch_internals.has_cpp_compiler():
            return None  # the learner says so
        reason, packs = "its inputs or settings keep changing", []
        # Each input gets its own memory, or two that share a tensor today would share an input for good.
        data = [tensor.detach().clone() for tensor in tensors]

        def run() -> list[Tensor]:
            outputs, pack = function(data)
            packs.append(pack)
            return list(outputs)

        if [x.stride() for x in data] != [x.stride() for x in tensors]:
            reason = "an input is not dense in memory"
        elif len(self.graphs) < _MAX_GRAPHS:
            try:
                return Graph(run, state.tensors, data, self.compile), packs[0]
            except (RuntimeError, TypeError) as error:
                reason = f"tracing said: {error}"
        if self.compile:  # a replay that is lost changes nothing but the speed
            warnings.warn(f"Running {type(self.module).__name__} eagerly, because {reason}.", stacklevel=4)
        return None


def _is_autocast(example: Tensor) -> bool:
    return torch.is_autocast_enabled("cpu" if example.is_cpu else example.device.type)
