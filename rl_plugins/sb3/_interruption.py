"""Leaving ``learn`` by Ctrl-C or by an error, with a model that can be saved and resumed."""

import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from rl_plugins.sb3._finite import FiniteAlgorithm


class InterruptibleAlgorithm(FiniteAlgorithm):
    """Holds Ctrl-C back until the next step, where no update or write to the buffer is half done."""

    _interrupted = False

    if not TYPE_CHECKING:  # type checkers keep each class's own signature

        def learn(self, total_timesteps: int, *args: Any, **kwargs: Any) -> Any:
            """Train for ``total_timesteps``, and return the model. The other arguments are SB3's:

            ``callback``, ``log_interval``, ``tb_log_name``, ``reset_num_timesteps`` and ``progress_bar``.
            """
            with self._interruptible():
                return super().learn(total_timesteps, *args, **kwargs)

    def _check_step(self, observation: Any, rewards: np.ndarray, infos: list[dict[str, Any]]) -> None:
        if self._interrupted:
            raise KeyboardInterrupt
        FiniteAlgorithm._check_step(self, observation, rewards, infos)

    @contextmanager
    def _interruptible(self) -> Iterator[None]:
        takes_over = (
            threading.current_thread() is threading.main_thread()
            and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        )
        if takes_over:
            signal.signal(signal.SIGINT, self._on_interrupt)
        try:
            yield
        except BaseException as error:
            if not self._is_in_step_after(error):
                self._last_obs = None  # the next learn() resets the environments
            if self._interrupted and not isinstance(error, KeyboardInterrupt):
                raise KeyboardInterrupt from error  # Ctrl-C also ends a SubprocVecEnv's workers
            raise
        finally:
            if takes_over and signal.getsignal(signal.SIGINT) == self._on_interrupt:
                signal.signal(signal.SIGINT, signal.default_int_handler)
            pending = vars(self).pop("_interrupted", False)
        if pending:
            raise KeyboardInterrupt

    def _on_interrupt(self, *_: Any) -> None:
        if self._interrupted:
            raise KeyboardInterrupt
        self._interrupted = True
        try:
            print("Stopping at the next step. Press Ctrl-C again to stop at once.", file=sys.stderr)
        except RuntimeError:  # the signal came in the middle of a write to the same stream
            return

    def _is_in_step_after(self, error: BaseException) -> bool:
        """On-policy collection notes the new observation whatever a callback does. Elsewhere, who knows."""
        frames = traceback.walk_tb(error.__traceback__)
        return isinstance(self, OnPolicyAlgorithm) and any(
            isinstance(frame.f_locals.get("self"), BaseCallback) for frame, _ in frames
        )

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_interrupted"]
