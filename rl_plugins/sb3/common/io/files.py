"""Opening the files of models and buffers by SB3's conventions, and saying what a file is."""

import base64
import difflib
import inspect
import json
import os
import pickle
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.save_util import open_path

from rl_plugins._migrations.models import unnamed_algorithm
from rl_plugins._migrations.names import Unpickler, loads
from rl_plugins._util.files import atomic_write
from rl_plugins._util.formats import require_known_format

MODEL, BUFFER, TASK_BUFFER = (
    "a model",
    "a replay buffer of DQN's family, SAC or XQC",
    "a replay buffer of PEARL or VariBAD",
)
_ZIP_START, _PICKLE_START = b"PK", b"\x80"
# SB3's own files do not name their class, and are told by their settings.
_SB3_MARKS = {
    "DQN": {"exploration_final_eps", "tau"},
    "SAC": {"target_entropy", "tau"},
    "TD3": {"policy_delay", "target_noise_clip"},
    "PPO": {"gae_lambda", "n_epochs"},
    "A2C": {"gae_lambda", "normalize_advantage"},
}


def replacing(path: Any, suffix: str) -> AbstractContextManager[Any]:
    """``atomic_write`` to ``path``, with ``suffix`` if it has none or is a folder. A stream is passed on."""
    if not isinstance(path, str | os.PathLike):
        return nullcontext(open_path(path, "w"))
    path = Path(path)
    return atomic_write(path if path.suffix and not path.is_dir() else f"{path}.{suffix}")


@contextmanager
def reading(path: Any, suffix: str, expected: str) -> Iterator[Any]:
    """The open file, once it is known to be of the ``expected`` kind and, if it is an archive, whole."""
    if isinstance(path, str | os.PathLike):
        path = Path(f"{Path(path)}.{suffix}" if Path(path).is_dir() else path)
    file = open_path(path, "r", suffix=suffix)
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
        return "an unknown kind of file (it wasn't a zip-file or a pickle)"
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


def saved_settings(file: Any, expected: str) -> dict[str, Any]:
    """The attributes of a model of the ``expected`` algorithm, with no pickle among them opened."""
    with zipfile.ZipFile(file) as archive:
        settings = json.loads(archive.read("data"))
    check_format(file, settings.get("format_version", 1))
    of_sb3 = (name for name, marks in _SB3_MARKS.items() if marks <= settings.keys())
    saved = settings.get("_saved_by") or unnamed_algorithm(settings.keys()) or next(of_sb3, expected)
    if saved != expected:
        raise ValueError(f"{name_of(file)} holds a model of {saved}, not of {expected}: use {saved}.load().")
    return settings


def unpickled(file: Any, name: str, value: Any) -> Any:
    """The value of one of ``saved_settings``."""
    if not (isinstance(value, dict) and ":serialized:" in value):
        return value
    try:
        return loads(base64.b64decode(value[":serialized:"]))
    except (ImportError, AttributeError, TypeError, RuntimeError) as error:  # SB3 would go on without it
        raise ValueError(
            f"{name_of(file)} holds a setting {name!r} that cannot be opened here: {error}. Make its code "
            f"importable, or replace it by load(..., custom_objects={{{name!r}: ...}})."
        ) from error


def check_names(algorithm: type, given: Iterable[str], settings: dict[str, Any]) -> None:
    """SB3's ``load`` makes an attribute of any keyword, so a misspelt one would change nothing."""
    arguments = (inspect.signature(kind.__init__).parameters for kind in algorithm.__mro__)  # type: ignore[misc]
    known = {"replay_buffer", *settings}.union(dir(algorithm), *arguments)
    for name in sorted(set(given) - known):
        meant = difflib.get_close_matches(name, known, 1, 0.85)
        advice = f"Did you mean {meant[0]!r}?" if meant else "To add an attribute, assign it after loading."
        raise TypeError(f"{algorithm.__name__} has no setting {name!r}. {advice}")


def read_replay_buffer(file: Any) -> ReplayBuffer:
    try:
        buffer = Unpickler(file).load()
    except (EOFError, pickle.UnpicklingError) as error:
        raise damaged(file, str(error)) from error
    if not isinstance(buffer, ReplayBuffer):
        raise ValueError(f"{name_of(file)} holds a {type(buffer).__name__}, which is not a ReplayBuffer.")
    return buffer


def check_format(file: Any, version: int) -> None:
    require_known_format(name_of(file), version)


def damaged(file: Any, sign: str) -> ValueError:
    return ValueError(f"{name_of(file)} is truncated or damaged: {sign}. Use an earlier checkpoint.")


def name_of(file: Any) -> str:
    return str(getattr(file, "name", "The file"))
