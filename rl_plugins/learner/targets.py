"""Target networks: hard or Polyak updates at an interval, buffers included."""

from typing import Any

import torch
from torch import Tensor
from torchrl.objectives import HardUpdate, LossModule, SoftUpdate
from torchrl.objectives.utils import TargetNetUpdater


class TargetPairs:
    """Each target tensor of a loss, with the online tensor that it follows."""

    def __init__(self, loss: LossModule) -> None:
        self._trees = [
            (getattr(loss, name.removeprefix("target_")), target)
            for name, target in loss.named_children()
            if name.startswith("target_") and name.endswith("_params")
        ]

    @torch.no_grad()
    def blend(self, weight: float | Tensor) -> None:
        """Move target weights ``weight`` of the way. Unless that is 0, copy buffers and frozen weights."""
        moved = set()  # a layer that is registered twice must move once
        for sources, targets in self._trees:
            for key, source in sources.items(True, True):
                target = targets.get(key)
                if (address := target.data_ptr()) == source.data_ptr() or address in moved:
                    continue
                moved.add(address)
                if source.requires_grad:
                    target.lerp_(source, weight.to(target.dtype) if isinstance(weight, Tensor) else weight)
                elif isinstance(weight, Tensor):
                    target.copy_(torch.where(weight > 0, source, target))
                elif weight > 0:
                    target.copy_(source)


class TargetUpdate(TargetNetUpdater):
    """Every ``interval`` steps, move the targets ``tau`` of the way to the online networks.

    ``tau=1`` is a hard copy. Unlike TorchRL's updaters, this also copies buffers, such as BatchNorm's.
    """

    def __init__(self, loss_module: LossModule, *, tau: float = 1.0, interval: int = 1) -> None:
        if not 0 < tau <= 1:
            raise ValueError(f"tau must be in (0, 1], got {tau}.")
        if interval < 1:
            raise ValueError(f"The target update interval must be at least 1, got {interval}.")
        super().__init__(loss_module)
        self.tau = tau
        self.interval = interval
        self.counter = 0
        self._pairs = TargetPairs(loss_module)

    def step(self) -> None:
        if weight := next_weight(self):
            self._pairs.blend(weight)
        count_step(self)


def is_fusable(updater: Any) -> bool:
    """Whether the updater is known to be a blend on a timetable. A subclass might do anything."""
    return type(updater) in (TargetUpdate, SoftUpdate, HardUpdate)


def next_weight(updater: TargetNetUpdater) -> float:
    """How far the updater's next step moves the targets."""
    tau, interval = _timetable(updater)
    return tau if getattr(updater, "counter", 0) + 1 >= interval else 0.0


def count_step(updater: TargetNetUpdater) -> None:
    """Advance the updater's timetable by one step."""
    if hasattr(updater, "counter"):
        updater.counter = 0 if next_weight(updater) else updater.counter + 1


def _timetable(updater: TargetNetUpdater) -> tuple[float, int]:
    if isinstance(updater, SoftUpdate):
        return 1 - updater.eps, 1
    if isinstance(updater, HardUpdate):
        return 1.0, updater.value_network_update_interval
    return updater.tau, updater.interval
