"""Goal-conditioned Q-learning, with no reward."""

from dataclasses import dataclass
from typing import Any, ClassVar

from tensordict import NestedKey, TensorDict, TensorDictBase, unravel_key
from tensordict.nn import TensorDictModule, TensorDictModuleBase, dispatch
from torch import nn
from torchrl.objectives import ValueEstimators
from torchrl.objectives.value import TD0Estimator

from rl_plugins.data.layout import OBSERVED_KEY, is_n_step
from rl_plugins.functional import greedy_value, masked_reduce, pick
from rl_plugins.objectives.values.dqn import DQNLoss


class GoalDQNLoss(DQNLoss):
    """Learns Q(s, a, g): minus the discounted number of steps from s to the goal g (Kaelbling 1993).

    The target is -1 where the step reaches g, and otherwise -1 + γ max Q̄(s', ·, g). An episode that
    terminates elsewhere counts as ``max_steps`` away. The task's reward is not read, so any steps serve, each
    with any ``goal``. Take half of the goals from later in the same episode (Andrychowicz et al. 2017).

    A step reaches its goal where ``("next", "goal_reached")`` says so or, without that entry, where the next
    observation equals the goal.

    Args:
        value_network: reads ``observation`` and ``goal``, and writes ``action_value``. A plain module is
            given those two as its arguments.
        max_steps: the next state's value is kept between minus this and 0.
        gap_increase: the target is lowered by this share of the action's gap to the best one, up to
            ``max_gap`` steps (advantage learning; Bellemare et al. 2016). The best action's value stays, and
            greedy paths loop less often.
        **kwargs: as for ``DQNLoss``, but for ``pessimism``. Double Q and Huber's loss are the defaults.

    Examples:
        >>> import torch
        >>> from torchrl.envs import GymEnv
        >>> from torchrl.objectives import SoftUpdate
        >>> from rl_plugins.modules import GoalNetwork
        >>> loss = GoalDQNLoss(GoalNetwork(in_features=4, n_actions=2))
        >>> updater = SoftUpdate(loss, tau=0.05)
        >>> steps = GymEnv("CartPole-v1").rollout(5)
        >>> steps["goal"] = steps["next", "observation"][-1].expand(5, -1)
        >>> loss(steps)["loss"].shape
        torch.Size([])
    """

    @dataclass
    class _AcceptedKeys(DQNLoss._AcceptedKeys):
        observation: NestedKey = "observation"
        goal: NestedKey = "goal"
        goal_reached: NestedKey = "goal_reached"

    default_keys = _AcceptedKeys
    _estimators: ClassVar[dict[ValueEstimators, type]] = {ValueEstimators.TD0: TD0Estimator}
    _schedulable_buffers = frozenset({"max_steps", "gap_increase", "max_gap"})

    def __init__(
        self,
        value_network: nn.Module,
        *,
        max_steps: float = 100.0,
        gap_increase: float = 0.7,
        max_gap: float = 10.0,
        **kwargs: Any,
    ) -> None:
        if "pessimism" in kwargs:
            raise TypeError("GoalDQNLoss takes no pessimism.")
        if not gap_increase < 1:
            raise ValueError(f"gap_increase must be under 1, got {gap_increase}.")
        if not isinstance(value_network, TensorDictModuleBase):
            value_network = TensorDictModule(value_network, ["observation", "goal"], ["action_value"])
        defaults: dict[str, Any] = {"double_dqn": True, "loss_function": "smooth_l1"}
        super().__init__(value_network, **defaults | kwargs)
        self._register_coefficients(max_steps=max_steps, gap_increase=gap_increase, max_gap=max_gap)

    @property
    def in_keys(self) -> list[NestedKey]:
        keys = self.tensor_keys
        unread = [unravel_key(("next", key)) for key in (keys.goal, keys.reward)]
        return [key for key in super().in_keys if key not in unread]

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        if is_n_step(tensordict):
            raise ValueError("GoalDQNLoss counts single steps, and the batch holds n-step transitions.")
        keys = self.tensor_keys
        has_flag = tensordict.get(("next", keys.goal_reached), None) is not None
        if (goal := tensordict.get(keys.goal, None)) is None:
            raise KeyError(f"GoalDQNLoss needs {keys.goal!r}, which is not in the batch. See set_keys().")
        if goal.shape != (expected := tensordict.get(keys.observation, goal).shape) and not has_flag:
            raise ValueError(f"{keys.goal!r} has the shape {goal.shape}, and the observations {expected}.")
        data = tensordict.exclude(("next", OBSERVED_KEY)).clone(False).set(("next", keys.goal), goal)
        next_value = self._next_value(data).clamp(-self.max_steps, 0 * self.max_steps)
        before = self._values(self._network_inputs(data), "target").squeeze(-2)
        values = self._values(self._network_inputs(data), "online").squeeze(-2)
        shape = values.shape[:-1]
        valid, weight = self._read_valid(data, shape), self._read_weight(data, shape)
        action = self._read_action(data, shape, values.shape[-1])

        if has_flag:
            reached = self._read_per_item(data, ("next", keys.goal_reached), shape).bool().unsqueeze(-1)
        else:
            following = self._read(data, ("next", keys.observation), goal.shape)
            reached = (following == goal).reshape(*shape, -1).all(-1, keepdim=True)
        terminated = self._read_per_item(data, ("next", keys.terminated), shape).bool().unsqueeze(-1)
        reward = -1 - (terminated & ~reached) * self.value_estimator.gamma * self.max_steps
        target = self._returns(data, reward.to(values), next_value.where(~reached, 0), valid).squeeze(-1)
        mask = self._read_action_mask(data, values.shape, following=False)
        gap = greedy_value(before, mask=mask) - pick(before, action)
        target = target - self.gap_increase * gap.clamp(0 * self.max_gap, self.max_gap)

        chosen = pick(values, action)
        self._write_priority(tensordict, (target - chosen.detach()).abs(), valid)
        return TensorDict(
            loss=self._reduced(self._distance(chosen, target), valid, weight),
            q_mean=masked_reduce(chosen.detach(), valid),
        )
