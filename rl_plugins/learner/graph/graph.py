"""Turn a function that reads and writes tensors in place into a graph, without freezing any of them."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from rl_plugins.learner.graph import internals
from rl_plugins.learner.graph.background import Build
from rl_plugins.learner.graph.cuda import Call, captured
from rl_plugins.learner.graph.pool import Pool
from rl_plugins.learner.graph.replay import replayed
from rl_plugins.learner.graph.rewrites import REWRITES
from rl_plugins.learner.graph.watch import requires_grad
from rl_plugins.learner.graph.write_back import Code, return_writes, writing_back


class Graph:
    """``function`` as one graph: compiled, or replayed operation by operation.

    Wherever ``function`` touched a tensor of ``state`` or ``data``, a call uses the one in the same position
    of what it is given, which must have the same shape, strides, dtype and device. Building leaves the
    tensors and the random generators as they were.

    With ``in_background``, another process compiles it. Call ``finish`` once ``build`` has stopped running.
    """

    def __init__(
        self,
        function: Callable[[], Sequence[Tensor]],
        state: Sequence[Tensor],
        data: Sequence[Tensor],
        compile: bool,
        in_background: bool = False,
    ) -> None:
        from rl_plugins.learner.graph.tracer import trace  # its base class is private

        known = [*state, *data]
        with internals.BUILDING:
            with restoring([*state, *data]):
                self._graph, self._positions = trace(function, known, REWRITES if compile else {})
            self._rest = [tensor.detach() for tensor in known[len(state) :]]
            self._varying = [
                (index, position - len(state))
                for index, position in enumerate(self._positions)
                if 0 <= position - len(state) < len(data)
            ]
            self._n_data, self._written = len(data), return_writes(self._graph) if compile else []
            self._compiled: Any = None
            self._code: internals.GeneratedCode | None = None
            self._example = self._inputs(state) if compile else []
            self.build = Build(self._graph, self._example) if in_background else None
            if compile and not in_background:
                self.finish()

    def _inputs(self, state: Sequence[Tensor]) -> list[Tensor]:
        known = [*state, *self._rest]
        return [known[position].detach() for position in self._positions]

    def finish(self) -> None:
        """Compile, or read what was compiled from the cache."""
        inputs, self._example, self.build = self._example, [], None
        with internals.BUILDING, restoring(inputs), torch.no_grad():
            self._compiled = internals.compile_graph(GraphModule(nn.Module(), self._graph), inputs)
            if all(tensor.is_cpu for tensor in inputs):
                self._code = internals.GeneratedCode.behind(self._compiled, inputs)

    def _callable(self, example: list[Tensor]) -> Code:
        varying, written = {index for index, _ in self._varying}, self._written
        if self._compiled is None:
            return replayed(self._graph, example, varying)
        if self._code is None:
            return writing_back(lambda inputs: self._compiled(*inputs), written, example, varying)
        constant = [tensor for index, tensor in enumerate(example) if index not in varying]
        with restoring(example):
            pool = Pool(self._code, example, constant, len(written))
        code = self._code.reusing(pool.kept, pool.kernels)
        return writing_back(code, written, example, varying, pool.scratch)

    def bind(self, state: Sequence[Tensor], capture: bool = False, what: str = "update") -> Call:
        """A function of the data alone. With ``capture``, it is a CUDA graph."""
        example, varying = self._inputs(state), self._varying
        call = self._callable(example)

        def run(data: Sequence[Tensor]) -> Sequence[Tensor]:
            if any(map(requires_grad, data)):
                data = [tensor.detach() for tensor in data]
            inputs = example.copy()
            for index, position in varying:
                inputs[index] = data[position]
            return call(inputs)

        if not capture:
            return run
        reason = "one of its tensors is on the CPU"
        data = self._rest[: self._n_data]
        if not any(map(_draws_on_cpu, self._graph.nodes)) and all(x.is_cuda for x in (*example, *data)):
            try:
                with internals.BUILDING, restoring(example):
                    return captured(run, data)
            except RuntimeError as error:
                reason = f"capturing said: {error}"
        warnings.warn(f"The compiled {what} runs without a CUDA graph, because {reason}.", stacklevel=2)
        return run


@contextmanager
def restoring(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Afterwards, ``tensors`` and the random generators are as they were before."""
    saved = [tensor.detach().clone() for tensor in tensors]
    with torch.random.fork_rng(devices=list({tensor.device for tensor in tensors if tensor.is_cuda})):
        try:
            yield
        finally:
            for tensor, value in zip(tensors, saved, strict=True):
                if not torch.equal(tensor, value):  # an expanded constant cannot be written
                    tensor.detach().copy_(value)


def _draws_on_cpu(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) and node.meta.get(
        "is_cpu", False
    )
