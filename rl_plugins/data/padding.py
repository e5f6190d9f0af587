"""Telling real steps from the padding that makes trajectories equally long."""

import torch
from tensordict import TensorDictBase
from torch import Tensor

_COLLECTOR_MASK = ("collector", "mask")


def padding_mask(batch: TensorDictBase) -> Tensor | None:
    """Which of ``batch``'s steps are real, in its shape; or None if nothing marks padding.

    Collectors and samplers write ``("collector", "mask")``, ``split_trajectories`` writes ``"mask"`` for a
    rollout, and ``pad_sequence`` writes a TensorDict of ``"masks"``. Any dtype will do.
    """
    mask = batch.get(_COLLECTOR_MASK, None)
    mask = bare_padding_mask(batch) if mask is None else mask
    return None if mask is None else mask.reshape(batch.shape).bool()


def bare_padding_mask(batch: TensorDictBase) -> Tensor | None:
    """A ``"mask"`` or ``"masks"`` that marks padding.

    An action mask has several values for each step, and a part of the observation is also under ``next``.
    """
    for name in ("mask", "masks"):
        if (found := batch.get(name, None)) is None or batch.get(("next", name), None) is not None:
            continue
        masks = found.values(True, True) if isinstance(found, TensorDictBase) else [found] * (name == "mask")
        for mask in masks:
            if isinstance(mask, Tensor) and mask.shape in (batch.shape, (*batch.shape, 1)):
                return mask
    return None


def real_steps(batch: TensorDictBase) -> Tensor:
    """Which of ``batch``'s steps are not padding, in its shape."""
    mask = padding_mask(batch)
    return torch.ones(batch.shape, dtype=torch.bool, device=batch.device) if mask is None else mask


def unpadded(batch: TensorDictBase) -> TensorDictBase:
    """``batch`` in one dimension, without its padding."""
    data = batch.reshape(-1)
    if (mask := padding_mask(data)) is None:
        return data
    if data.get(_COLLECTOR_MASK, None) is None and not mask.all():
        for flag in ("done", "terminated"):
            ends = data.get(("next", flag), None)
            if ends is not None and torch.equal(ends.flatten().bool(), ~mask):
                raise ValueError(
                    f"'mask' is false exactly where ('next', {flag!r}) is true. An entry of that name marks "
                    "padding, so each episode's last step would be left out. Remove or rename it."
                )
    return data[mask]
