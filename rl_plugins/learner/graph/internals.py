"""Every use of PyTorch's private names. Each is looked up when needed, so a missing one costs only speed."""

import ast
import gc
import hashlib
import inspect
import textwrap
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from operator import attrgetter
from pathlib import Path
from types import FunctionType, MethodType
from typing import Any
from unittest.mock import patch

import torch
from filelock import FileLock
from torch import Tensor, nn
from torch.fx import GraphModule
from torch.optim import Optimizer
from torchrl.objectives import ppo

Slot = tuple[dict[Any, Any], Any]  # a dictionary, and a key into it
BUILDING = threading.RLock()  # Inductor keeps global state, as do the two patches below


def dispatch_mode_class() -> type:
    from torch.utils._python_dispatch import TorchDispatchMode

    return TorchDispatchMode


def is_distribution_check(function: Any) -> bool:
    """A distribution may check its arguments by reading them."""
    return function is getattr(torch, "_is_all_true", None)


@contextmanager
def torchrl_as_under_dynamo() -> Iterator[None]:
    """TorchRL's PPO branches on its entropy's value, unless it takes the tracer for Dynamo."""
    original, thread = ppo.is_dynamo_compiling, threading.get_ident()
    with patch.object(ppo, "is_dynamo_compiling", lambda: threading.get_ident() == thread or original()):
        yield


def compile_graph(graph: GraphModule, inputs: Sequence[Tensor]) -> Callable[..., Sequence[Tensor]]:
    """Compile with Inductor directly: Dynamo's guards would cost as much as a small update."""
    from torch._inductor import config, cpu_vec_isa, standalone_compile
    from torch._inductor.exc import InductorError
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    def build(trusts_cpu: bool) -> Any:
        # The caller checks shapes and strides. Eager's generator keeps seeded runs the same in both modes.
        # Preparing the patterns, which are for attention and the like, takes seconds.
        settings = {"size_asserts": False, "fallback_random": True, "pattern_matcher": False}
        settings |= {"use_joint_graph_passes": False} | ({"cpp.vec_isa_ok": True} if trusts_cpu else {})
        with config.patch(settings), _without_collecting_garbage():
            return standalone_compile(deepcopy(graph), list(inputs), dynamic_shapes="from_example_inputs")

    # Of several processes with the same graph, one builds it and the others then find it in the cache.
    digest = hashlib.sha256(f"{graph.code}{[(x.shape, x.dtype, x.device) for x in inputs]}".encode())
    with FileLock(Path(cache_dir(), f"{digest.hexdigest()}.lock")):
        if config.cpp.vec_isa_ok is None:
            # Test programs for each vector instruction set take half of a first build. Only an old compiler
            # fails them, and it fails this too.
            with suppress(InductorError):
                return build(trusts_cpu=True)
            cpu_vec_isa.valid_vec_isa_list.cache_clear()
        return build(trusts_cpu=False)


@contextmanager
def _without_collecting_garbage() -> Iterator[None]:
    """A build makes millions of objects, and searching them for cycles takes a tenth of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class GeneratedCode:
    """The Python function that Inductor wrote for a graph on the CPU. It takes a list of the inputs."""

    _NAMES = ("empty_strided_cpu", "reinterpret_tensor")

    def __init__(self, call: Any) -> None:
        self._call, self._source = call, textwrap.dedent(inspect.getsource(call))
        self.allocate, self.view = (call.__globals__[name] for name in self._NAMES)
        self.kernels = call.__globals__.get("extern_kernels")

    @classmethod
    def behind(
        cls, compiled: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]
    ) -> "GeneratedCode | None":
        """The code, if one run of ``compiled`` shows that its wrappers only pass inputs and outputs along."""
        from torch._inductor.output_code import CompiledFxGraph

        original, thread, calls = CompiledFxGraph.__call__, threading.get_ident(), []

        def spy(graph: Any, arguments: list[Tensor]) -> Any:
            given, returned = list(arguments), original(graph, arguments)
            if threading.get_ident() == thread:
                calls.append((graph.current_callable, [*given, None, *returned]))
            return returned

        with patch.object(CompiledFxGraph, "__call__", spy):
            outside = [*inputs, None, *compiled(*inputs)]
        if len(calls) != 1 or list(map(id, calls[0][1])) != list(map(id, outside)):
            return None
        call = calls[0][0]
        if all(name in getattr(call, "__globals__", ()) for name in cls._NAMES):
            with suppress(OSError):  # without a cache, its file may be gone already
                return cls(call)
        return None

    def using(self, allocate: Any, view: Any, kernels: Any) -> Callable[[list[Tensor]], Sequence[Tensor]]:
        """A copy of the function that gets its buffers, its views and its library's kernels from these."""
        names = dict(zip(self._NAMES, (allocate, view), strict=True), extern_kernels=kernels)
        return self._like_call(FunctionType(self._call.__code__, self._call.__globals__ | names))

    def reusing(
        self, tensors: Sequence[Tensor | None], kernels: Any
    ) -> Callable[[list[Tensor]], Sequence[Tensor]]:
        """A copy in which each call that makes a buffer or a view is the next of ``tensors``, unless None."""
        names, following = self._call.__globals__ | {"extern_kernels": kernels}, iter(tensors)

        class Substitution(ast.NodeTransformer):
            def visit_Call(self, node: ast.Call) -> ast.AST:
                self.generic_visit(node)  # a call's arguments run before it does
                makes_one = getattr(node.func, "id", None) in GeneratedCode._NAMES
                if not makes_one or (tensor := next(following)) is None:
                    return node
                names[name := f"kept_{len(names)}"] = tensor
                return ast.copy_location(ast.Name(name, ast.Load()), node)

        tree = Substitution().visit(ast.parse(self._source))
        if list(following):
            raise RuntimeError("Inductor's code makes tensors in a loop")
        exec(compile(tree, "<Inductor's code>", "exec"), names)
        return self._like_call(names[self._call.__name__])

    def _like_call(self, function: Any) -> Any:
        return MethodType(function, self._call.__self__) if isinstance(self._call, MethodType) else function


