"""Running a loss's networks: on TorchRL's functional parameters, or as the modules that they are."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import ProbabilisticTensorDictModule, TensorDictModule, TensorDictModuleBase
from torch import Tensor, nn
from torchrl.modules import NoisyLinear

from rl_plugins.modules import resample_noise
from rl_plugins.objectives.base.time import PREVIOUS, along_time, memory_keys

# "online" trains. "fixed" passes gradients to its inputs alone. "frozen" and "target" compute targets, with
# the online and the target weights.
Role = Literal["online", "fixed", "frozen", "target"]
MODELESS = (nn.Linear, nn.ReLU, nn.Tanh, nn.Flatten, nn.Sequential)


def as_module(network: nn.Module, out_key: str, in_key: str = "observation") -> TensorDictModuleBase:
    is_keyed = isinstance(network, TensorDictModuleBase)
    return network if is_keyed else TensorDictModule(network, [in_key], [out_key])


class LiveNetwork(TensorDictModuleBase):
    """Makes a loss call ``network`` and ``target`` themselves, where it would keep their weights apart.

    So whatever is done to either module between two updates takes effect.

    Args:
        call: from either module and the inputs to the outputs, if that is not just calling it.
        noisy: whether every pass draws new noise.
    """

    def __init__(
        self,
        network: nn.Module,
        in_keys: Sequence[NestedKey],
        out_keys: Sequence[NestedKey],
        target: nn.Module | None = None,
        *,
        call: Callable[..., Any] | None = None,
        noisy: bool = False,
    ) -> None:
        super().__init__()
        self.network, self.target, self.call, self.noisy = network, target, call, noisy
        self.in_keys, self.out_keys = list(in_keys), list(out_keys)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        for key, value in self.outputs(tensordict, "online").items():
            tensordict.set(key, value)
        return tensordict

    def outputs(self, data: TensorDictBase, role: Role) -> dict[NestedKey, Tensor]:
        if role == "online":
            return self._outputs_of(self.network, data)
        if role == "target" and (target := self.target) is not None:
            with torch.no_grad():
                return self._outputs_of(target, data)
        with (_fixed if role == "fixed" else frozen)(self.network):
            return self._outputs_of(self.network, data)

    def _outputs_of(self, module: nn.Module, data: TensorDictBase) -> dict[NestedKey, Tensor]:
        if self.noisy:
            resample_noise(module)
        inputs = [plain(data.get(key)) for key in self.in_keys]
        found = module(*inputs) if self.call is None else self.call(module, *inputs)
        return dict(zip(self.out_keys, [found] if isinstance(found, Tensor) else found, strict=True))


def plain(value: Any) -> Any:
    """A group of tensors as the dict that plain modules take."""
    return value if value is None or isinstance(value, Tensor) else dict(value.items())


def live_networks(module: nn.Module) -> list[LiveNetwork]:
    return [part for part in module.modules() if isinstance(part, LiveNetwork)]


def run(network: TensorDictModuleBase, params: TensorDictBase, data: TensorDictBase) -> TensorDictBase:
    """``network``'s outputs under ``params``, with fresh noise in any noisy layer. ``data`` is left alone."""
    with params.to_module(network, preserve_module_state=False):
        resample_noise(network)
        inputs = data.select(*network.in_keys, PREVIOUS, strict=False).clone(False)
        return along_time(network, inputs, memory_keys(network))


def policy_mask_key(actor: TensorDictModuleBase) -> NestedKey | None:
    """The entry of the batch that the actor's distribution takes as its ``mask``, if any."""
    for head in actor.modules():
        if isinstance(head, ProbabilisticTensorDictModule):
            key = dict(zip(head.dist_keys, head.in_keys, strict=True)).get("mask")
            if key in actor.in_keys:
                return key
    return None


@contextmanager
def frozen(network: nn.Module) -> Iterator[None]:
    """For targets: no gradients, no dropout, and normalization by running statistics."""
    layers = [
        layer
        for layer in network.modules()
        if type(layer) not in MODELESS
        and layer.training
        and not isinstance(layer, NoisyLinear)
        and next(layer.children(), None) is None
    ]
    for layer in layers:
        layer.training = False
    try:
        with torch.no_grad():
            yield
    finally:
        for layer in layers:
            layer.training = True


@contextmanager
def _fixed(network: nn.Module) -> Iterator[None]:
    trainable = [parameter for parameter in network.parameters() if parameter.requires_grad]
    for parameter in trainable:
        parameter.requires_grad = False
    try:
        yield
    finally:
        for parameter in trainable:
            parameter.requires_grad = True
