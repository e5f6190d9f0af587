"""One DQN loss over many heads."""

from dataclasses import dataclass
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn

from rl_plugins.modules import EnsembleLinear
from rl_plugins.objectives._networks import LiveNetwork, Role
from rl_plugins.objectives.dqn import DQNLoss


class EnsembleDQNLoss(DQNLoss):
    """Bootstrapped DQN (Osband et al. 2016, 2018): each head trains against its own target.

    The loss is the sum over heads of each head's DQN loss, so a head's gradient does not depend on how many
    others there are. The priority is the mean |δ| of the heads that train on the transition. The reward is
    ``[*, 1]``, or ``[*, heads]`` to give each head its own.

    Args:
        value_network: writes ``action_value``, ``[*, heads, actions]``.
        bootstrap: whether to read ``bootstrap_mask``, ``[*, heads]``, which says who trains on what.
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

    def __init__(self, value_network: nn.Module, *, bootstrap: bool = True, **kwargs: Any) -> None:
        super().__init__(value_network, **kwargs)
        self.bootstrap = bootstrap

    def _extra_keys(self) -> list[NestedKey]:
        return super()._extra_keys() + ([self.tensor_keys.bootstrap_mask] if self.bootstrap else [])

    def member_parameters(self) -> list[Tensor]:
        """The parameters whose first dimension is the head. ``Learner`` clips each head on its own."""
        if isinstance(self.value_network, LiveNetwork):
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
        mask = self._read(data, self.tensor_keys.bootstrap_mask, losses.shape).bool()
        error = torch.where(mask, errors, 0).sum(-1) / mask.sum(-1).clamp_min(1)
        return torch.where(mask, losses, 0).sum(-1), error