def onednn_linear() -> Callable[[Tensor, Tensor], Tensor] | None:
    """What gives ``x @ weight.T`` through oneDNN, which no public function does for float32."""
    if (linear := getattr(torch.ops.mkldnn, "_linear_pointwise", None)) is None:
        return None
    return lambda x, weight: linear.default(x, weight, None, "none", [], "")


def copier() -> Callable[[list[Tensor], Sequence[Tensor]], Any]:
    """What does ``destination.copy_(source)`` for every pair of two lists, in one call."""
    return torch._foreach_copy_  # type: ignore[return-value]


def below_autograd() -> Callable[[], Any]:
    """A context in which operations skip autograd's layers, which have nothing to do in a traced graph."""
    return torch._C._AutoDispatchBelowADInplaceOrView


def set_mode(module: nn.Module, training: bool) -> None:
    """``module.train(training)``, several times faster where torch keeps its children as expected."""
    usual, pending = nn.Module.train, [module]
    for part in pending:
        if part is not None:
            own = part.__dict__
            if type(part).train is usual and "train" not in own and "training" in own and "_modules" in own:
                own["training"] = training
                pending += own["_modules"].values()
            else:
                part.train(training)


def own_tensors(modules: Sequence[nn.Module]) -> list[Tensor]:
    """The parameters and buffers that ``modules`` hold directly."""
    registries = (holder for module in modules for holder in (module._parameters, module._buffers))
    return [tensor for holder in registries for tensor in holder.values() if tensor is not None]


def child_registries(modules: Sequence[nn.Module]) -> list[dict[str, Any]]:
    return [module._modules for module in modules if module._modules]


def registered_slots(holders: Sequence[nn.Module], weightless: Sequence[nn.Module]) -> list[Slot]:
    """Where ``holders`` keep their parameters, buffers and children, and ``weightless`` their children."""
    slots: list[Slot] = [(children, name) for children in child_registries(weightless) for name in children]
    for module in holders:
        for name in ("_parameters", "_buffers", "_modules"):
            registry = getattr(module, name)
            slots += [(registry, key) for key in registry]
            # TensorDictParams replaces its registries.
            if not type(module).__module__.startswith("torch.nn."):
                slots.append((vars(module), name))
    return slots


def is_loss_cache(name: str) -> bool:
    """Whether a TorchRL loss fills this attribute itself, from its other attributes."""
    return name.startswith("_cache") or name in (
        "_in_keys",
        "_out_keys",
        "_has_update_associated",
        "_param_maps",
    )


def has_own_step(optimizer: Optimizer) -> bool:
    """A learning-rate scheduler wraps ``step`` too, but only to note that it was called."""
    return "step" in vars(optimizer) and not hasattr(optimizer.step, "_wrapped_by_lr_sched")


class Hooks:
    """The Python code that is hooked into modules, tensors and optimizers, which a graph would not call."""

    _of_tensor = attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")

    def __init__(
        self, modules: Sequence[nn.Module], tensors: Sequence[Tensor], optimizers: Sequence[Optimizer]
    ) -> None:
        from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

        kinds = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
        registries = [getattr(module, f"_{kind}") for module in modules for kind in kinds]
        registries += [getattr(nn.modules.module, f"_global_{kind}") for kind in kinds]
        for each in optimizers:
            registries += [each._optimizer_step_pre_hooks, each._optimizer_step_post_hooks]
            registries += [_global_optimizer_pre_hooks, _global_optimizer_post_hooks]
        self._tensors = [tensor for tensor in tensors if tensor.requires_grad]
        self._on_tensors = list(map(self._of_tensor, self._tensors))
        registries += [found for pair in self._on_tensors for found in pair if found is not None]
        self._empty = [found for found in registries if not found]
        self._filled = [found for found in registries if found]
        self._keys = list(map(list, self._filled))

    def holds_a_users(self) -> bool:
        """Every TorchRL loss has a hook of its own, that only warns."""
        hooks = (hook for found in self._filled for hook in found.values())
        return not all(
            getattr(hook, "__module__", "").startswith(("torchrl.", "tensordict.")) for hook in hooks
        )

    def same(self) -> bool:
        return (
            not any(self._empty)
            and list(map(list, self._filled)) == self._keys
            and list(map(self._of_tensor, self._tensors)) == self._on_tensors
        )
