"""Reading a batch along time: where its steps do not follow each other, and networks with a memory."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torchrl.modules import GRUModule, LSTMModule, set_recurrent_mode

# Among the inputs of the next states, those of the states before them.
PREVIOUS = "previous_step"
OUT_OF_ORDER = (
    "The batch is out of time order: a step's next observation is not that of the step after it, and no end "
    "is marked there. Multi-step returns and recurrent networks need whole rollouts or a SliceSampler's "
    "slices, along the dimension named 'time' or else the last. To train on unrelated steps, pass "
    "batch.reshape(-1, 1). If a random transform changes the observations, set loss.check_time_order = False."
)


def find_time_dim(data: TensorDictBase, chosen: int | None) -> int:
    """``chosen``, or the dimension named "time", or the last."""
    if data.ndim == 0:
        raise ValueError("This loss needs a batch with a time dimension; this one has no dimensions.")
    if chosen is not None:
        return int(chosen % data.ndim)
    return int(data.names.index("time") if "time" in data.names else data.ndim - 1)


def jumps(data: TensorDictBase, keys: Sequence[NestedKey], like: Tensor, time_dim: int) -> Tensor:
    """The steps, shaped ``like``, whose next values of ``keys`` are not those of the step after."""
    found = torch.zeros_like(like)
    for key, now in data.select(*keys, strict=False).items(True, True):
        if isinstance(now, Tensor) and (after := data.get(("next", key), None)) is not None:
            after, later = after.to(now.dtype), now.roll(-1, time_dim)
            # A NaN has its own error. Rounding may differ where a network made the observations.
            differs = ~(torch.isclose(after, later, rtol=1e-4, atol=1e-5) | after.isnan() | later.isnan())
            own = like.shape if now.shape[: like.ndim] == like.shape else data.shape
            found = found | differs.reshape(*own, *[1] * (like.ndim - len(own)), -1).any(-1)
    return torch.nn.functional.pad(found.movedim(time_dim, -1)[..., :-1], (0, 1)).movedim(-1, time_dim)


def memory_keys(*networks: TensorDictModuleBase) -> dict[NestedKey, NestedKey]:
    """Where the networks' ``LSTMModule``s and ``GRUModule``s read each hidden state, and write it."""
    return {
        read: written
        for network in networks
        if "is_init" in network.in_keys  # far quicker than looking
        for module in network.modules()
        if isinstance(module, (LSTMModule, GRUModule))
        for read, written in zip(module.in_keys[1:-1], module.out_keys[1:], strict=True)
    }


def as_sequences(data: TensorDictBase, ends: Tensor | None, following: bool) -> TensorDictBase:
    """The present or the next states, for ``along_time``: ``is_init`` marks the start of each sequence.

    TorchRL starts each from the hidden state that is stored there. Without ``ends``, every step is one.
    """
    states = data.get("next").clone(False) if following else data.exclude("next").clone(False)
    if ends is None:
        return states.set("is_init", torch.ones_like(data["is_init"]))
    starts = torch.nn.functional.pad(ends[..., :-1], (1, 0), value=True).unsqueeze(-1)
    if following:
        states.set(PREVIOUS, data.exclude("next").clone(False).set("is_init", torch.zeros_like(starts)))
    return states.set("is_init", starts)


def along_time(
    call: Callable[[TensorDictBase], Any], inputs: TensorDictBase, memory: dict[NestedKey, NestedKey]
) -> Any:
    """``call(inputs)``, for a network whose ``memory_keys`` are ``memory``.

    A sequence of next states lacks the first observation, so the network takes that step first.
    """
    if not memory:
        return call(inputs)
    if (previous := inputs.pop(PREVIOUS, None)) is not None:
        before = inputs.exclude(*memory).clone(False)
        with set_recurrent_mode(False):
            stepped = call(before.update(previous.select(*before.keys(True, True), *memory, strict=False)))
        inputs.update({read: stepped[written] for read, written in memory.items()})
    with set_recurrent_mode(True):
        return call(inputs)
