"""Opening the files of models and buffers by SB3's conventions, and saying what a file is."""

import difflib
import inspect
import json
import os
import pickle
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from stable_baselines3.common.save_util import json_to_data, open_path

from rl_plugins._util.files import atomic_write

FORMAT_VERSION = 1
MODEL, BUFFER, TASK_BUFFER = (
    "a model",
    "a replay buffer of DQN's family or SAC",
    "a replay buffer of PEARL or VariBAD",
)
_ZIP_START, _PICKLE_START = b"PK", b"\x80"
# Files without "_saved_by" are told by their settings, so a new class needs no entry. The first match holds.
_MARKS = {
    "PEARL": {"context_size", "tasks_per_update"},
    "GPBoundedDQN": {"gp_inputs", "mask_probability"},
    "BootstrappedDQN": {"n_members", "prior_scale", "mask_probability"},
    "ProximalOptionCritic": {"n_options", "termination_margin", "n_epochs"},
    "OptionCritic": {"n_options", "termination_margin"},
    "DQN": {"exploration_final_eps", "tau"},
    "SAC": {"target_entropy", "tau"},
    "TD3": {"policy_delay", "target_noise_clip"},
    "PPO": {"gae_lambda", "n_epochs"},
    "A2C": {"gae_lambda", "normalize_advantage"},
}


def replacing(path: Any, suffix: str) -> AbstractContextManager[Any]:
    """``atomic_write`` to where SB3 would write. A stream is passed through."""
    if not isinstance(path, str | os.PathLike):
        return nullcontext(open_path(path, "w"))
    path = Path(path) if Path(path).suffix else Path(f"{Path(path)}.{suffix}")
    while path.is_dir():
        warnings.warn(f"{path} is a folder: saving to {path}_2 instead.", stacklevel=2)
        path = Path(f"{path}_2")
    return atomic_write(path)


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
    marked = (name for name, marks in _MARKS.items() if marks <= settings.keys())
    if (saved := settings.get("_saved_by") or next(marked, expected)) != expected:
        raise ValueError(f"{name_of(file)} holds a model of {saved}, not of {expected}: use {saved}.load().")
    return settings


def opened(settings: dict[str, Any], custom_objects: dict[str, Any] | None, *names: str) -> dict[str, Any]:
    """Those of ``saved_settings`` that are named, unpickled."""
    return json_to_data(json.dumps({name: settings.get(name) for name in names}), custom_objects)


def check_names(algorithm: type, given: Iterable[str], settings: dict[str, Any]) -> None:
    """SB3's ``load`` makes an attribute of any keyword, so a misspelt one would change nothing."""
    arguments = (inspect.signature(kind.__init__).parameters for kind in algorithm.__mro__)  # type: ignore[misc]
    known = {"replay_buffer", *settings}.union(dir(algorithm), *arguments)
    for name in sorted(set(given) - known):
        problem = f"{algorithm.__name__} has no setting {name!r}"
        if meant := difflib.get_close_matches(name, known, 1, 0.85):
            raise TypeError(f"{problem}. Did you mean {meant[0]!r}?")
        warnings.warn(f"{problem}: it only becomes an attribute.", stacklevel=3)


@contextmanager
def explaining_pickle(file: Any) -> Iterator[None]:
    """Around SB3's reading of a replay buffer."""
    try:
        yield
    except (EOFError, pickle.UnpicklingError) as error:
        raise damaged(file, str(error)) from error
    except AssertionError as error:
        raise ValueError(f"{name_of(file)} cannot be used: {error}.") from error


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
