"""A compiled graph returns new values for the inputs that it would change, and they are copied afterwards.

Left to update inputs in place, Inductor in torch 2.11 can overwrite Adam's momentum before its last read,
which silently gives wrong weights.
"""

from collections.abc import Callable, Collection, Sequence
from itertools import repeat
from operator import setitem
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from rl_plugins.learner.graph import internals

Code = Callable[[list[Tensor]], Sequence[Tensor]]


def return_writes(graph: torch.fx.Graph) -> list[int]:
    """Make the graph write to copies of its inputs, and return those first. Gives the inputs' positions."""
    written = {_viewed(node) for node in graph.nodes if _is_in_place(node)}
    written |= {_viewed(node.kwargs.get("out")) for node in graph.nodes}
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


def writing_back(
    code: Code,
    written: Sequence[int],
    example: Sequence[Tensor],
    varying: Collection[int],
    scratch: Sequence[Tensor | None] = (),
) -> Code:
    """``code``, with its first outputs copied into the inputs at ``written`` instead of returned.

    Where both tensors are the same in every call, their bytes are copied directly. For a small tensor, that
    takes a third of the time of ``copy_``. The result is valid only until an input's memory moves, which a
    ``Snapshot`` notices.

    Args:
        varying: the inputs that differ from ``example`` in a call.
        scratch: for each of those outputs, the tensor that it always is or None.
    """
    if not (n_written := len(written)):
        return code
    direct = {
        index: (example[position], source)
        for index, (position, source) in enumerate(zip(written, scratch, strict=False))
        if source is not None and position not in varying and _are_alike(example[position], source)
    }
    changed = [destination for destination, _ in direct.values()]
    into: list[Any] = list(map(_bytes, changed))
    out_of = [_bytes(source) for _, source in direct.values()]
    others = [index for index in range(n_written) if index not in direct]
    copy_all, whole, count_change = internals.copier(), slice(None), torch.autograd.graph.increment_version

    def call(inputs: list[Tensor]) -> Sequence[Tensor]:
        destinations = [inputs[written[index]] for index in others]  # the code empties the list
        outputs = code(inputs)
        any(map(setitem, into, repeat(whole), out_of))
        count_change(changed)  # so that autograd refuses a backward pass through the old values
        if others:
            copy_all(destinations, [outputs[index] for index in others])
        return outputs[n_written:]

    return call


def _are_alike(first: Tensor, second: Tensor) -> bool:
    same_form = first.shape == second.shape and first.dtype == second.dtype
    return same_form and first.numel() > 0 and first.is_contiguous() and second.is_contiguous()


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data


def _is_in_place(node: Node) -> bool:
    return getattr(node.target, "__name__", "").partition(".")[0].endswith("_")


def _viewed(node: Any) -> Any:
    """The node whose memory ``node`` is a view of."""
    while isinstance(node, Node) and (_is_in_place(node) or getattr(node.target, "is_view", False)):
        node = node.args[0]
    return node if isinstance(node, Node) else None
