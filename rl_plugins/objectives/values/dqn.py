"""TorchRL's DQN loss, with the papers' priorities, weights and noise."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import dispatch
from torch import Tensor, nn
from torchrl import objectives
from torchrl.envs import ExplorationType
from torchrl.modules import QValueModule

from rl_plugins.functional import greedy_value, masked_reduce, pick
from rl_plugins.functional.q_learning import conservative_gap
from rl_plugins.modules.agents.adapter import find_mask_key
from rl_plugins.objectives.base.contract import Distance, Reduction, TemporalDifferenceLoss, checked_reduction
from rl_plugins.objectives.base.networks import Role, as_module


class DQNLoss(TemporalDifferenceLoss, objectives.DQNLoss):
    """DQN (Mnih et al. 2015), double (van Hasselt 2016), noisy (Fortunato 2018), prioritized (Schaul 2016).

    It differs from TorchRL's in that the priority is |δ|, weights give mean(w·ℓ), and every pass through
    a ``NoisyLinear`` draws fresh noise, so that its scale learns. Actions may be indices or one-hot.

    Args:
        value_network: writes ``action_value``, ``[*, actions]``. A plain module is given ``observation``.
        loss_function: ``"l2"``, ``"smooth_l1"`` (Huber) or ``"l1"``.
        delay_value: whether Q(s', ·) comes from target parameters.
        double_dqn: whether the online network chooses the next action.
        action_space: optional, as TorchRL's loss takes it; it must describe one discrete action.
        action_mask_key: the boolean mask of valid actions. By default, that of a ``QValueActor``, or else
            ``action_mask`` if it is there.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``.
        use_prioritized_weights: whether to read ``priority_weight``; ``"auto"`` does when it is there.
        pessimism: for learning from a log, the weight of a term that lowers the values of actions that were
            not taken (conservative Q-learning; Kumar et al. 2020). It is returned as ``loss_pessimism``.
        reward_size: the size of a typical reward. That term measures values in it.

    Examples:
        >>> import torch
        >>> from torchrl.objectives import SoftUpdate
        >>> loss = DQNLoss(torch.nn.Linear(3, 2), double_dqn=True)
        >>> updater = SoftUpdate(loss, tau=0.01)
        >>> ended = torch.zeros(5, 1, dtype=torch.bool)
        >>> value, q_mean = loss(
        ...     observation=torch.randn(5, 3), action=torch.randint(2, (5,)), next_reward=torch.ones(5, 1),
        ...     next_observation=torch.randn(5, 3), next_done=ended, next_terminated=ended)
        >>> value.shape
        torch.Size([])
    """

    @dataclass
    class _AcceptedKeys(objectives.DQNLoss._AcceptedKeys):
        action_mask: NestedKey | None = None
        discount: NestedKey = "n_step_discount"

    default_keys = _AcceptedKeys
    out_keys = ["loss", "q_mean"]  # noqa: RUF012
    deterministic_sampling_mode = ExplorationType.RANDOM
    _network_names = ("value_network",)
    _is_pessimistic = False
    next_value_rule: Callable[..., Tensor] | None = None  # takes the place of next_value, as a recipe's may

    def __init__(
        self,
        value_network: nn.Module,
        *,
        loss_function: Distance = "l2",
        delay_value: bool = True,
        double_dqn: bool = False,
        action_space: Any = None,
        action_mask_key: NestedKey | None = None,
        reduction: Reduction | None = None,
        use_prioritized_weights: Literal["auto"] | bool = "auto",
        pessimism: float = 0.0,
        reward_size: float = 1.0,
    ) -> None:
        if loss_function not in ("l2", "smooth_l1", "l1"):
            raise ValueError(f"loss_function must be 'l2', 'smooth_l1' or 'l1', got {loss_function!r}.")
        value_network = as_module(value_network, "action_value")
        super().__init__(
            value_network,
            loss_function=loss_function,
            delay_value=delay_value,
            double_dqn=double_dqn,
            action_space="categorical" if action_space is None else action_space,
            reduction=checked_reduction(reduction),
            use_prioritized_weights=use_prioritized_weights,
        )
        if self.action_space not in ("categorical", "one_hot"):
            raise ValueError(f"DQNLoss needs one discrete action, not {self.action_space!r}; discretize it.")
        for module in value_network.modules():
            if isinstance(module, QValueModule) and action_mask_key is None:
                action_mask_key = module.action_mask_key
        self.tensor_keys.action_mask = action_mask_key
        if not reward_size > 0 or (reward_size != 1 and not pessimism):
            raise ValueError(f"reward_size must be positive, and needs pessimism; got {reward_size}.")
        if pessimism:
            self._register_coefficients(pessimism=pessimism, reward_size=reward_size)
            self._is_pessimistic, self.out_keys = True, [*self.out_keys, "loss_pessimism"]
        self.make_value_estimator()

    @property
    def in_keys(self) -> list[NestedKey]:
        return self._transition_keys(self.value_network.in_keys, *self._extra_keys())

    def _extra_keys(self) -> list[NestedKey]:
        mask = self.tensor_keys.action_mask
        return [] if mask is None else [("next", mask)]

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        # Targets come first: fresh noise is written in place, and backward needs the online pass's.
        next_value = self._next_value(tensordict)
        values = self._values(self._network_inputs(tensordict), "online")
        shape, (n_heads, n_actions) = values.shape[:-2], values.shape[-2:]
        valid, weight = self._read_valid(tensordict, shape), self._read_weight(tensordict, shape)
        action = self._read_action(tensordict, shape, n_actions)

        chosen = pick(values, action.unsqueeze(-1).expand(*shape, n_heads))
        reward = self._read(tensordict, ("next", self.tensor_keys.reward), (*shape, 1), chosen.shape)
        target = self._returns(tensordict, reward.detach().to(chosen).expand_as(chosen), next_value, valid)
        losses, estimate = self._distance(chosen, target), chosen.detach()

        loss, error = self._combine_heads(tensordict, losses, (target - estimate).abs())
        self._write_priority(tensordict, error, valid)
        output = TensorDict(
            loss=self._reduced(loss, valid, weight),
            q_mean=estimate.mean() if valid is None else masked_reduce(estimate.mean(-1), valid),
        )
        if self._is_pessimistic:
            gaps, _ = self._combine_heads(tensordict, self._gaps(tensordict, values, chosen), estimate)
            factor = self._weight_of_gap(losses.mean(-1), valid)
            output.set("loss_pessimism", self._reduced(factor * gaps, valid, weight))
        return output

    def _distance(self, value: Tensor, target: Tensor) -> Tensor:
        return objectives.distance_loss(value, target, self.loss_function)

    def _weight_of_gap(self, losses: Tensor, valid: Tensor | None) -> Tensor:
        """``pessimism`` times the mean TD loss, or the loss of one typical reward if that is more.

        Under a fixed weight, the few large errors where episodes end drown the gap.
        """
        size = self.reward_size.to(losses)
        return self.pessimism * masked_reduce(losses.detach(), valid).maximum(self._distance(size, 0 * size))

    def _gaps(self, data: TensorDictBase, values: Tensor, chosen: Tensor) -> Tensor:
        """Each head's gap in typical rewards."""
        keys, size, mask = self.tensor_keys, self.reward_size.to(values), None
        key = find_mask_key(data, keys.action, keys.action_mask)
        if key is not None and data.get(key, None) is not None:
            mask = self._read_mask(data, key, (*values.shape[:-2], values.shape[-1]))
            mask = mask.unsqueeze(-2).expand_as(values)
        return conservative_gap(values / size, chosen / size, mask)

    def _values(self, data: TensorDictBase, role: Role) -> Tensor:
        """Q as ``[*, heads, actions]``."""
        return self._run("value_network", data, role)[self.tensor_keys.action_value].unsqueeze(-2)

    def _combine_heads(self, data: TensorDictBase, losses: Tensor, errors: Tensor) -> tuple[Tensor, Tensor]:
        """Each transition's loss and priority, from those of its heads."""
        return losses.squeeze(-1), errors.squeeze(-1)

    def _next_values(self, data: TensorDictBase, following: TensorDictBase, role: Role) -> Tensor:
        """Q at the ``following`` states of ``data``."""
        return self._values(following, role)

    def _next_value(self, data: TensorDictBase) -> Tensor:
        following = self._network_inputs(data, following=True)
        values = self._next_values(data, following, "target")
        selector = self._next_values(data, following, "frozen") if self.double_dqn else None
        mask = self._read_action_mask(data, (*values.shape[:-2], values.shape[-1]), following=True)
        mask = None if mask is None else mask.unsqueeze(-2).expand_as(values)
        return (self.next_value_rule or self.next_value)(values, selector, mask)

    def next_value(self, values: Tensor, selector: Tensor | None, mask: Tensor | None) -> Tensor:
        """V(s') from the target's ``values``, ``[*, heads, actions]``. Override it for another target.

        ``selector`` holds the online values under ``double_dqn``, and ``mask`` any valid actions.
        """
        return greedy_value(values, selector, mask)
