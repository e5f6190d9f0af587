"""One DQN loss over many heads."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn

from rl_plugins._util.plain import plain_arguments
from rl_plugins.data.padding import unpadded
from rl_plugins.functional.acting import require_all
from rl_plugins.modules import EnsembleLinear
from rl_plugins.modules.values.scales import Scales
from rl_plugins.objectives.base.networks import LiveNetwork, Role
from rl_plugins.objectives.values.dqn import DQNLoss

_UNCALIBRATED = (
    "The network has prior_scale='auto': pass the collected steps to the loss's calibrate() first."
)


class EnsembleDQNLoss(DQNLoss):
    """Bootstrapped DQN (Osband et al. 2016, 2018): each head trains against its own target.

    The loss is the sum over heads of each head's DQN loss, so a head's gradient does not depend on how many
    others there are. The priority is the mean |δ| of the heads that train on the transition. The reward is
    ``[*, 1]``, or ``[*, heads]`` to give each head its own.

    Args:
        value_network: writes ``action_value``, ``[*, heads, actions]``.
        bootstrap: whether to read ``bootstrap_mask``, ``[*, heads]``, which says who trains on what.
        target_sharing: the share of each head's next value that is the mean over all heads. Members that
            share a network, as with ``EnsembleQNetwork(index_dim=...)``, explore best with 0.5.
        **kwargs: as for ``DQNLoss``.

    Examples:
        >>> import torch
        >>> from torchrl.objectives import SoftUpdate
        >>> from rl_plugins.modules import EnsembleQNetwork
        >>> loss = EnsembleDQNLoss(EnsembleQNetwork(in_features=3, n_actions=2, n_members=4))
        >>> updater = SoftUpdate(loss, tau=0.25)
        >>> ended = torch.zeros(5, 1, dtype=torch.bool)
        >>> value, q_mean = loss(
        ...     observation=torch.randn(5, 3), action=torch.randint(2, (5,)), next_reward=torch.ones(5, 1),
        ...     bootstrap_mask=torch.rand(5, 4) < 0.5,
        ...     next_observation=torch.randn(5, 3), next_done=ended, next_terminated=ended)
        >>> value.shape
        torch.Size([])
    """

    @dataclass
    class _AcceptedKeys(DQNLoss._AcceptedKeys):
        bootstrap_mask: NestedKey = "bootstrap_mask"

    default_keys = _AcceptedKeys

    target_sharing = 0.0
    _scales_path: str | None = None

    @plain_arguments
    def __init__(
        self, value_network: nn.Module, *, bootstrap: bool = True, target_sharing: float = 0.0, **kwargs: Any
    ) -> None:
        if not 0 <= target_sharing <= 1:
            raise ValueError(f"target_sharing must be in [0, 1], got {target_sharing}.")
        super().__init__(value_network, **kwargs)
        self.bootstrap, self.target_sharing = bootstrap, target_sharing
        online = getattr(self.value_network, "network", None) if self._is_live else self.value_network
        paths = [path for path, module in online.named_modules() if isinstance(module, Scales)]  # type: ignore[union-attr]
        if len(paths) > 1:
            raise ValueError(f"Only one part of a network can have prior_scale='auto', not all of {paths}.")
        self._scales_path = paths[0] if paths else None

    @property
    def _is_live(self) -> bool:
        return isinstance(self.value_network, LiveNetwork)

    @torch.no_grad()
    def calibrate(self, tensordict: TensorDictBase) -> None:
        """Show newly collected steps to a network with ``prior_scale="auto"``, which follows their scale.

        Call it before the first update, and then on each batch that is collected.
        """
        if (path := self._scales_path) is None:
            raise ValueError("calibrate() is for a network with prior_scale='auto'.")
        if self._scale("is_fixed") or not (steps := unpadded(tensordict)).numel():
            return
        keys, network = self.tensor_keys, self.value_network
        if not steps["next", keys.reward].isfinite().all():
            raise ValueError(f"{('next', keys.reward)} is not finite. Nothing was measured.")
        scales = (network.network if self._is_live else network).get_submodule(path)
        scales.is_measuring = True
        try:
            shape = self._values(self._network_inputs(steps), "frozen").shape[:-2]
        finally:
            scales.is_measuring = False
        reward = steps["next", keys.reward].reshape(*shape, -1).float().mean(-1)
        discount = self._read_discount(steps, shape)
        goes_on = ~self._read_per_item(steps, ("next", keys.terminated), shape).bool()
        discount = goes_on * (self.value_estimator.gamma if discount is None else discount)
        with nullcontext() if self._is_live else self.value_network_params.to_module(network):
            scales.measure_returns(reward.flatten(), discount.flatten())
        if not self._is_live:
            where = tuple(path.split("."))
            self.target_value_network_params[where].update_(self.value_network_params[where])
        elif network.target is not None:
            network.target.get_submodule(path).load_state_dict(scales.state_dict())

    def _scale(self, name: str) -> Tensor:
        """A buffer of the online network's ``Scales``."""
        assert self._scales_path is not None
        if self._is_live:
            return self.value_network.network.get_buffer(f"{self._scales_path}.{name}")
        return self.value_network_params.get((*self._scales_path.split("."), name))

    def _distance(self, value: Tensor, target: Tensor) -> Tensor:
        """In the network's unit, so that clipping and the optimizer act alike at any scale."""
        if self._scales_path is None:
            return super()._distance(value, target)
        is_ready = (self._scale("count") > 0) | self._scale("is_fixed").bool()
        require_all(is_ready, _UNCALIBRATED)
        unit = torch.where(is_ready, self._scale("unit"), torch.nan)  # a graph cannot raise
        return super()._distance(value / unit, target / unit)

    def _next_value(self, data: TensorDictBase) -> Tensor:
        values = super()._next_value(data)
        if share := self.target_sharing:
            values = (1 - share) * values + share * values.mean(-1, keepdim=True)
        # Nothing that was seen could add up to more. Heads with rewards of their own are another matter.
        if self._scales_path is not None and data["next", self.tensor_keys.reward].shape[-1] == 1:
            high = self._scale("high")
            ceiling = torch.where(high > 0, high / (1 - self.value_estimator.gamma), 0) + self._scale(
                "headroom"
            )
            values = torch.where(self._scale("is_fixed").bool(), values, values.minimum(ceiling))
        return values

    def _extra_keys(self) -> list[NestedKey]:
        return super()._extra_keys() + ([self.tensor_keys.bootstrap_mask] if self.bootstrap else [])

    def member_parameters(self) -> list[Tensor]:
        """The parameters whose first dimension is the head. ``Learner`` clips each head on its own."""
        if self._is_live:
            layers = (x for x in self.value_network.network.modules() if isinstance(x, EnsembleLinear))
            return [parameter for layer in layers for parameter in layer.parameters()]
        return [
            self.value_network_params.get((*path.split("."), name))
            for path, layer in self.value_network.named_modules()
            if isinstance(layer, EnsembleLinear)
            for name, _ in layer.named_parameters()
        ]

    def _values(self, data: TensorDictBase, role: Role) -> Tensor:
        key = self.tensor_keys.action_value
        values = self._run("value_network", data, role)[key]
        if values.ndim < data.ndim + 2:
            raise ValueError(f"{key!r} has shape {tuple(values.shape)}; expected [*batch, heads, actions].")
        return values

    def _combine_heads(self, data: TensorDictBase, losses: Tensor, errors: Tensor) -> tuple[Tensor, Tensor]:
        if not self.bootstrap:
            return losses.sum(-1), errors.mean(-1)
        if data.get(key := self.tensor_keys.bootstrap_mask, None) is None:
            raise KeyError(
                f"{type(self).__name__} needs {key!r}, which is not in the batch. Give the replay buffer a "
                "BootstrapMask transform, or pass bootstrap=False."
            )
        mask = self._read(data, key, losses.shape).bool()
        error = torch.where(mask, errors, 0).sum(-1) / mask.sum(-1).clamp_min(1)
        return torch.where(mask, losses, 0).sum(-1), error
