"""The terms of a loss that weights log-probabilities by advantages: plain, or with PPO's clipping."""

from typing import ClassVar

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torch.distributions import Distribution
from torchrl.objectives import ValueEstimators, distance_loss
from torchrl.objectives.value import GAE

from rl_plugins.functional import approximate_kl, clipped_objective, clipped_value, masked_reduce, standardize
from rl_plugins.functional.policy_gradient import policy_statistics
from rl_plugins.objectives.base.contract import TemporalDifferenceLoss, checked_reduction

ADVANTAGE_OUTPUTS = ("loss_objective", "loss_critic", "loss_entropy", "entropy", "value_error")
CLIPPED_OUTPUTS = (*ADVANTAGE_OUTPUTS, "kl_approx", "clip_fraction")


class AdvantageLoss(TemporalDifferenceLoss):
    """-sg(A) log π, a critic's distance from its target, and an entropy bonus."""

    default_value_estimator = ValueEstimators.GAE
    _estimators: ClassVar = {**TemporalDifferenceLoss._estimators, ValueEstimators.GAE: GAE}
    _schedulable_buffers = frozenset({"entropy_coeff", "critic_coeff"})

    def _init_terms(
        self,
        loss_critic_type: str,
        normalize_advantage: bool,
        reduction: str | None,
        entropy_coeff: float,
        critic_coeff: float,
    ) -> None:
        if loss_critic_type not in ("l2", "smooth_l1", "l1"):
            raise ValueError(f"loss_critic_type must be 'l2', 'smooth_l1' or 'l1', got {loss_critic_type!r}.")
        self.loss_critic_type = loss_critic_type
        self.normalize_advantage = normalize_advantage
        self.reduction = checked_reduction(reduction)
        self._register_coefficients(entropy_coeff=entropy_coeff, critic_coeff=critic_coeff)
        self.make_value_estimator()

    def _value_targets(self, data: TensorDictBase) -> Tensor:
        """The estimator's returns along a rollout, without gradients."""
        raise NotImplementedError

    def _missing_targets(self, data: TensorDictBase) -> Tensor | None:
        """The value targets, unless the batch brings its own advantages."""
        return self._value_targets(data) if data.get(self.tensor_keys.advantage, None) is None else None

    def _write_advantages(self, rollout: TensorDictBase, value: Tensor) -> TensorDictBase:
        keys, target = self.tensor_keys, self._value_targets(rollout)
        entries = {keys.value: value, keys.value_target: target, keys.advantage: target - value}
        for key, entry in entries.items():
            rollout.set(key, entry.unsqueeze(-1))
        return rollout

    def _compare(
        self, rollout: TensorDictBase, value: Tensor, old: Distribution, new: Distribution
    ) -> dict[str, float]:
        """The diagnostics that are too costly to compute in every update."""
        valid = self._read_valid(rollout, value.shape)
        valid = torch.ones_like(value, dtype=torch.bool) if valid is None else valid
        advantage = self._advantage_and_target(rollout, value, self._missing_targets(rollout))[0]
        return policy_statistics([old], [new], valid) | {
            "advantage_abs": float(masked_reduce(advantage.abs(), valid))
        }

    def _advantage_and_target(
        self, data: TensorDictBase, value: Tensor, target: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        if target is not None:
            return target - value.detach(), target
        advantage, target = (
            self._read_scalar(data, key, value.shape).detach().to(value.dtype)
            for key in (self.tensor_keys.advantage, self.tensor_keys.value_target)
        )
        return advantage, target

    def _terms(
        self, data: TensorDictBase, target: Tensor | None, value: Tensor, log_prob: Tensor, entropy: Tensor
    ) -> dict[str, Tensor]:
        valid, weight = self._read_valid(data, value.shape), self._read_weight(data, value.shape)
        advantage, target = self._advantage_and_target(data, value, target)
        if self.normalize_advantage:
            advantage = standardize(advantage, valid)
        objective, diagnostics = self._objective(data, log_prob, advantage, valid)
        distance = self._critic_distance(data, value, target)
        self._write_priority(data, (target - value.detach()).abs(), valid)
        return {
            "loss_objective": -self._reduced(objective, valid, weight),
            "loss_critic": self.critic_coeff * self._reduced(distance, valid, weight),
            "loss_entropy": -self.entropy_coeff * self._reduced(entropy, valid, weight),
            "entropy": masked_reduce(entropy.detach(), valid),
            "value_error": masked_reduce(distance.detach(), valid),
            **diagnostics,
        }

    def _objective(
        self, data: TensorDictBase, log_prob: Tensor, advantage: Tensor, valid: Tensor | None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """What the policy maximizes on each transition, and any diagnostics."""
        return advantage * log_prob, {}

    def _critic_distance(self, data: TensorDictBase, value: Tensor, target: Tensor) -> Tensor:
        return distance_loss(value, target, self.loss_critic_type)


class ClippedLoss(AdvantageLoss):
    """Keeps the policy, and optionally the critic, near those that collected the batch."""

    _schedulable_buffers = frozenset({"clip_epsilon", "clip_value"})

    def _init_clipping(self, clip_epsilon: float, clip_value: float | None, pessimistic_value: bool) -> None:
        self.pessimistic_value = pessimistic_value
        self._register_coefficients(clip_epsilon=clip_epsilon, clip_value=clip_value)

    def _old_keys(self) -> list[NestedKey]:
        keys = self.tensor_keys
        return [keys.sample_log_prob] if self.clip_value is None else [keys.sample_log_prob, keys.value]

    def _read_old_log_prob(self, data: TensorDictBase, shape: torch.Size) -> Tensor:
        return self._read_scalar(data, self.tensor_keys.sample_log_prob, shape)

    def _objective(
        self, data: TensorDictBase, log_prob: Tensor, advantage: Tensor, valid: Tensor | None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        log_ratio = log_prob - self._read_old_log_prob(data, log_prob.shape).detach().to(log_prob.dtype)
        log_ratio = masked_reduce(log_ratio, valid, "none")  # padding could overflow the ratio
        ratio = log_ratio.exp()
        clipped = (ratio.detach() - 1).abs() > self.clip_epsilon
        return clipped_objective(ratio, advantage, self.clip_epsilon), {
            "kl_approx": masked_reduce(approximate_kl(log_ratio.detach()), valid),
            "clip_fraction": masked_reduce(clipped.to(ratio.dtype), valid),
        }

    def _critic_distance(self, data: TensorDictBase, value: Tensor, target: Tensor) -> Tensor:
        if self.clip_value is None:
            return super()._critic_distance(data, value, target)
        old = self._read_scalar(data, self.tensor_keys.value, value.shape).detach().to(value.dtype)
        distance = super()._critic_distance(data, clipped_value(value, old, self.clip_value), target)
        if self.pessimistic_value:
            return torch.maximum(distance, super()._critic_distance(data, value, target))
        return distance
