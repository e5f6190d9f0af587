"""Holding Ctrl-C back until the next step, where no update or write to the buffer is half done."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Interruption:
    """Whoever runs within ``deferred`` raises ``KeyboardInterrupt`` once ``is_pending`` and it is safe to."""

    is_pending = False

    @contextmanager
    def deferred(self) -> Iterator[None]:
        takes_over = (
            threading.current_thread() is threading.main_thread()
            and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        )
        if takes_over:
            signal.signal(signal.SIGINT, self._on_signal)
        try:
            yield
        except Exception as error:
            if self.is_pending:
                raise KeyboardInterrupt from error  # Ctrl-C also ends a SubprocVecEnv's workers
            raise
        finally:
            if takes_over and signal.getsignal(signal.SIGINT) == self._on_signal:
                signal.signal(signal.SIGINT, signal.default_int_handler)
            was_pending, self.is_pending = self.is_pending, False
        if was_pending:
            raise KeyboardInterrupt

    def _on_signal(self, *_: Any) -> None:
        if self.is_pending:
            raise KeyboardInterrupt
        self.is_pending = True
        try:
            print("Stopping at the next step. Press Ctrl-C again to stop at once.", file=sys.stderr)
        except RuntimeError:  # the signal came in the middle of a write to the same stream
            return
