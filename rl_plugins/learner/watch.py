"""Notice when something that a graph froze has changed."""

from collections.abc import Hashable, Iterable, Sized
from operator import attrgetter, is_
from typing import Any

import numpy as np
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.objectives import LossModule

from rl_plugins import _torch_internals
from rl_plugins._torch_internals import Slot

_PLAIN = (bool, int, float, str, np.generic)
_WITHOUT_SETTINGS = (nn.Linear, nn.ReLU, nn.Sequential, nn.Tanh)  # most layers: skipping them halves a check
requires_grad = attrgetter("requires_grad")


class Watch:
    """Whether ``slots`` hold the same objects, ``tensors`` the same memory, and ``closed`` as many keys.

    This runs before every call of a graph, so all of its loops are in C.
    """

    def __init__(
        self, slots: Iterable[Slot] = (), tensors: Iterable[Tensor] = (), closed: Iterable[Sized] = ()
    ) -> None:
        self._closed = list(closed)
        slots = list(slots)
        self._holders, self._names = [slot[0] for slot in slots], [slot[1] for slot in slots]
        self._values = list(map(dict.get, self._holders, self._names))
        self._tensors = list({id(tensor): tensor for tensor in tensors}.values())
        self._memory = self._read_memory()

    def unchanged(self) -> bool:
        now = map(dict.get, self._holders, self._names)
        return all(map(is_, now, self._values)) and self._read_memory() == self._memory

    def _read_memory(self) -> list[int]:
        tensors = self._tensors
        return [*map(Tensor.data_ptr, tensors), *map(requires_grad, tensors), *map(len, self._closed)]


class ModuleState:
    """A module's tensors, which a graph takes as inputs, and its settings, which a graph freezes."""

    def __init__(self, module: nn.Module) -> None:
        holders = list(module.modules())
        # TorchRL keeps networks outside the module tree, and their parameters inside it.
        networks = [x for part in holders for x in vars(part).values() if isinstance(x, nn.Module)]
        inside = [part for part in holders if not isinstance(part, TensorDictBase)]
        configured = dict.fromkeys(inside + [part for network in networks for part in network.modules()])
        self.parts = [part for part in configured if not isinstance(part, TensorDictBase)]
        settings = [
            (vars(part), name)
            for part in configured
            if type(part) not in _WITHOUT_SETTINGS
            for name, value in vars(part).items()
            if isinstance(value, (*_PLAIN, Tensor)) or (value is None and not name.startswith("_"))
        ]
        children = _torch_internals.children
        self.closed = [*map(vars, self.parts), *filter(None, map(children, self.parts))]
        self.tensors = _torch_internals.own_tensors(holders)
        self.slots = settings + _torch_internals.registered_slots(holders)
        outside = [children(part) for part in self.parts if part not in holders]
        self.slots += [(found, name) for found in outside for name in found]
        keys = None
        if isinstance(module, LossModule):
            keys = (str(list(vars(module.tensor_keys).values())), module.loss_mask_key)
            self.slots += [
                (found, name) for found in (vars(module), vars(module.tensor_keys)) for name in found
            ]
        # The signature keeps the modules alive, so a new one, such as a value estimator, cannot pass as old.
        self.signature: Hashable = (
            tuple(_frozen(holder[name]) for holder, name in settings),
            tuple(self.parts),
            layout(self.tensors),
            keys,
        )


def layout(tensors: Iterable[Tensor]) -> Hashable:
    return tuple((x.shape, x.stride(), x.dtype, x.device, x.requires_grad) for x in tensors)


def _frozen(value: Any) -> Hashable:
    """What a graph has fixed of a module's attribute: a plain value itself, and anything else's identity."""
    return value if value is None or isinstance(value, _PLAIN) else id(value)
