"""Every use of PyTorch's private or experimental names. ``tests/test_host_internals.py`` covers them."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from types import CodeType, FunctionType, MethodType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
from torch.overrides import TorchFunctionMode
from torchrl.objectives import LossModule

from rl_plugins._source import without_calls

Slot = tuple[dict[Any, Any], Any]  # a dictionary, and a key into it


def is_tracing() -> bool:
    """Whether code is being recorded into a graph, where reading a tensor's value is an error."""
    return torch.compiler.is_compiling() or get_proxy_mode() is not None


def record(function: Callable[[], Any]) -> GraphModule:
    """Run ``function`` once and return its operations. The tensors it touches become graph attributes."""
    # TorchRL's PPO branches on its entropy's value, unless it takes the tracer for Dynamo.
    as_dynamo = patch("torchrl.objectives.ppo.is_dynamo_compiling", lambda: True)
    with without_distribution_checks(), _TraceableOneHot(), as_dynamo:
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


class GeneratedCode:
    """The Python function that Inductor wrote for a graph on the CPU. It takes a list of the inputs."""

    _NAMES = ("empty_strided_cpu", "reinterpret_tensor")

    def __init__(self, call: Any) -> None:
        self._call = call
        self._rewritten: dict[tuple[bool, ...], CodeType] = {}
        self.allocate, self.view = (call.__globals__[name] for name in self._NAMES)

    @classmethod
    def behind(
        cls, compiled: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]
    ) -> "GeneratedCode | None":
        """The code, if one run of ``compiled`` shows that its wrappers only pass inputs and outputs along."""
        from torch._inductor.output_code import CompiledFxGraph

        original, calls = CompiledFxGraph.__call__, []

        def spy(graph: Any, arguments: list[Tensor]) -> Any:
            given, returned = list(arguments), original(graph, arguments)
            calls.append((graph.current_callable, [*given, None, *returned]))
            return returned

        with patch.object(CompiledFxGraph, "__call__", spy):
            outside = [*inputs, None, *compiled(*inputs)]
        if len(calls) != 1 or list(map(id, calls[0][1])) != list(map(id, outside)):
            return None
        call = calls[0][0]
        is_generated = all(name in getattr(call, "__globals__", ()) for name in cls._NAMES)
        return cls(call) if is_generated else None

    def using(self, allocate: Any, view: Any) -> Callable[[list[Tensor]], Sequence[Tensor]]:
        """A copy of the function that gets its buffers and views from these."""
        return self._copy(self._call.__code__, dict(zip(self._NAMES, (allocate, view), strict=True)))

    def reusing(self, kept: Sequence[Tensor | None]) -> Callable[[list[Tensor]], Sequence[Tensor]]:
        """A copy in which the i-th buffer or view is ``kept[i]``, unless that is None."""
        pattern = tuple(tensor is not None for tensor in kept)
        if pattern not in self._rewritten:
            self._rewritten[pattern] = without_calls(self._call, self._NAMES, pattern)
        return self._copy(self._rewritten[pattern], {f"kept_{i}": tensor for i, tensor in enumerate(kept)})

    def _copy(self, code: CodeType, names: dict[str, Any]) -> Callable[[list[Tensor]], Sequence[Tensor]]:
        function = FunctionType(code, {**self._call.__globals__, **names})
        return MethodType(function, self._call.__self__) if isinstance(self._call, MethodType) else function


def replay_graph(graph: GraphModule, inputs: Sequence[Tensor]) -> Callable[..., Sequence[Tensor]]:
    """The graph's operations as they stand, run by TorchScript's interpreter: twice as fast as by Python.

    This runs the graph once.
    """
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*torch.jit")  # deprecated, but in every supported release
        traced = torch.jit.trace(
            lambda *given: tuple(graph.forward(*given)), tuple(inputs), check_trace=False
        )

    def replay(*given: Tensor) -> Sequence[Tensor]:
        # Fusing would change the rounding. Autograd has nothing to do here, and its layers cost a sixth.
        with torch.jit.optimized_execution(False), torch._C._AutoDispatchBelowADInplaceOrView():
            return traced(*given)

    return replay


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


def children(module: nn.Module) -> dict[str, Any]:
    """The dictionary in which ``module`` keeps its children."""
    return module._modules


def registered_slots(modules: Sequence[nn.Module]) -> list[Slot]:
    """Where ``modules`` keep their parameters, buffers and children."""
    slots: list[Slot] = []
    for module in modules:
        for name in ("_parameters", "_buffers", "_modules"):
            registry = getattr(module, name)
            slots += [(registry, key) for key in registry]
            # TensorDictParams replaces its registries.
            if not type(module).__module__.startswith("torch.nn."):
                slots.append((vars(module), name))
    return slots


class Hooks:
    """Whether Python code is hooked into ``modules`` or ``tensors``, which a graph would not call."""

    def __init__(self, modules: Sequence[nn.Module], tensors: Sequence[Tensor]) -> None:
        kinds = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
        self._registries = [getattr(module, f"_{kind}") for module in modules for kind in kinds]
        self._registries += [getattr(nn.modules.module, f"_global_{kind}") for kind in kinds]
        self._tensors = tensors
        # Every TorchRL loss has one that only warns.
        hooks = (hook for registry in self._registries for hook in registry.values())
        self._harmless = sum(getattr(hook, "__module__", "") == LossModule.__module__ for hook in hooks)

    def any(self) -> bool:
        hooked = sum(map(len, self._registries)) > self._harmless
        return hooked or any(map(attrgetter("_backward_hooks"), self._tensors))


def set_mode(module: nn.Module, training: bool) -> None:
    """``module.train(training)``, several times faster."""
    if type(module).train is not nn.Module.train or "train" in vars(module):
        module.train(training)
        return
    vars(module)["training"] = training
    for child in module._modules.values():
        if child is not None:
            set_mode(child, training)


def submodules(module: nn.Module) -> list[nn.Module]:
    """``module.modules()``, several times faster. A module that is registered twice comes twice."""
    found = [module]
    for parent in found:
        found += [child for child in parent._modules.values() if child is not None]
    return found


@contextmanager
def without_distribution_checks() -> Iterator[None]:
    """A distribution checks its arguments by reading them, which is slow and cannot be traced."""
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
