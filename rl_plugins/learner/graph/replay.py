"""Run a traced graph operation by operation, with no compiler."""

import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from rl_plugins.learner.graph import internals

_VIEWS = ("t.", "transpose.", "detach.", "view.", "expand.", "select.", "slice.", "unbind.", "unsqueeze.")


def replayed(
    graph: fx.Graph, example: Sequence[Tensor], varying: Collection[int]
) -> Callable[[list[Tensor]], Sequence[Tensor]]:
    """``graph`` as one flat Python function. Only the inputs at ``varying`` change from call to call.

    Views of the others, such as a transposed weight, are taken once.
    """
    names: dict[str, Any] = {"below_autograd": internals.below_autograd()}
    inputs = graph.find_nodes(op="placeholder")
    lines = [f"{node.name} = inputs[{i}]" for i, node in enumerate(inputs) if i in varying]
    names |= {node.name: example[i] for i, node in enumerate(inputs) if i not in varying}

    def text(value: Any) -> str:
        if isinstance(value, fx.Node):
            return value.name
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(text, value))}]"
        names[name := f"constant_{len(names)}"] = value
        return name

    for node in graph.nodes:
        if node.op == "output":
            lines.append(f"return {text(node.args[0])}")
        elif node.op == "call_function":
            target: Any = node.target
            arguments = [*map(text, node.args), *(f"{key}={text(x)}" for key, x in node.kwargs.items())]
            call = f"{text(getattr(target, 'op', target))}({', '.join(arguments)})"
            if target is torch.ops.aten.detach.default:
                call = arguments[0]
            is_view = target is operator.getitem or target.__name__.startswith(_VIEWS)
            if is_view and all(source.name in names for source in node.all_input_nodes):
                names[node.name] = eval(call, names)
            else:
                lines.append(f"{node.name} = {call}")
    exec("def run(inputs):\n with below_autograd():\n  " + "\n  ".join(lines), names)
    return names["run"]
