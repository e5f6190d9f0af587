"""Compile a function that reads and writes tensors in place, without freezing any of them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from rl_plugins._torch_internals import compile_graph, copy_all, record


class Graph:
    """``function`` as one compiled graph.

    Wherever ``function`` touched one of ``tensors``, a call uses the tensor in the same position of its
    argument, which must have the same shape, strides, dtype and device. Building leaves ``tensors`` and the
    random generators as they were.
    """

    def __init__(self, function: Callable[[], list[Tensor]], tensors: Sequence[Tensor]) -> None:
        saved = [tensor.detach().clone() for tensor in tensors]
        with torch.random.fork_rng(devices=list({t.device for t in tensors if t.is_cuda})):
            try:
                graph = record(function)
            finally:
                for tensor, value in zip(tensors, saved, strict=True):
                    tensor.detach().copy_(value)
            self._used, self._others = _lift_attributes(graph, tensors)
            self._written = _return_writes(graph.graph)
            graph = GraphModule(graph, graph.graph)  # sheds the attributes that are inputs now
            with torch.no_grad():
                self._compiled = compile_graph(graph, [tensor.detach() for tensor in self._inputs(tensors)])

    def __call__(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        inputs, n_written = self._inputs(tensors), len(self._written)
        with torch.no_grad():
            outputs = self._compiled(*inputs)
            if n_written:
                copy_all([inputs[position] for position in self._written], outputs[:n_written])
        return outputs[n_written:]

    def _inputs(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensors[position] for position in self._used] + self._others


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
