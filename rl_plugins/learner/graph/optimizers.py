"""A stock optimizer's state and settings, and its step in a form that can be traced."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from rl_plugins._util.devices import widest_float
from rl_plugins.learner.gradients import members, optimized_parameters
from rl_plugins.learner.graph.internals import Slot

_SCHEDULED = ("lr", "betas")


def optimizer_tensors(optimizer: Optimizer) -> list[Tensor]:
    """Parameters and their state, in an order that ``load_state_dict`` does not change."""
    tensors, states = [], optimizer.state
    for parameter in optimized_parameters(optimizer):
        tensors.append(parameter)
        state = states.get(parameter, {})
        for name in sorted(state):
            if isinstance(state[name], Tensor):
                if not parameter.is_cpu:  # step counts start on the CPU
                    state[name] = state[name].to(parameter.device)
                tensors.append(state[name])
    return tensors


def scheduled_values(optimizer: Optimizer) -> list[float]:
    """The hyperparameters that enter a graph as inputs: each group's learning rate and betas."""
    return [float(x) for group in optimizer.param_groups for x in (group["lr"], *group.get("betas", ()))]


def frozen_values(optimizer: Optimizer) -> tuple[Any, ...]:
    """The hyperparameters and Python-number state that a graph would hold as constants."""
    settings = (
        value
        for group in optimizer.param_groups
        for name, value in group.items()
        if name not in _SCHEDULED and isinstance(value, int | float | tuple | np.generic)
    )
    return tuple(settings)


def group_sizes(optimizer: Optimizer) -> tuple[int, ...]:
    return tuple([len(group["params"]) for group in optimizer.param_groups])


def slots(optimizer: Optimizer) -> list[Slot]:
    """Where the optimizer keeps its state and its ``frozen_values``."""
    found: list[Slot] = []
    for part in members(optimizer):
        found += [(vars(part), name) for name in ("state", "param_groups", "step")]
        found += [(group, name) for group in part.param_groups for name in group if name not in _SCHEDULED]
        for parameter in optimized_parameters(part):
            state = part.state.get(parameter, {})
            found += [(state, name) for name in state]
    return found


def counts_in_python(optimizer: Optimizer) -> bool:
    """Whether the optimizer keeps numbers in its state, which a graph could not advance."""
    return any(isinstance(x, int | float) for state in optimizer.state.values() for x in state.values())


@contextmanager
def traceable(optimizer: Optimizer, values: Sequence[Tensor]) -> Iterator[None]:
    """Within this, ``optimizer.step()`` takes ``scheduled_values`` from tensors and reads none back."""
    originals = [dict(group) for group in optimizer.param_groups]
    remaining = iter(values)
    try:
        for group in optimizer.param_groups:
            group["lr"] = next(remaining)
            if "betas" in group:
                group["betas"] = tuple(next(remaining) for _ in group["betas"])
            group.update({name: False for name in ("foreach", "fused", "capturable") if name in group})
        with _ScalarsStayTensors():
            yield
    finally:
        for group, original in zip(optimizer.param_groups, originals, strict=True):
            group.update(original)


class _ScalarsStayTensors(TorchFunctionMode):
    """Rewrites the few calls by which torch's optimizers turn a tensor into a Python number."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.item:
            return args[0].to(widest_float(args[0].device))
        if func in (Tensor.pow, Tensor.__pow__, Tensor.__rpow__) and args[0].ndim == 0:
            # Inductor would recompute Adam's bias corrections for every weight, but it stores a stack.
            return torch.stack([func(*args, **kwargs)] * 2)[0]
        factor = kwargs.get("value", kwargs.get("alpha"))
        if isinstance(factor, Tensor):
            if func is Tensor.add_:
                return args[0].add_(factor * args[1])
            if func is Tensor.addcmul_:
                return args[0].add_(factor * args[1] * args[2])
            if func is Tensor.addcdiv_:
                return args[0].add_(factor * args[1] / args[2])
        return func(*args, **kwargs)
