"""One run in a process of its own: ``python -m rl_plugins.zoo.worker FOLDER LOCK [TENSORBOARD_LOG]``."""

import os
import sys
import threading
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from rl_plugins.zoo.errors import UsageError


def train(folder: Path, tensorboard_log: str | None = None) -> None:
    from rl_plugins.zoo import training  # this takes seconds, during which the parent may end

    training.train(folder, tensorboard_log)


def _end_with_the_parent(lock: str) -> None:
    """The parent holds this lock until it ends, however it does. Reading a pipe here could hang Windows."""
    FileLock(lock).acquire(poll_interval=0.2).lock.release()
    with suppress(OSError):
        os.unlink(lock)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_end_with_the_parent, args=[sys.argv[2]], daemon=True).start()
    try:
        train(Path(sys.argv[1]), *sys.argv[3:])
    except UsageError as error:
        sys.exit(str(error))
