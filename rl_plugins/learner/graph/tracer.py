"""Write down the tensor operations of one run of a function.

PyTorch's ``make_fx`` patches ``nn.Module`` for the whole process. These modes belong to the calling thread.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from rl_plugins.functional.acting import require_valid_action
from rl_plugins.learner.graph import internals
from rl_plugins.objectives.base.multi_step import require_end_flags

aten = torch.ops.aten
Rewrites = Mapping[Any, Callable[..., Tensor | None]]
_READS = "it reads a tensor in Python, as by .item(), boolean indexing or a branch"


def trace(
    function: Callable[[], Sequence[Tensor]], known: list[Tensor], rewrites: Rewrites
) -> tuple[fx.Graph, list[int]]:
    """Run ``function``. Returns its graph, and the position in ``known`` of each of the graph's inputs.

    Any other tensor that it reads is appended to ``known``, so that no tensor is frozen into the graph.
    """
    tracer = _Tracer(known, rewrites)
    # Dynamo would give up for good on any function that it met under the tracer.
    with (
        torch.compiler.set_stance("force_eager"),
        internals.torchrl_as_under_dynamo(),
        _TraceableCalls(),
        tracer,
    ):
        outputs = function()
    graph = tracer.graph
    graph.output([tracer.node_of(tensor) for tensor in outputs])
    graph.eliminate_dead_code()
    positions = {node: position for position, node in tracer.inputs.items()}
    for node in positions:
        if not node.users:
            graph.erase_node(node)
    return graph, [positions[node] for node in graph.find_nodes(op="placeholder")]


class _Tracer(internals.dispatch_mode_class()):  # type: ignore[misc]
    def __init__(self, known: list[Tensor], rewrites: Rewrites) -> None:
        super().__init__()
        self.graph, self.known, self.rewrites = fx.Graph(), known, rewrites
        self.inputs: dict[int, fx.Node] = {}
        self._made: dict[int, tuple[fx.Node, Tensor]] = {}  # holding a tensor keeps its id from being reused
        self._literals: set[int] = set()  # addresses of scalars that depend on Python numbers alone

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in self.rewrites and not kwargs:
            with self:
                if (rewritten := self.rewrites[func](*args)) is not None:
                    return rewritten
        leaves: list[Any] = []
        fx.node.map_aggregate((args, kwargs), leaves.append)
        operands = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        is_literal = func is aten.lift_fresh.default or (
            bool(operands)
            and torch.Tag.nondeterministic_seeded not in func.tags
            and all(x.data_ptr() in self._literals for x in operands)
        )
        if not is_literal and _reads_values(func, args):
            raise RuntimeError(_READS)
        if func.namespace == "profiler":
            return func(*args, **kwargs)
        func = aten.clone.default if func is aten.lift_fresh.default else func
        arguments: Any = fx.node.map_aggregate((tuple(args), kwargs), self._argument)
        result = func(*args, **kwargs)
        self._note(result, self.graph.call_function(func, *arguments), is_literal)
        return result

    def _argument(self, value: Any) -> Any:
        return self.node_of(value) if isinstance(value, Tensor) else value

    def _note(self, result: Any, node: fx.Node, is_literal: bool) -> None:
        if isinstance(result, Tensor):
            self._made[id(result)], node.meta["is_cpu"] = (node, result), result.is_cpu
            is_literal = is_literal and result.numel() == 1
            (self._literals.add if is_literal else self._literals.discard)(result.data_ptr())
        elif isinstance(result, list | tuple):
            for index, part in enumerate(result):
                self._note(part, self.graph.call_function(operator.getitem, (node, index)), is_literal)

    def node_of(self, tensor: Tensor) -> fx.Node:
        if id(tensor) not in self._made:
            position = _position(tensor, self.known)
            if position not in self.inputs:
                with self.graph.inserting_before():
                    self.inputs[position] = self.graph.placeholder(f"input_{position}")
            node, whole = self.inputs[position], self.known[position]
            if (tensor.shape, tensor.stride()) != (whole.shape, whole.stride()):
                view = (node, list(tensor.shape), list(tensor.stride()))
                node = self.graph.call_function(aten.as_strided.default, view)
            self._made[id(tensor)] = node, tensor
        return self._made[id(tensor)][0]


def _reads_values(func: Any, args: Any) -> bool:
    if func is aten.index.Tensor:
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    return torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags


def _position(value: Tensor, known: list[Tensor]) -> int:
    """The first of ``known`` that ``value`` is a view of, since losses cache aliases of their parameters."""
    for position, tensor in enumerate(known):
        same_start = (tensor.data_ptr(), tensor.dtype) == (value.data_ptr(), value.dtype)
        if same_start and _span(value) <= _span(tensor):
            return position
    known.append(value)
    return len(known) - 1


def _span(tensor: Tensor) -> int:
    return sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


class _TraceableCalls(TorchFunctionMode):
    """Handles the calls that would read a tensor, or change one, unseen by the dispatcher."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (require_valid_action, require_end_flags) or internals.is_distribution_check(func):
            return True
        if func in (Tensor.tolist, Tensor.numpy, Tensor.__array__):
            raise RuntimeError(_READS)
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            if (args[0].shape, args[0].dtype) != (args[1].shape, args[1].dtype):
                raise RuntimeError("it gives a tensor's .data another shape or dtype")
            args[0].data.copy_(args[1])
            return None
        if func is Tensor.backward and kwargs.get("inputs"):  # accumulating would copy every gradient
            found = torch.autograd.grad(args[0], kwargs["inputs"], allow_unused=True)
            for parameter, gradient in zip(kwargs["inputs"], found, strict=True):
                if gradient is not None and gradient.stride() != parameter.stride():  # as accumulating does
                    gradient = torch.empty_like(parameter).copy_(gradient)
                parameter.grad = gradient
            return None
        if func is torch.nn.functional.one_hot and args:  # it reads its input to check the range
            n_classes = args[1] if len(args) > 1 else kwargs.get("num_classes", -1)
            if n_classes > 0:
                return args[0].new_zeros((*args[0].shape, n_classes)).scatter(-1, args[0].unsqueeze(-1), 1)
        return func(*args, **kwargs)
