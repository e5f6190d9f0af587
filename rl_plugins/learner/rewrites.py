"""Rewrite operations whose call costs more than their work into ones that Inductor fuses."""

import torch
from torch import Tensor
from torch.fx import Graph, Node

aten = torch.ops.aten
_SMALL_PRODUCT = 32_768  # multiplications


def fuse_small_operations(graph: Graph) -> None:
    """A small network's acting step becomes a single C++ loop nest."""
    for node in list(graph.nodes):
        with graph.inserting_before(node):
            replacement = None
            if node.target in (aten.mm.default, aten.addmm.default) and not node.kwargs:
                replacement = _product(graph, node)
            elif node.target is aten.multinomial.default and node.args[1] == 1 and not node.kwargs:
                replacement = _draw(graph, node.args[0])  # type: ignore[arg-type]
        if replacement is not None:
            node.replace_all_uses_with(replacement)
            graph.erase_node(node)


def _product(graph: Graph, node: Node) -> Node | None:
    *bias, left, right = node.args
    a, b = (getattr(operand, "meta", {}).get("val") for operand in (left, right))
    if not (isinstance(a, Tensor) and isinstance(b, Tensor) and a.is_cpu):
        return None
    if a.numel() * b.shape[1] > _SMALL_PRODUCT:
        return None
    call = graph.call_function
    # The sum runs along whichever dimension of the right operand is contiguous, or across it.
    if b.stride(0) == 1:
        terms = call(
            aten.mul.Tensor, (call(aten.unsqueeze.default, (left, 1)), call(aten.t.default, (right,)))
        )
        total = call(aten.sum.dim_IntList, (terms, [2]))
    else:
        terms = call(aten.mul.Tensor, (call(aten.unsqueeze.default, (left, 2)), right))
        total = call(aten.sum.dim_IntList, (terms, [1]))
    total = call(aten.add.Tensor, (total, bias[0])) if bias else total
    total = call(aten.clone.default, (total,), {"memory_format": torch.contiguous_format})
    total.meta["val"] = node.meta.get("val")
    return total


def _draw(graph: Graph, weights: Node) -> Node:
    """The draw that ``multinomial`` makes, from the same random numbers, without its checks."""
    call = graph.call_function
    noise = call(aten.exponential_.default, (call(aten.empty_like.default, (weights,)),))
    return call(aten.argmax.default, (call(aten.div.Tensor, (weights, noise)), -1, True))
