"""Every use of PyTorch's private or experimental names. ``tests/test_host_internals.py`` covers them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
from torch.overrides import TorchFunctionMode


def is_tracing() -> bool:
    """Whether code is being recorded into a graph, where reading a tensor's value is an error."""
    return torch.compiler.is_compiling() or get_proxy_mode() is not None


def record(function: Callable[[], Any]) -> GraphModule:
    """Run ``function`` once and return its operations. The tensors it touches become graph attributes."""
    with _without_distribution_checks(), _TraceableOneHot():
        return make_fx(function)()


def compile_graph(graph: GraphModule, inputs: Sequence[Tensor]) -> Callable[..., Sequence[Tensor]]:
    """Compile with Inductor directly: Dynamo's guards would cost as much as a small update."""
    from torch import _inductor

    # The optimizer's profiler marks would keep the graph out of the on-disk cache.
    for node in reversed(graph.graph.nodes):
        if getattr(node.target, "namespace", None) == "profiler":
            graph.graph.erase_node(node)
    graph.recompile()
    # The caller checks shapes and strides. Eager's generator keeps seeded runs the same in both modes.
    settings = {"size_asserts": False, "fallback_random": True}
    return _inductor.standalone_compile(
        graph, list(inputs), dynamic_shapes="from_example_inputs", options={"config_patches": settings}
    )


def copy_all(destinations: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """``destination.copy_(source)`` for every pair, in one call."""
    torch._foreach_copy_(list(destinations), list(sources))


def has_cpp_compiler() -> bool:
    """Whether Inductor finds a C++ compiler that works."""
    from torch._inductor.cpp_builder import get_cpp_compiler

    try:
        get_cpp_compiler()
    except RuntimeError:  # InvalidCxxCompiler is one
        return False
    return True


def own_tensors(modules: Sequence[nn.Module]) -> list[Tensor]:
    """The parameters and buffers that ``modules`` hold directly; far faster than ``parameters()``."""
    return [
        tensor
        for module in modules
        for holder in (module._parameters, module._buffers)
        for tensor in holder.values()
        if tensor is not None
    ]


@contextmanager
def _without_distribution_checks() -> Iterator[None]:
    validate = Distribution._validate_args
    Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(validate)


class _TraceableOneHot(TorchFunctionMode):
    """``one_hot`` reads its input to check the range. ``scatter`` checks that inside the kernel."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.nn.functional.one_hot and args:
            n_classes = args[1] if len(args) > 1 else kwargs.get("num_classes", -1)
            if n_classes > 0:
                return args[0].new_zeros((*args[0].shape, n_classes)).scatter(-1, args[0].unsqueeze(-1), 1)
        return func(*args, **kwargs)
