"""Training on advantages: the logs that ``A2C``, ``PPO`` and ``ProximalOptionCritic`` share, and epochs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.utils import FloatSchedule, explained_variance
from tensordict import TensorDictBase
from torch import Tensor
from torch.distributions import Distribution

from rl_plugins._torch_internals import copy_all
from rl_plugins.functional.policy_gradient import policy_statistics
from rl_plugins.learner.batch import FlatBatch, as_tensordict
from rl_plugins.learner.optimizers import optimized_parameters
from rl_plugins.learner.result import is_loss
from rl_plugins.objectives._contract import frozen
from rl_plugins.sb3._base import LearnerAlgorithm
from rl_plugins.sb3._bridge import observation_tensors

_COMPARED_STATES = 512
_KL_TOLERANCE = 1.5  # SB3 stops at this multiple of target_kl


class AdvantageTraining(LearnerAlgorithm):
    """Records SB3's figures after each ``train``, where callbacks look for them, and ours with the logs."""

    rollout_buffer: RolloutBuffer
    _summary: dict[str, float]
    _old_weights: list[Tensor] | None = None

    def _policy_parts(self, observations: Any, rows: slice) -> Sequence[Distribution]:
        """The action's independent parts at ``observations``, which are those ``rows`` of the flat buffer."""
        raise NotImplementedError

    def _prepare_updates(self) -> None:
        super()._prepare_updates()
        weights = optimized_parameters(self.policy.optimizer)
        with torch.no_grad():
            if self._old_weights is None or len(self._old_weights) != len(weights):
                self._old_weights = [torch.empty_like(weight) for weight in weights]
            copy_all(self._old_weights, weights)

    def _summarize(self, **figures: float) -> None:
        buffer = self.rollout_buffer
        figures["explained_variance"] = explained_variance(buffer.values.flatten(), buffer.returns.flatten())
        if hasattr(self.policy, "log_std"):
            figures["std"] = self.policy.get_parameter("log_std").detach().exp().mean().item()
        self._summary, self._advantages = figures, buffer.advantages
        self._record_summary()

    def _record_summary(self) -> None:
        for name, value in self._summary.items():
            self.logger.record(f"train/{name}", value)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")

    def _record_diagnostics(self) -> None:
        super()._record_diagnostics()
        self.logger.record("rollout/buffer_size", self.rollout_buffer.size() * self.n_envs)
        if self._old_weights is not None and hasattr(self, "_summary"):
            self._record_summary()  # where a name is both SB3's and the loss's, SB3's meaning holds
            self.logger.record("train/advantage_abs", float(np.abs(self._advantages).mean()))
            for name, value in self._compare_policies(self._old_weights).items():
                self.logger.record(f"train/{name}", value)

    @torch.no_grad()
    def _compare_policies(self, old_weights: list[Tensor]) -> dict[str, float]:
        """The policy before the last ``train`` against the present one, on states of the newest rollout."""
        buffer = self.rollout_buffer
        if not (stored := buffer.size() * self.n_envs):
            return {}
        rows = slice(0, stored, -(-stored // _COMPARED_STATES))
        flat = observation_tensors(
            buffer.observations, self.observation_space, (buffer.buffer_size * self.n_envs,), "cpu"
        )
        observations = (
            {key: part[rows].to(self.device) for key, part in flat.items()}
            if isinstance(flat, dict)
            else flat[rows].to(self.device)
        )
        self.policy.set_training_mode(False)
        with _swapped(optimized_parameters(self.policy.optimizer), old_weights):
            old = self._policy_parts(observations, rows)
        if not old:
            return {}
        every = torch.ones(len(range(stored)[rows]), dtype=torch.bool, device=self.device)
        return policy_statistics(old, self._policy_parts(observations, rows), every)

    def _reset_learner(self) -> None:
        super()._reset_learner()
        self._old_weights = None  # they belong to the previous optimizer's parameters

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_summary", "_advantages", "_old_weights"]


@contextmanager
def _swapped(parameters: list[Tensor], values: list[Tensor]) -> Iterator[None]:
    present = [parameter.data for parameter in parameters]
    try:
        for parameter, value in zip(parameters, values, strict=False):  # a group may have been added since
            parameter.data = value
        yield
    finally:
        for parameter, value in zip(parameters, present, strict=True):
            parameter.data = value


class ProximalTraining(AdvantageTraining):
    """Epochs of minibatches under a clipped loss, with SB3's schedules and early stopping."""

    batch_size: int
    n_epochs: int
    clip_range: Any
    clip_range_vf: Any
    normalize_advantage: bool
    target_kl: float | None

    def _clip_ranges(self, progress_remaining: float) -> dict[str, float]:
        ranges = {"clip_range": self.clip_range, "clip_range_vf": self.clip_range_vf}
        return {name: FloatSchedule(x)(progress_remaining) for name, x in ranges.items() if x is not None}

    def _clipping_arguments(self) -> dict[str, Any]:
        """The loss's arguments that give SB3's meanings."""
        if self.n_epochs < 1 or (self.batch_size is not None and self.batch_size < 1):
            raise ValueError(
                f"n_epochs and batch_size must be at least 1, got {self.n_epochs} and {self.batch_size}."
            )
        ranges = self._clip_ranges(1.0)
        if min(ranges.values()) < 0:
            raise ValueError(f"A clip range cannot be negative, got {ranges}.")
        return {
            "clip_epsilon": ranges["clip_range"],
            "clip_value": ranges.get("clip_range_vf"),
            "pessimistic_value": False,
            "loss_critic_type": "l2",
        }

    def _prepare_updates(self) -> None:
        if (self.clip_range_vf is None) != (self.learner.loss.clip_value is None):
            self._reset_learner()
        super()._prepare_updates()
        loss, ranges = self.learner.loss, self._clip_ranges(self._current_progress_remaining)
        loss.normalize_advantage = self.normalize_advantage
        loss.clip_epsilon = ranges["clip_range"]
        if self.clip_range_vf is not None:
            loss.clip_value = ranges["clip_range_vf"]

    def _train_epochs(self, minibatches: Callable[[], Iterable[FlatBatch]]) -> None:
        """``minibatches`` is called once per epoch."""
        outputs: list[Any] = []
        updates_before, samples = self._n_updates, 0
        for epoch in range(self.n_epochs):
            first, refused = len(outputs), None
            for batch in minibatches():
                if (refused := self._refusal(batch)) is not None:
                    outputs.append(refused)
                    break
                outputs.append(self._update(batch).outputs)
                samples += batch.shape[0]
            self._n_updates = updates_before + epoch + 1  # SB3 counts epochs
            if refused is not None:
                if self.verbose >= 1:
                    print(f"Stopping early in epoch {epoch}: the KL reached {refused['kl_approx']:.3g}.")
                break

        def mean(name: str, start: int = 0) -> float:
            return torch.stack([output[name] for output in outputs[start:]]).mean().item()

        self._summarize(
            loss=sum(value.item() for name, value in outputs[-1].items() if is_loss(name)),
            policy_gradient_loss=mean("loss_objective"),
            value_loss=mean("value_error"),
            entropy_loss=-mean("entropy"),
            approx_kl=mean("kl_approx", first),
            clip_fraction=mean("clip_fraction"),
            epochs=self._n_updates - updates_before,
            samples=samples,
            **self._clip_ranges(self._current_progress_remaining),
        )

    def _refusal(self, batch: FlatBatch) -> TensorDictBase | None:
        """The loss's outputs, if the policy has moved too far to train on ``batch``."""
        if self.target_kl is None:
            return None
        with frozen(self.policy):
            outputs = self.learner.loss(as_tensordict(batch))
        return outputs if outputs["kl_approx"] > _KL_TOLERANCE * self.target_kl else None
