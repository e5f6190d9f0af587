"""From a batch to clipped gradients: the half of an update that changes no weights."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.objectives import LossModule

from rl_plugins.learner.result import is_loss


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
        start, n = 1 + len(names), len(parameters)

        def pack(values: Sequence[Tensor]) -> Gradients:
            outputs = dict(zip(names, values[1:start], strict=True))
            raw, clipped = list(values[start : start + n]), list(values[start + n : start + 2 * n])
            return Gradients(
                values[0], outputs, values[-1] if has_priority else None, parameters, raw, clipped
            )

        priority = [] if self.priority is None else [self.priority]
        return [self.health, *self.outputs.values(), *self.raw, *self.clipped, *priority], pack


def priority_key(loss: LossModule) -> object:
    """Where the loss writes priorities, if it does."""
    return getattr(loss.tensor_keys, "priority", None)


def compute_gradients(
    loss: LossModule,
    batch: TensorDictBase,
    parameters: list[Tensor],
    max_norm: float | None,
    max_value: float | None,
) -> Gradients:
    """Sum the ``loss*`` outputs, differentiate, and clip by value and then by norm."""
    with torch.enable_grad():
        outputs = {
            key if isinstance(key, str) else "/".join(key): value
            for key, value in loss(batch).items(True, True)
        }
        total = _total(outputs)
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    found = torch.autograd.grad(total, trainable, allow_unused=True)
    reached = [
        parameter for parameter, gradient in zip(trainable, found, strict=True) if gradient is not None
    ]
    if not reached:
        raise ValueError("The loss reaches none of the optimizer's parameters; pass it loss.parameters().")
    raw = [gradient for gradient in found if gradient is not None]

    stacked = {id(parameter) for parameter in getattr(loss, "member_parameters", list)()}
    by_member = [id(parameter) in stacked for parameter in reached]
    norms = _norms(raw, by_member)
    finite = total.isfinite() & torch.stack([norm.sum() for norm in norms.values()]).isfinite().all()
    clipped = raw
    if max_value is not None:
        clipped = [gradient.clamp(-max_value, max_value) for gradient in raw]
        norms = _norms(clipped, by_member)
    if max_norm is not None:
        scales = {group: (max_norm / (norm + 1e-6)).clamp(max=1.0) for group, norm in norms.items()}
        clipped = [
            gradient * (scales[True].view(-1, *[1] * (gradient.ndim - 1)) if member else scales[False])
            for gradient, member in zip(clipped, by_member, strict=True)
        ]
    key = priority_key(loss)
    return Gradients(
        health=torch.where(finite, total.detach(), torch.nan),
        outputs={name: value.detach() for name, value in outputs.items()},
        priority=None if key is None else batch.get(key, None),
        parameters=reached,
        raw=raw,
        clipped=clipped,
    )


def _total(outputs: dict[str, Tensor]) -> Tensor:
    terms = {name: value for name, value in outputs.items() if is_loss(name)}
    if not terms:
        raise ValueError(f"No output of the loss starts with 'loss'; it returned {sorted(outputs)}.")
    for name, value in terms.items():
        if value.numel() != 1:
            raise ValueError(f"{name!r} has shape {tuple(value.shape)}; use reduction='mean' or 'sum'.")
    first, *others = terms.values()
    return sum(others, first).reshape(())


def _norms(gradients: list[Tensor], by_member: list[bool]) -> dict[bool, Tensor]:
    """Under True, each ensemble member's gradient norm; under False, the norm of all that is shared."""
    parts: dict[bool, list[Tensor]] = {}
    for gradient, member in zip(gradients, by_member, strict=True):
        dims = tuple(range(1, gradient.ndim)) if member else None
        parts.setdefault(member, []).append(torch.linalg.vector_norm(gradient, dim=dims))
    return {group: torch.linalg.vector_norm(torch.stack(norms), dim=0) for group, norms in parts.items()}
