"""What every algorithm adds to its SB3 base class: a learner, logs and a format version."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from tensordict import TensorDictBase
from torch.optim import Optimizer
from torchrl.objectives import LossModule

from rl_plugins.learner import Learner, TargetUpdate, UpdateResult

FORMAT_VERSION = 1
_LOSS_SMOOTHING = 0.01


class LearnerAlgorithm(BaseAlgorithm):
    """Trains through a ``Learner``.

    Weights, targets included, belong to the policy. The loss and the learner are views of them that are
    rebuilt on load, so a saved model does not depend on how TorchRL lays out its state.
    """

    _action_spaces: ClassVar[tuple[type[spaces.Space], ...]] = (spaces.Discrete,)
    _action_space_advice: ClassVar[str] = (
        "Discretize the actions, as with gymnasium.wrappers.DiscretizeAction, or use an algorithm such as "
        "SAC or PPO."
    )
    _learner: Learner | None = None
    _last_batch: TensorDictBase | None = None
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
        return {**vars(self), "_learner": None}

    def _check_setup(self) -> None:
        if self.format_version > FORMAT_VERSION:
            raise ValueError(
                f"This model was saved in format {self.format_version}, and this release of rl_plugins reads "
                f"formats up to {FORMAT_VERSION}. Upgrade rl_plugins."
            )
        if not hasattr(self, "action_space"):
            raise ValueError(f"{type(self).__name__} needs an environment.")
        space = self.action_space
        if not isinstance(space, self._action_spaces):
            raise self._action_space_error(space)
        if np.any(getattr(space, "start", 0)):
            raise ValueError(f"{type(self).__name__} needs an action space that starts at 0, got {space}.")

    @staticmethod
    def _check_exploration(initial: float, final: float, fraction: float) -> None:
        if not (0 <= initial <= 1 and 0 <= final <= 1 and fraction > 0):
            raise ValueError(
                "exploration_initial_eps and exploration_final_eps must be in [0, 1] and "
                f"exploration_fraction positive; got {initial}, {final} and {fraction}."
            )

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

    @classmethod
    def _action_space_error(cls, space: Any) -> ValueError:
        kinds = " or ".join(kind.__name__ for kind in cls._action_spaces)
        return ValueError(
            f"{cls.__name__} needs a {kinds} action space, got {space}. {cls._action_space_advice}"
        )

    @contextmanager
    def _explaining_action_space(self) -> Iterator[None]:
        """Around SB3's constructor, whose own check is a bare assertion."""
        try:
            yield
        except AssertionError as error:
            if hasattr(self, "action_space") and not isinstance(self.action_space, self._action_spaces):
                raise self._action_space_error(self.action_space) from error
            raise

    @contextmanager
    def _timed(self, activity: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self._seconds[activity] += time.perf_counter() - start

    def _prepare_updates(self) -> None:
        """Pass on the settings that callbacks commonly change on a live model."""
        self.policy.set_training_mode(True)
        self._update_learning_rate(self._optimizer())
        self.learner.compile = self.compile
        self.learner.set_clipping(self.max_grad_norm, self.max_grad_value)
        self._update_loss_settings()

    def _update_loss_settings(self) -> None:
        self.learner.loss.value_estimator.gamma.fill_(self.gamma)

    def _update(self, batch: TensorDictBase) -> UpdateResult:
        result = self._last_update = self.learner.update(batch)
        self._last_batch = batch
        previous = result.loss if self._running_loss is None else self._running_loss
        self._running_loss = previous + _LOSS_SMOOTHING * (result.loss - previous)
        self._n_updates += 1
        return result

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
        return [*super()._excluded_save_params(), "_learner", "_last_update", "_last_batch"]
