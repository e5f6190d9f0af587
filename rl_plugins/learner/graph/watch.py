"""Notice when something that a graph froze has changed, and what a graph cannot hold at all."""

from collections.abc import Hashable, Iterable, Sized
from itertools import chain
from operator import attrgetter, is_
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.optim import Optimizer
from torchrl.objectives import LossModule

from rl_plugins._util.library_code import is_library_code
from rl_plugins.learner.gradients import members
from rl_plugins.learner.graph import internals, optimizers
from rl_plugins.learner.graph.internals import Slot

_PLAIN = (bool, int, float, str, np.generic, type(None))
_WITHOUT_SETTINGS = (nn.Linear, nn.ReLU, nn.Sequential, nn.Tanh)  # most layers: skipping them halves a check
_BOOKKEEPING = set(vars(nn.Module())) - {"training"}
_DEEPEST = 3  # levels of a user's containers and objects
requires_grad = attrgetter("requires_grad")


class Snapshot:
    """A module and its optimizer as they stand: tensors, which a graph takes as inputs, and frozen settings.

    Attributes:
        settings: the module's Python values. ``signature`` adds the layout of the tensors.
        obstacle: what a graph would leave out, if anything.
        is_stock: whether the module is library code alone.
    """

    def __init__(self, module: nn.Module, optimizer: Optimizer | None = None) -> None:
        holders = list(module.modules())
        # TorchRL keeps networks outside the module tree, and their parameters inside it.
        networks = [x for part in holders for x in vars(part).values() if isinstance(x, nn.Module)]
        reached = dict.fromkeys(chain(holders, *(network.modules() for network in networks)))
        parts = [part for part in reached if not isinstance(part, TensorDictBase)]
        if any(isinstance(part, torch.jit.ScriptModule) for part in parts):
            raise TypeError("it holds a scripted module")
        self._slots: list[Slot] = internals.registered_slots(holders, [x for x in parts if x not in holders])
        self._closed: list[Sized] = [*map(vars, parts), *internals.child_registries(parts)]
        self._lists: list[Iterable[Any]] = []
        self.is_stock = True
        self.settings = (tuple(parts), tuple(map(self._settings_of, parts)))

        self.tensors = internals.own_tensors(holders)
        self._identities = list(map(id, self.tensors))
        frozen: Hashable = None
        if optimizer is not None:
            self.tensors = optimizers.optimizer_tensors(optimizer) + self.tensors
            self._slots += optimizers.slots(optimizer)
            for part in members(optimizer):  # not by key, since a tensor is hashed in Python
                self._closed.append(part.state)
                self._lists += [part.state.keys(), part.state.values()]
            frozen = optimizers.frozen_values(optimizer)
        layout = tuple((x.shape, x.stride(), x.dtype, x.device, x.requires_grad) for x in self.tensors)
        self.signature: Hashable = (self.settings, layout, frozen)

        self._distinct = list({id(tensor): tensor for tensor in self.tensors}.values())
        self._trainable = [x for x in self._distinct if isinstance(x, nn.Parameter) or x.requires_grad]
        self._hooks = internals.Hooks(parts, self._distinct, members(optimizer))
        self.obstacle = "a hook is registered" if self._hooks.holds_a_users() else None
        if any(callable(getattr(type(part), name, None)) for part in parts for name in vars(part)):
            self.obstacle = "a method was replaced"
        self._holders, self._names = [slot[0] for slot in self._slots], [slot[1] for slot in self._slots]
        self._values = [*map(dict.get, self._holders, self._names), *chain(*self._lists)]
        self._memory = self._read_memory()

    def is_current(self) -> bool:
        """This runs before every call of a graph, so all of its loops are in C."""
        now = chain(map(dict.get, self._holders, self._names), *self._lists)
        return all(map(is_, now, self._values)) and self._read_memory() == self._memory and self._hooks.same()

    def agrees_with(self, other: "Snapshot") -> bool:
        """Whether no attribute was assigned between the two, be it a setting or a buffer."""
        return self.settings == other.settings and self._identities == other._identities

    def restore_settings(self) -> None:
        for holder, name, value in zip(self._holders, self._names, self._values, strict=False):
            if holder.get(name) is not value:
                holder[name] = value

    def _read_memory(self) -> list[int]:
        addresses, trained = map(Tensor.data_ptr, self._distinct), map(requires_grad, self._trainable)
        return [*addresses, *trained, *map(len, self._closed)]

    def _settings_of(self, part: nn.Module) -> Hashable:
        if type(part) in _WITHOUT_SETTINGS:
            return None
        own = vars(part)
        names = [name for name in own if name not in _BOOKKEEPING]
        if is_stock := is_library_code(type(part)):  # its private attributes are caches, or plain settings
            names = [x for x in names if x[0] != "_" or (own[x] is not None and isinstance(own[x], _PLAIN))]
        self.is_stock &= is_stock and all(is_library_code(own[name]) for name in names)
        if not isinstance(part, LossModule):
            return self._freeze_items(own, names, is_stock)
        keys = vars(part.tensor_keys)
        self._slots += [(own, name) for name in own]
        names = [name for name in names if not internals.is_loss_cache(name)]
        return self._freeze_items(own, names, is_stock), self._freeze_items(keys, keys), part.loss_mask_key

    def _freeze_items(
        self, holder: dict[Any, Any], names: Iterable[Any], is_stock: bool = False, depth: int = 0
    ) -> Hashable:
        names = list(names)
        self._slots += [(holder, name) for name in names]
        return tuple(
            (
                name,
                self._freeze(holder[name], _DEEPEST if is_stock and is_library_code(holder[name]) else depth),
            )
            for name in names
        )

    def _freeze(self, value: Any, depth: int) -> Hashable:
        """What a graph has fixed of ``value``: plain data by its contents, and the rest by identity."""
        if isinstance(value, _PLAIN):
            return value
        if isinstance(value, tuple):
            return tuple(self._freeze(item, depth) for item in value)
        if depth >= _DEEPEST or isinstance(value, nn.Module | Tensor | type):
            return _Identity(value)
        if isinstance(value, list):
            self._closed.append(value)
            self._lists.append(value)
            return tuple(self._freeze(item, depth + 1) for item in value)
        items = (
            value
            if isinstance(value, dict)
            else None
            if is_library_code(value)
            else getattr(value, "__dict__", None)
        )
        if not isinstance(items, dict):
            return _Identity(value)
        self._closed.append(items)
        # SB3's distributions keep the last pass's in an attribute, which no later pass reads.
        names = [name for name, item in items.items() if not isinstance(item, Distribution)]
        return None if items is value else _Identity(value), self._freeze_items(items, names, depth=depth + 1)


class _Identity:
    """Keeps an object alive, so that a new one cannot pass as it."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value
