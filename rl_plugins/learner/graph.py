"""Compile a function that reads and writes tensors in place, without freezing any of them."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from rl_plugins._torch_internals import GeneratedCode, compile_graph, copy_all, record, replay_graph
from rl_plugins.learner.buffer_pool import PooledCode
from rl_plugins.learner.cuda_graph import Call, captured
from rl_plugins.learner.rewrites import fuse_small_operations
from rl_plugins.learner.watch import requires_grad


class Graph:
    """``function`` as one graph: compiled, or replayed operation by operation.

    Wherever ``function`` touched a tensor of ``state`` or ``data``, a call uses the one in the same position
    of what it is given, which must have the same shape, strides, dtype and device. Building leaves the
    tensors and the random generators as they were.
    """

    def __init__(
        self,
        function: Callable[[], list[Tensor]],
        state: Sequence[Tensor],
        data: Sequence[Tensor],
        compile: bool = True,
    ) -> None:
        tensors = [*state, *data]
        with restoring(tensors):
            graph = record(function)
        self._draws_on_cpu = any(map(_draws_on_cpu, graph.graph.nodes))
        if compile:
            fuse_small_operations(graph.graph)
        used, self._others = _lift_attributes(graph, tensors)
        self._state_used = [position for position in used if position < len(state)]
        self._data_used = [position - len(state) for position in used if position >= len(state)]
        self._written = _return_writes(graph.graph)
        graph = GraphModule(graph, graph.graph)  # sheds the attributes that are inputs now
        inputs = [tensors[position] for position in used] + self._others
        with restoring([*tensors, *self._others]), torch.no_grad():
            inputs = [tensor.detach() for tensor in inputs]
            self._compiled = (compile_graph if compile else replay_graph)(graph, inputs)
            on_cpu = compile and all(tensor.is_cpu for tensor in inputs)
            self._code = GeneratedCode.behind(self._compiled, inputs) if on_cpu else None

    def bind(self, state: Sequence[Tensor], capture_on: Sequence[Tensor] | None = None) -> Call:
        """A function of the data alone. With ``capture_on``, an example of that data, it is a CUDA graph."""
        fixed = [state[position].detach() for position in self._state_used]
        others = [tensor.detach() for tensor in self._others]
        compiled, used, written = self._compiled, self._data_used, self._written
        if self._code is not None:
            compiled = PooledCode(self._code, [*fixed, *others], len(written))

        def run(data: Sequence[Tensor]) -> Sequence[Tensor]:
            if any(map(requires_grad, data)):
                data = [tensor.detach() for tensor in data]
            inputs = [*fixed, *map(data.__getitem__, used), *others]
            outputs = compiled(*inputs)
            if written:
                copy_all(list(map(inputs.__getitem__, written)), outputs[: len(written)])
            return outputs[len(written) :]

        if capture_on is None:
            return run
        reason = "one of its tensors is on the CPU"
        if not self._draws_on_cpu and all(tensor.is_cuda for tensor in (*fixed, *others, *capture_on)):
            try:
                with restoring([*fixed, *others]):
                    return captured(run, capture_on)
            except RuntimeError as error:
                reason = f"capturing said: {error}"
        warnings.warn(f"The compiled update runs without a CUDA graph, because {reason}.", stacklevel=2)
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


def _lift_attributes(module: GraphModule, tensors: Sequence[Tensor]) -> tuple[list[int], list[Tensor]]:
    """Turn the graph's tensor attributes into inputs, which Inductor cannot fold into constants.

    Returns the positions in ``tensors`` of the first inputs, and the remaining inputs themselves.
    Matching is by memory, since TorchRL's losses cache detached aliases of their parameters.
    """
    graph = module.graph
    graph.eliminate_dead_code()
    known = list(tensors)
    readers: dict[int, list[tuple[Node, Tensor]]] = {}
    for node in graph.find_nodes(op="get_attr"):
        value = getattr(module, node.target)
        if isinstance(value, Tensor):
            readers.setdefault(_position(value, known), []).append((node, value))
    positions = sorted(readers)
    for position in reversed(positions):
        with graph.inserting_before(next(iter(graph.nodes))):
            placeholder = graph.placeholder(f"input_{position}")
        for node, value in readers[position]:
            source = placeholder
            if not value.is_set_to(known[position]):
                with graph.inserting_before(node):
                    view = (placeholder, list(value.shape), list(value.stride()))
                    source = graph.call_function(torch.ops.aten.as_strided.default, view)
            node.replace_all_uses_with(source)
            graph.erase_node(node)
    graph.set_codegen(torch.fx.graph.CodeGen())
    return [position for position in positions if position < len(tensors)], known[len(tensors) :]


def _return_writes(graph: torch.fx.Graph) -> list[int]:
    """Make the graph write to copies of its inputs, and return those first. Gives the inputs' positions.

    Left to update inputs in place, Inductor in torch 2.11 can overwrite Adam's momentum before its last read,
    which silently gives wrong weights.
    """
    written = {_viewed(node) for node in graph.nodes if _is_in_place(node)}
    inputs = graph.find_nodes(op="placeholder")
    positions = [position for position, node in enumerate(inputs) if node in written]
    copies = []
    for position in positions:
        with graph.inserting_after(inputs[-1]):
            copy = graph.call_function(torch.ops.aten.clone.default)
        inputs[position].replace_all_uses_with(copy)
        copy.args = (inputs[position],)
        copies.append(copy)
    (output,) = graph.find_nodes(op="output")
    output.args = ([*copies, *output.args[0]],)
    return positions


def _draws_on_cpu(node: Node) -> bool:
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return is_random and getattr(node.meta.get("val"), "is_cpu", False)


def _is_in_place(node: Node) -> bool:
    return getattr(node.target, "__name__", "").partition(".")[0].endswith("_")


def _viewed(node: Any) -> Any:
    """The node whose memory ``node`` is a view of."""
    while isinstance(node, Node) and (_is_in_place(node) or getattr(node.target, "is_view", False)):
        node = node.args[0]
    return node if isinstance(node, Node) else None


def _position(value: Tensor, known: list[Tensor]) -> int:
    """The first of ``known`` that ``value`` is a view of. If there is none, it joins them."""
    for position, tensor in enumerate(known):
        same_start = (tensor.data_ptr(), tensor.dtype) == (value.data_ptr(), value.dtype)
        if same_start and _span(value) <= _span(tensor):
            return position
    known.append(value)
    return len(known) - 1


def _span(tensor: Tensor) -> int:
    return sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
