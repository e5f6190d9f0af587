"""The loss of a head that learns the worst margin to come."""

from dataclasses import dataclass
from typing import Any, ClassVar

from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn
from torchrl.objectives import ValueEstimators
from torchrl.objectives.value import TD0Estimator

from rl_plugins.data.layout import is_n_step
from rl_plugins.functional import safety_target, safety_values
from rl_plugins.objectives.base.networks import Role, as_module
from rl_plugins.objectives.values.ensemble_dqn import EnsembleDQNLoss


class SafetyLoss(EnsembleDQNLoss):
    """Safety Q-learning (Fisac et al. 2019): y = (1 - g)·m + g·min(m, max Q̄(s', ·)), or m if terminal.

    The margin m is ``("next", "margin")``. Q̄ is the least of the target's members, capped by
    ``("next", "action_margins")``. The discount g is ``safety_discount`` if the batch has it, and else the
    value estimator's γ. ``rl_plugins.data.CostMargins`` writes all three. The backup takes single steps.

    Args:
        value_network: writes ``safety_value``, ``[*, members, actions]``. A plain module, such as a
            ``SafetyCritic``'s ``head``, is given ``safety_input``.
        **kwargs: as for ``EnsembleDQNLoss``, but without ``bootstrap`` by default.
    """

    @dataclass
    class _AcceptedKeys(EnsembleDQNLoss._AcceptedKeys):
        action_value: NestedKey = "safety_value"
        reward: NestedKey = "margin"
        action_margins: NestedKey = "action_margins"
        discount: NestedKey = "safety_discount"

    default_keys = _AcceptedKeys
    _estimators: ClassVar[dict[ValueEstimators, type]] = {ValueEstimators.TD0: TD0Estimator}

    def __init__(self, value_network: nn.Module, *, bootstrap: bool = False, **kwargs: Any) -> None:
        super().__init__(
            as_module(value_network, "safety_value", "safety_input"), bootstrap=bootstrap, **kwargs
        )

    def _extra_keys(self) -> list[NestedKey]:
        return [*super()._extra_keys(), ("next", self.tensor_keys.action_margins)]

    def _next_values(self, data: TensorDictBase, following: TensorDictBase, role: Role) -> Tensor:
        values = super()._next_values(data, following, role)
        shape = (*values.shape[:-2], values.shape[-1])
        margins = self._read(data, ("next", self.tensor_keys.action_margins), shape)
        return safety_values(values, margins.to(values)).unsqueeze(-2).expand_as(values)

    def _returns(
        self, data: TensorDictBase, reward: Tensor, next_value: Tensor, valid: Tensor | None
    ) -> Tensor:
        keys, shape = self.tensor_keys, next_value.shape[:-1]
        if is_n_step(data) or type(self.value_estimator) is not TD0Estimator:
            raise ValueError("The worst margin is no sum: SafetyLoss needs single steps, and TorchRL's TD0.")
        self._read_per_item(data, ("next", keys.done), shape)
        terminated = self._read_per_item(data, ("next", keys.terminated), shape).bool()
        cut = (terminated if valid is None else terminated | ~valid).unsqueeze(-1).expand_as(reward)
        own = self._read_discount(data, shape)
        discount = self.value_estimator.gamma if own is None else own.unsqueeze(-1).to(reward.dtype)
        return safety_target(reward, next_value, cut, discount)
