"""Writing a file whole or not at all, and saying what a file is."""

import json
import os
import shutil
import uuid
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from stable_baselines3.common.save_util import open_path

FORMAT_VERSION = 1
MODEL, BUFFER, TASK_BUFFER = "a model", "a replay buffer of DQN's family or SAC", "a replay buffer of PEARL"
_ZIP_START, _PICKLE_START = b"PK", b"\x80"


@contextmanager
def replacing(path: Any, suffix: str) -> Iterator[Any]:
    """A file that takes the place of ``path`` once it is whole and on disk. A stream is passed through."""
    if not isinstance(path, str | os.PathLike):
        yield open_path(path, "w")
        return
    target = _destination(Path(path), suffix)
    if target.exists() and not target.is_file():  # a device or a pipe cannot be replaced
        with target.open("wb") as file:
            yield file
        return
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(f"{target} is read-only.")
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, partial)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _destination(path: Path, suffix: str) -> Path:
    """Where SB3 would write, past any symbolic link."""
    if not path.suffix:
        path = Path(f"{path}.{suffix}")
    if path.is_dir():
        warnings.warn(f"{path} is a folder: saving to {path}_2 instead.", stacklevel=2)
        return _destination(Path(f"{path}_2"), suffix)
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


@contextmanager
def reading(path: Any, suffix: str, expected: str) -> Iterator[Any]:
    """The open file, once it is known to be of the ``expected`` kind and, if it is an archive, whole."""
    file = open_path(Path(path) if isinstance(path, os.PathLike) else path, "r", suffix=suffix)
    try:
        if file.seekable():
            start = file.tell()
            found = _kind(file, is_archive=expected == MODEL and zipfile.is_zipfile(file), start=start)
            if found != expected:
                raise ValueError(f"{name_of(file)} is {found}, not {expected}.")
            file.seek(start)
        yield file
    finally:
        if file is not path:
            file.close()


def _kind(file: Any, is_archive: bool, start: int) -> str:
    """``is_archive`` spares a look at the start, where a stream that was just written does not stand."""
    file.seek(start)
    head = _ZIP_START if is_archive else file.read(len(_ZIP_START))
    if head.startswith(_PICKLE_START):
        return BUFFER
    if not _ZIP_START.startswith(head):
        return "an unknown kind of file"
    try:
        with zipfile.ZipFile(file) as archive:
            if (member := archive.testzip()) is not None:
                raise damaged(file, f"{member} fails its checksum")
            names, offset = archive.namelist(), min((x.header_offset for x in archive.infolist()), default=0)
    except zipfile.BadZipFile as error:
        raise damaged(file, "its index is missing") from error
    if "data" in names:
        return MODEL
    if offset > start:  # what was found is the index of one of the archives within
        raise damaged(file, "its index is missing")
    return TASK_BUFFER if any(name.endswith("data.pkl") for name in names) else "an unknown kind of archive"


def saved_settings(file: Any) -> dict[str, Any]:
    """A model's attributes, with no pickle among them opened."""
    with zipfile.ZipFile(file) as archive:
        return json.loads(archive.read("data"))


def check_format(file: Any, version: int) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{name_of(file)} was saved in format {version}, and this release of rl_plugins reads formats up "
            f"to {FORMAT_VERSION}. Upgrade rl_plugins."
        )


def damaged(file: Any, sign: str) -> ValueError:
    return ValueError(f"{name_of(file)} is truncated or damaged: {sign}. Use an earlier checkpoint.")


def name_of(file: Any) -> str:
    return str(getattr(file, "name", "The file"))
