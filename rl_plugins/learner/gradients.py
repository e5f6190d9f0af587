"""From a batch to clipped gradients, and from those to an optimizer's step."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.linalg import vector_norm
from torch.optim import Optimizer
from torchrl.objectives import LossModule

from rl_plugins.learner.result import Weights, trained_terms

_FASTEST = {torch.optim.Adam: "fused", torch.optim.AdamW: "fused", torch.optim.RMSprop: "foreach"}


class Gradients(NamedTuple):
    """``health`` is the total loss, or NaN if that or a gradient is not finite."""

    health: Tensor
    outputs: dict[str, Tensor]
    priority: Tensor | None
    parameters: list[Tensor]
    raw: list[Tensor]
    clipped: list[Tensor]

    def flatten(self) -> tuple[list[Tensor], Callable[[Sequence[Tensor]], "Gradients"]]:
        """The computed tensors, and a function that makes ``Gradients`` of another such list."""
        names, parameters, has_priority = list(self.outputs), self.parameters, self.priority is not None
        start, n, clips = 1 + len(names), len(parameters), self.clipped is not self.raw

        def pack(values: Sequence[Tensor]) -> Gradients:
            outputs, raw = dict(zip(names, values[1:start], strict=True)), list(values[start : start + n])
            clipped = list(values[start + n : start + 2 * n]) if clips else raw
            return Gradients(
                values[0], outputs, values[-1] if has_priority else None, parameters, raw, clipped
            )

        rest = [*(self.clipped if clips else []), *([] if self.priority is None else [self.priority])]
        return [self.health, *self.outputs.values(), *self.raw, *rest], pack


def priority_key(loss: LossModule) -> object:
    """Where the loss writes priorities, if it does."""
    return getattr(loss.tensor_keys, "priority", None)


def compute_gradients(
    loss: LossModule,
    batch: TensorDictBase,
    parameters: list[Tensor],
    weights: Weights,
    max_norm: float | None,
    max_value: float | None,
    may_read: bool,
) -> Gradients:
    """Sum the weighted terms, differentiate, and clip by value and then by norm.

    With ``may_read``, work that would change nothing is skipped, which takes reading a tensor.
    """
    with torch.enable_grad():
        outputs = {
            key if isinstance(key, str) else "/".join(key): value
            for key, value in loss(batch).items(True, True)
        }
        total = _total(outputs, weights)
    for parameter in parameters:
        parameter.grad = None
    total.backward(inputs=[parameter for parameter in parameters if parameter.requires_grad])
    reached = [parameter for parameter in parameters if parameter.grad is not None]
    if not reached:
        raise ValueError("The loss reaches none of the optimizer's parameters; pass it loss.parameters().")
    raw: list[Any] = [parameter.grad for parameter in reached]

    stacked = {id(parameter) for parameter in getattr(type(loss), "member_parameters", lambda _: ())(loss)}
    by_member = [id(parameter) in stacked for parameter in reached]
    norms = _norms(raw, by_member)
    health = total.detach()
    size = float(norms[False]) if may_read and True not in norms else math.nan
    if not math.isfinite(size + float(health) if may_read else size):
        finite = sum((norm.sum() for norm in norms.values()), health).abs() < torch.inf
        health = torch.where(finite, health, torch.nan)
    clipped = raw
    if max_value is not None:
        clipped = [gradient.clamp(-max_value, max_value) for gradient in raw]
        norms = _norms(clipped, by_member)
    if max_norm is not None and not size + 1e-6 < 0.999 * max_norm:
        scales = {
            group: ((norm + 1e-6).reciprocal() * max_norm).clamp(max=1.0) for group, norm in norms.items()
        }
        clipped = [
            gradient * (scales[True].view(-1, *[1] * (gradient.ndim - 1)) if member else scales[False])
            for gradient, member in zip(clipped, by_member, strict=True)
        ]
    key = priority_key(loss)
    return Gradients(
        health=health,
        outputs={name: x.detach() if x.requires_grad else x for name, x in outputs.items()},
        priority=None if key is None else batch.get(key, None),
        parameters=reached,
        raw=raw,
        clipped=clipped,
    )


def apply_gradients(optimizer: Optimizer, found: Gradients) -> None:
    """Step on the clipped gradients, which stay in ``.grad``."""
    for parameter, gradient in zip(found.parameters, found.clipped, strict=True):
        if gradient is not parameter.grad:
            parameter.grad = gradient
    optimizer.step()


def members(optimizer: Optimizer | None) -> list[Optimizer]:
    """The optimizers of a group, or the one."""
    return [] if optimizer is None else getattr(optimizer, "optimizers", [optimizer])


def prefer_fast_steps(optimizer: Optimizer) -> Optimizer:
    """Choose the fastest of torch's implementations, unless the user chose one. Returns ``optimizer``."""
    for part in members(optimizer):
        for group in part.param_groups if type(part) in _FASTEST else ():
            is_chosen = (
                group["foreach"] is not None or group.get("fused") is not None or group["differentiable"]
            )
            if not is_chosen and all(
                x.is_floating_point() and (x.is_cpu or x.is_cuda) for x in group["params"]
            ):
                group[_FASTEST[type(part)]] = True
    return optimizer


def optimized_parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _total(outputs: dict[str, Tensor], weights: Weights) -> Tensor:
    terms = []
    for name, weight in trained_terms(outputs, weights).items():
        if (value := outputs[name]).numel() != 1:
            raise ValueError(f"{name!r} has shape {tuple(value.shape)}; use reduction='mean' or 'sum'.")
        if not value.requires_grad and (name, weight) in weights:
            raise ValueError(
                f"loss_weights names {name!r}, which has no gradient and so would train nothing."
            )
        terms.append(value if weight == 1 else weight * value)
    if not terms:
        raise ValueError(
            "No output of the loss starts with 'loss' and has a weight other than 0; "
            f"it returned {sorted(outputs)}."
        )
    first, *others = terms
    total = sum(others, first)
    return total.reshape(()) if total.ndim else total


def _norms(gradients: list[Tensor], by_member: list[bool]) -> dict[bool, Tensor]:
    """Under True, each ensemble member's gradient norm; under False, the norm of all that is shared."""
    parts: dict[bool, list[Tensor]] = {}
    for gradient, member in zip(gradients, by_member, strict=True):
        norm = vector_norm(gradient, dim=tuple(range(1, gradient.ndim))) if member else vector_norm(gradient)
        parts.setdefault(member, []).append(norm)
    return {group: vector_norm(torch.stack(norms), dim=0) for group, norms in parts.items()}
