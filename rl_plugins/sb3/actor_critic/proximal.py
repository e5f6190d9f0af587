"""Epochs of minibatches under a clipped loss, with SB3's schedules and early stopping."""

import math
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import torch
from stable_baselines3.common.utils import FloatSchedule
from tensordict import TensorDictBase

from rl_plugins._util.batch import FlatBatch, as_tensordict
from rl_plugins.learner.result import is_loss
from rl_plugins.objectives._networks import frozen
from rl_plugins.recipes.base.settings import COUNT, FROM_0
from rl_plugins.sb3.actor_critic.logs import TrainingLog
from rl_plugins.sb3.common.on_policy import OnPolicy
from rl_plugins.sb3.common.settings import setting

_KL_TOLERANCE = 1.5  # SB3 stops at this multiple of target_kl
_SOME_CLIP = 1.0  # gives the loss a buffer, which each train() fills


class Proximal(OnPolicy):
    """PPO's way of training, for any loss with its clipping arguments."""

    _unsaved: ClassVar[tuple[str, ...]] = ("_log",)
    batch_size: int = setting(COUNT)
    n_epochs: int = setting(COUNT)
    clip_range: Any = setting(FROM_0)
    clip_range_vf: Any = setting(FROM_0)
    target_kl: float | None = setting(FROM_0)
    normalize_advantage: bool
    _log: TrainingLog | None = None

    def _check_setup(self) -> None:
        super()._check_setup()
        if min((ranges := self._clip_ranges(1.0)).values()) < 0:
            raise ValueError(f"A clip range cannot be negative, got {ranges}.")

    def _clip_ranges(self, progress_remaining: float) -> dict[str, float]:
        ranges = {"clip_range": self.clip_range, "clip_range_vf": self.clip_range_vf}
        return {name: FloatSchedule(x)(progress_remaining) for name, x in ranges.items() if x is not None}

    def _clipping_arguments(self) -> dict[str, Any]:
        """The loss's arguments that give SB3's meanings."""
        return {
            "clip_value": None if self.clip_range_vf is None else _SOME_CLIP,
            "pessimistic_value": False,
            "loss_critic_type": "l2",
            "normalize_advantage": self.normalize_advantage,
        }

    def _loss_coefficients(self) -> dict[str, float]:
        ranges = self._clip_ranges(self._current_progress_remaining).values()
        return super()._loss_coefficients() | dict(zip(("clip_epsilon", "clip_value"), ranges, strict=False))

    def _train_epochs(self, minibatches: Callable[[], Iterable[FlatBatch]]) -> None:
        """``minibatches`` is called once per epoch."""
        outputs: list[Any] = []
        log, updates_before, samples = TrainingLog(self), self._n_updates, 0
        for epoch in range(self.n_epochs):
            first, refused = len(outputs), None
            for batch in minibatches():
                if (refused := self._refusal(batch)) is not None:
                    outputs.append(refused)
                    break
                outputs.append(self._update(batch).outputs)
                samples += math.prod(batch.shape)
            self._n_updates = updates_before + epoch + 1  # SB3 counts epochs
            if refused is not None:
                if self.verbose >= 1:
                    print(f"Stopping early in epoch {epoch}: the KL reached {refused['kl_approx']:.3g}.")
                break

        def mean(name: str, start: int = 0) -> float:
            return torch.stack([output[name] for output in outputs[start:]]).mean().item()

        self._log = log.summarize(
            self,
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
            outputs = self._training.learner.loss(as_tensordict(batch))
        return outputs if outputs["kl_approx"] > _KL_TOLERANCE * self.target_kl else None
