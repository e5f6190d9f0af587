"""The one writer of files: a save that fails or is cut short leaves the previous file whole."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """An open file that replaces ``path`` once it is complete and on disk. Missing folders are created."""
    target = Path(path)
    if target.exists() and not target.is_file():  # a device or a pipe cannot be replaced
        with target.open("wb") as file:
            yield file
        return
    target = target.resolve()  # write through a symbolic link
    target.parent.mkdir(parents=True, exist_ok=True)
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(f"{target} is read-only.")
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
    except BaseException:
        partial.unlink(missing_ok=True)
        raise
    _put_in_place(partial, target)


def write_text(path: str | os.PathLike[str], text: str) -> None:
    """``atomic_write`` for text, in UTF-8."""
    with atomic_write(path) as file:
        file.write(text.encode())


def _put_in_place(finished: Path, target: Path) -> None:
    """``finished`` is removed only once ``target`` holds all of it."""
    try:
        if target.exists():
            shutil.copymode(target, finished)
        finished.replace(target)
    except OSError:  # as onto a bind mount or, on Windows, onto a file that a reader has open
        try:
            shutil.copyfile(finished, target)
        except OSError as error:
            raise type(error)(f"{target} cannot be written: {error}. The new file is {finished}.") from error
        finished.unlink()
