"""What both forms of Option-Critic share: the heads, the returns and the termination gradient."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal, NamedTuple

import torch
from tensordict import NestedKey, TensorDictBase, TensorDictParams
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torchrl.objectives import ValueEstimators
from torchrl.objectives.value import GAE

from rl_plugins.functional import (
    arrival_value,
    log_prob_and_entropy,
    masked_reduce,
    pick,
    termination_advantage,
)
from rl_plugins.functional.acting import by_part, mask_logits, require_all
from rl_plugins.functional.option_critic import padded
from rl_plugins.functional.options import anywhere, joined
from rl_plugins.modules.agents.adapter import find_mask_key, unclipped_key
from rl_plugins.modules.options.option_critic import checked_sizes, count_given, fitting_sizes
from rl_plugins.objectives.base.contract import TemporalDifferenceLoss
from rl_plugins.objectives.base.networks import Role
from rl_plugins.objectives.options.advice import advice_keys, read_advice

StateValue = Literal["max", "epsilon_greedy"]


class Heads(NamedTuple):
    """The network's outputs. With a ``scale``, ``policy`` holds Gaussian means; without, logits.

    Given options come last. Their rows of ``policy`` are constants, and ``allowed`` says which may start.
    """

    values: Tensor
    termination: Tensor
    policy: Tensor
    scale: Tensor | None
    allowed: Tensor | None = None


class OptionLoss(TemporalDifferenceLoss):
    """The parts of a loss over options that do not depend on how the policies and the critic are fitted."""

    @dataclass
    class _AcceptedKeys:
        option_value: NestedKey = "option_value"
        termination: NestedKey = "termination"
        action_logits: NestedKey = "action_logits"
        loc: NestedKey = "loc"
        scale: NestedKey = "scale"
        action: NestedKey = "action"
        action_mask: NestedKey | None = field(default=None, kw_only=True)
        option: NestedKey = "option"
        previous_option: NestedKey = "previous_option"
        switched: NestedKey = "option_switched"
        epsilon: NestedKey = "option_epsilon"
        is_init: NestedKey = "is_init"
        reward: NestedKey = "reward"
        done: NestedKey = "done"
        terminated: NestedKey = "terminated"
        discount: NestedKey = "n_step_discount"
        priority: NestedKey = "td_error"
        priority_weight: NestedKey = "priority_weight"
        given_policy: NestedKey = field(default="given_policy", kw_only=True)
        given_termination: NestedKey = field(default="given_termination", kw_only=True)
        given_initiation: NestedKey = field(default="given_initiation", kw_only=True)

    default_keys = _AcceptedKeys
    _schedulable_buffers = frozenset({"termination_margin", "deliberation_cost"})
    _estimators: ClassVar = {**TemporalDifferenceLoss._estimators, ValueEstimators.GAE: GAE}
    _network_names = ("network",)

    network: TensorDictModuleBase
    network_params: TensorDictParams
    target_network_params: TensorDictParams
    action_sizes: tuple[int, ...] | None = None
    n_given = 0

    def _init_options(
        self, network: TensorDictModuleBase, delay_value: bool, state_value: str, margin: float, cost: float
    ) -> None:
        if state_value not in ("max", "epsilon_greedy"):
            raise ValueError(f"state_value must be 'max' or 'epsilon_greedy', got {state_value!r}.")
        self.convert_to_functional(network, "network", create_target_params=delay_value)
        self.delay_value, self.state_value = delay_value, state_value
        self._register_coefficients(termination_margin=margin, deliberation_cost=cost)

    def _init_actions(
        self, sizes: Sequence[int] | None, mask_key: NestedKey | None, n_given: int | None
    ) -> None:
        self.n_given = count_given(self.network, n_given)
        given = None if sizes is None else checked_sizes(sizes)
        self.action_sizes = fitting_sizes(self.network, given, infer=True)
        self.tensor_keys.action_mask = mask_key

    def _option_keys(self, *others: NestedKey) -> list[NestedKey]:
        keys = self.tensor_keys
        acted = [keys.option, keys.previous_option, keys.switched, keys.is_init]
        if self.state_value == "epsilon_greedy":
            acted.append(keys.epsilon)
        if keys.action_mask is not None:
            acted.append(keys.action_mask)
        return self._transition_keys(self.network.in_keys, *acted, *others, *advice_keys(self))

    def _unobserved_keys(self) -> list[NestedKey]:
        return super()._unobserved_keys() + advice_keys(self)

    def _heads(self, data: TensorDictBase, role: Role = "online", following: bool = False) -> Heads:
        keys = self.tensor_keys
        output = self._run("network", self._network_inputs(data, following), role)
        values = output[keys.option_value]
        shape, n = (*values.shape[:-1], values.shape[-1] - self.n_given), values.shape[-1]
        termination, (policy, scale) = (
            self._read(output, keys.termination, shape),
            self._read_policies(output, shape),
        )
        if (given := read_advice(self, data, values, policy.shape[-1], following)) is None:
            return Heads(values, termination, policy, scale)
        if scale is None:
            mask = self._read_action_mask(data, policy[..., 0, :].shape, following, self.action_sizes)
            given = given.under(mask, self.action_sizes)
        _, termination, allowed = joined(anywhere(policy, termination), given)
        return Heads(
            values, termination, padded(policy, n), scale if scale is None else padded(scale, n, 1), allowed
        )

    def _read_policies(self, data: TensorDictBase, shape: tuple[int, ...]) -> tuple[Tensor, Tensor | None]:
        keys = self.tensor_keys
        gaussian = data.get(keys.action_logits, None) is None and data.get(keys.loc, None) is not None
        key = keys.loc if gaussian else keys.action_logits
        policy = self._read(data, key, (*shape, data[key].shape[-1]))
        return policy, self._read(data, keys.scale, policy.shape) if gaussian else None

    def _score(self, data: TensorDictBase, heads: Heads) -> tuple[Tensor, Tensor, Tensor]:
        """Q(s, ω), log π(a | s, ω) and the entropy of π(· | s, ω), for the option that acted."""
        keys, shape, size = self.tensor_keys, heads.values.shape[:-1], heads.policy.shape[-1]
        policy, sizes = self._allowed(data, heads.policy, heads.scale), self.action_sizes
        if heads.scale is None:
            action = self._read_choices(data, shape, size)
        else:
            drawn = unclipped_key(keys.action)
            key = keys.action if data.get(drawn, None) is None else drawn
            action = self._read(data, key, (*shape, size)).detach().to(heads.policy.dtype)
        option = self._read_scalar(data, keys.option, shape)
        log_prob, entropy = log_prob_and_entropy(policy, option, action, heads.scale, sizes)
        if policy is not heads.policy:
            key = find_mask_key(data, keys.action, keys.action_mask)
            require_all(log_prob != -torch.inf, f"The batch holds an action that {key!r} forbids.")
        if self.n_given:
            is_learned = option < heads.values.shape[-1] - self.n_given
            log_prob, entropy = (torch.where(is_learned, x, 0) for x in (log_prob, entropy))
        return pick(heads.values, option), log_prob, entropy

    def _allowed(self, data: TensorDictBase, policy: Tensor, scale: Tensor | None) -> Tensor:
        """The policies, among the actions that each step's mask allows."""
        keys = self.tensor_keys
        if scale is not None and (keys.action_mask is not None or self.action_sizes is not None):
            raise ValueError("action_mask_key and action_sizes need discrete actions.")
        if scale is not None or (key := find_mask_key(data, keys.action, keys.action_mask)) is None:
            return policy
        shape = (*policy.shape[:-2], policy.shape[-1])
        return mask_logits(policy, self._read_mask(data, key, shape, sizes=self.action_sizes))

    def _read_choices(self, data: TensorDictBase, shape: Sequence[int], size: int) -> Tensor:
        """The index of a discrete action, or of each of its parts."""
        key, sizes = self.tensor_keys.action, self.action_sizes
        if sizes is None:
            index, action = self._read_action(data, shape, size), data.get(key)
            if action.shape == (*shape, size):
                require_all(action.sum(-1) <= 1, f"{key!r} has several parts. Give the loss action_sizes.")
            return index
        action = self._read(data, key, (*shape, len(sizes)), (*shape, size)).long()
        return action if action.shape[-1] == len(sizes) else by_part(action, sizes, 0).argmax(-1)

    def _value_targets(self, data: TensorDictBase) -> Tensor:
        """Returns that pay the deliberation cost, and bootstrap from the arrival value."""
        keys = self.tensor_keys
        values, termination, *_, allowed = self._heads(data, "target", following=True)
        if self.delay_value:  # β is that of the network that acts
            termination = self._heads(data, "frozen", following=True).termination
        shape = values.shape[:-1]
        option, switched, reward = (
            self._read_scalar(data, key, shape) for key in (keys.option, keys.switched, ("next", keys.reward))
        )
        is_first = self._read_per_item(data, keys.is_init, shape)
        reward = reward.detach().to(values.dtype) - self.deliberation_cost * (
            switched.bool() & ~is_first.bool()
        )
        arrival, valid = arrival_value(values, termination, option, allowed), self._read_valid(data, shape)
        return self._returns(data, reward.unsqueeze(-1), arrival.unsqueeze(-1), valid).squeeze(-1)

    def _termination_terms(
        self, data: TensorDictBase, heads: Heads, valid: Tensor | None, weight: Tensor | None
    ) -> dict[str, Tensor]:
        """β(s, ω_prev) · sg(Q(s, ω_prev) - V(s) + ξ + η), and the mean of that β."""
        keys, shape = self.tensor_keys, heads.values.shape[:-1]
        continuing = ~self._read_per_item(data, keys.is_init, shape).bool()
        # There is no previous option on a first step, whatever the entry holds.
        previous = self._read_scalar(data, keys.previous_option, shape) * continuing
        epsilon = 0.0 if self.state_value == "max" else self._read_scalar(data, keys.epsilon, shape)
        margin = self.termination_margin + self.deliberation_cost
        advantage = termination_advantage(heads.values.detach(), previous, margin, epsilon, heads.allowed)
        beta = pick(heads.termination, previous)
        if self.n_given:
            continuing = continuing & (previous < heads.values.shape[-1] - self.n_given)
        return {
            "loss_termination": self._reduced(beta * advantage * continuing, valid, weight),
            "termination_probability": masked_reduce(
                beta.detach(), continuing if valid is None else continuing & valid
            ),
        }
