"""What every algorithm adds to its SB3 base class: a learner and logs."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tensordict import TensorDictBase
from torch.optim import Optimizer
from torchrl.objectives import LossModule

from rl_plugins._torch_internals import without_distribution_checks
from rl_plugins.learner import Learner, TargetUpdate, UpdateResult
from rl_plugins.learner.batch import Batch, as_tensordict
from rl_plugins.sb3._acting import DirectActing
from rl_plugins.sb3._saving import FORMAT_VERSION, SavedAlgorithm

_LOSS_SMOOTHING = 0.01


class LearnerAlgorithm(SavedAlgorithm, DirectActing):
    """Trains through a ``Learner``.

    Weights, targets included, belong to the policy. The loss and the learner are views of them that are
    rebuilt on load, so a saved model does not depend on how TorchRL lays out its state.
    """

    _learner: Learner | None = None
    _last_input: Batch | None = None
    _waits = True
    gamma: float
    max_grad_norm: float

    def _init_learning(self, compile: bool, max_grad_value: float | None) -> None:
        self.compile = compile
        self.max_grad_value = max_grad_value
        self.format_version = FORMAT_VERSION
        self._seconds = dict.fromkeys(("acting", "env", "optimizing"), 0.0)
        self._running_loss: float | None = None
        self._last_update: UpdateResult | None = None

    @property
    def learner(self) -> Learner:
        """The learner, built anew after the model was copied or the policy was given another optimizer."""
        if self._learner is None or self._learner.optimizer is not self._optimizer():
            self._reset_learner()
        assert self._learner is not None
        return self._learner

    def _optimizer(self) -> Optimizer:
        return self.policy.optimizer

    def _build_loss(self) -> tuple[LossModule, TargetUpdate | None]:
        """The loss over the policy's networks, and the target updater that steps with each update."""
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        # Copying would untie the loss from the policy.
        return {**vars(self), "_learner": None, "_acting_recorder": None}

    def _target_updater(self, loss: LossModule, tau: float, interval: int) -> TargetUpdate:
        """An updater whose ``interval`` counts the model's updates, those before a load included."""
        updater = TargetUpdate(loss, tau=tau, interval=interval)
        updater.counter = self._n_updates % interval
        return updater

    def _set_target_timetable(self, tau: float, interval: int) -> None:
        updater = self.learner.target_updater
        assert updater is not None
        updater.tau, updater.interval = tau, interval

    def _reset_learner(self) -> None:
        loss, target_updater = self._build_loss()
        self._learner = Learner(
            loss,
            self._optimizer(),
            max_grad_norm=self.max_grad_norm,
            max_grad_value=self.max_grad_value,
            target_updater=target_updater,
            compile=self.compile,
        )
        self._learner._allow_replay()

    @contextmanager
    def _timed(self, activity: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self._seconds[activity] += time.perf_counter() - start

    @contextmanager
    def _updating(self) -> Iterator[None]:
        """Around the updates of one ``train``. On a GPU, their losses are read together at the end."""
        start = time.perf_counter()
        try:
            self._prepare_updates()
            self._waits = not self._can_run_ahead()
            with without_distribution_checks():
                yield
            for loss in () if self._waits else self.learner.wait():
                self._note_loss(loss)
        finally:
            self._waits = True
            self._seconds["optimizing"] += time.perf_counter() - start

    def _can_run_ahead(self) -> bool:
        return self.device.type == "cuda"

    def _prepare_updates(self) -> None:
        """Pass on the settings that callbacks commonly change on a live model."""
        self.policy.set_training_mode(True)
        learner = self.learner
        self._update_learning_rate(learner.optimizer)
        learner.compile = self.compile
        learner.set_clipping(self.max_grad_norm, self.max_grad_value)
        self._update_loss_settings()

    def _update_loss_settings(self) -> None:
        self.learner.loss.value_estimator.gamma.fill_(self.gamma)

    def _set_coefficients(self, **coefficients: float) -> None:
        """Write into the loss's buffers, which a compiled update reads."""
        loss = self.learner.loss
        for name, value in coefficients.items():
            getattr(loss, name).fill_(value)

    def _update(self, batch: Batch) -> UpdateResult:
        learner = self.learner
        is_wrapped = "update" in vars(learner)  # a user's wrapper takes a TensorDict, and nothing else
        if is_wrapped:
            result = learner.update(batch := as_tensordict(batch))
        else:
            result = learner.update(batch, wait=self._waits)
        self._last_update, self._last_input = result, batch
        if self._waits or is_wrapped:
            self._note_loss(result.loss)
        self._n_updates += 1
        return result

    def _note_loss(self, loss: float) -> None:
        previous = loss if self._running_loss is None else self._running_loss
        self._running_loss = previous + _LOSS_SMOOTHING * (loss - previous)

    @property
    def _last_batch(self) -> TensorDictBase | None:
        return None if self._last_input is None else as_tensordict(self._last_input)

    def _record_diagnostics(self) -> None:
        """Runs only when logs are written."""
        for activity, seconds in self._seconds.items():
            self.logger.record(f"time/{activity}", seconds)
        if self._last_update is not None:
            figures = self._last_update.diagnostics()
            if hasattr(self.learner.loss, "statistics"):
                figures.update(self.learner.loss.statistics(self._last_batch))
            for name, value in figures.items():
                self.logger.record(f"train/{name}", value)
            self.logger.record("train/loss_running_mean", self._running_loss)
            self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")

    def dump_logs(self, *args: Any, **kwargs: Any) -> None:
        self._record_diagnostics()
        super().dump_logs(*args, **kwargs)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_learner", "_last_update", "_last_input", "_waits"]
