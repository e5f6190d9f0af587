"""Target networks: hard or Polyak updates at an interval, buffers included."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torchrl.objectives import HardUpdate, LossModule, SoftUpdate
from torchrl.objectives.utils import TargetNetUpdater

from rl_plugins._util.plain import plain_arguments
from rl_plugins.objectives.base.networks import live_networks


class TargetPairs:
    """Each target tensor of a loss, with the online tensor that it follows. Looked up at each use."""

    def __init__(self, loss: LossModule) -> None:
        self._trees = [
            (getattr(loss, name.removeprefix("target_")), target)
            for name, target in loss.named_children()
            if name.startswith("target_") and name.endswith("_params")
        ]
        self.live = [network for network in live_networks(loss) if network.target is not None]

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        for sources, targets in self._trees:
            yield from ((source, targets.get(key)) for key, source in sources.items(True, True))
        for network in self.live:
            yield from _paired(network.network, network.target)

    @torch.no_grad()
    def blend(self, weight: float | Tensor) -> None:
        """Move target weights ``weight`` of the way, and copy buffers. A tensor of 0 changes nothing."""
        moved = set()  # a layer that is registered twice must move once
        for source, target in self:
            if (address := target.data_ptr()) == source.data_ptr() or address in moved:
                continue
            moved.add(address)
            if isinstance(source, nn.Parameter) and source.is_floating_point():
                target.lerp_(source, weight.to(target.dtype) if isinstance(weight, Tensor) else weight)
            elif isinstance(weight, Tensor):
                target.copy_(torch.where(weight > 0, source, target))
            else:
                target.copy_(source)


def _paired(online: nn.Module, target: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """By position, as in SB3, so that either may be wrapped or scripted."""
    sources, targets = ([*module.parameters(), *module.buffers()] for module in (online, target))
    if [x.shape for x in sources] != [x.shape for x in targets]:
        raise ValueError(
            "The target network no longer has the parameters and buffers of the network that it follows. "
            "Make the same change to both."
        )
    return zip(sources, targets, strict=True)


class TargetUpdate(TargetNetUpdater):
    """Every ``interval`` steps, move the targets ``tau`` of the way to the online networks.

    ``tau=1`` is a hard copy. Unlike TorchRL's updaters, this also copies buffers, such as BatchNorm's.
    """

    @plain_arguments
    def __init__(self, loss_module: LossModule, *, tau: float = 1.0, interval: int = 1) -> None:
        if not 0 < tau <= 1:
            raise ValueError(f"tau must be in (0, 1], got {tau}.")
        if interval < 1:
            raise ValueError(f"The target update interval must be at least 1, got {interval}.")
        self._pairs = TargetPairs(loss_module)
        if self._pairs.live:  # TorchRL's constructor would overwrite the targets
            self.loss_module, self.initialized = loss_module, True
        else:
            super().__init__(loss_module)
        self.tau = tau
        self.interval = interval
        self.counter = 0

    def __repr__(self) -> str:
        return f"TargetUpdate(tau={self.tau}, interval={self.interval})"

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
