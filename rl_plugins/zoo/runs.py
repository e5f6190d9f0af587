"""A run's folder: RL Zoo's layout, and a record of what the run is."""

import csv
import json
import re
import shutil
import zipfile
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from rl_zoo3.utils import EnvironmentName

from rl_plugins._migrations import runs as older
from rl_plugins._util.files import atomic_write, write_text
from rl_plugins.zoo.errors import UsageError
from rl_plugins.zoo.identity import Description, as_text, short_digest
from rl_plugins.zoo.sources import file_digest

RECORD, FROZEN, CHECKPOINT = "run.json", "settings.pkl", "checkpoint"
UNFINISHED, LOCK, OUTPUT, LOGS = "unfinished", ".lock", "output.txt", "progress.csv"
# What reading a damaged file raises.
DAMAGE = (
    *(OSError, EOFError, ValueError, LookupError, TypeError),
    *(csv.Error, yaml.YAMLError, zipfile.BadZipFile, zlib.error),
)
_FORMAT = 2
# These make another run, whose score is still that of the same settings.
_DECISIVE_FLAGS = (
    *("eval_freq", "eval_episodes", "n_eval_envs", "save_freq", "save_replay_buffer"),
    *("device", "vec_env", "truncate_last_trajectory"),
)


@dataclass(frozen=True)
class Record:
    """What a run is known by.

    Attributes:
        settings: as text. Runs that agree in these, ``algo`` and ``env`` are seeds of one experiment.
        flags: those that decide what else the run does and keeps.
        modules: a digest of each of the user's modules that the run imports.
        files: a digest of each file that it reads.
    """

    algo: str
    env: str
    seed: int
    settings: dict[str, str]
    flags: dict[str, Any]
    modules: dict[str, str | None] = field(default_factory=dict)
    files: dict[str, str | None] = field(default_factory=dict)

    @staticmethod
    def of(flags: dict[str, Any], settings: dict[str, Any], **sources: Any) -> "Record":
        """From ``train``'s flags and the settings, both as plain values."""
        settings = dict(settings)
        if flags.get("eval_env_kwargs"):
            settings["eval_env_kwargs"] = flags["eval_env_kwargs"]
        if "test_tasks" in settings:  # the score is that of the last episode
            settings["eval_episodes"] = flags["eval_episodes"]
        if flags.get("trained_agent"):
            settings["trained_agent"] = _ancestry(Path(flags["trained_agent"]))
        texts = {name: as_text(value) for name, value in sorted(settings.items())}
        decisive = {name: flags.get(name) for name in _DECISIVE_FLAGS}
        if flags.get("cost_keys"):  # only if given, so that runs from before this flag keep their digest
            decisive["cost_keys"] = sorted(set(flags["cost_keys"]))
        return Record(flags["algo"], flags["env"], int(flags["seed"]), texts, decisive, **sources)

    @staticmethod
    def read(folder: Path) -> "Record":
        """Raises one of ``DAMAGE`` if the folder does not say what its run is."""
        fields = json.loads((folder / RECORD).read_bytes()) if (folder / RECORD).exists() else {}
        if "format" not in fields:
            return Record.of(*older.described(folder))
        if fields.pop("format") > _FORMAT:
            raise ValueError("a newer release of rl_plugins wrote it")
        return Record(**fields)

    def write(self, folder: Path) -> None:
        write_text(folder / RECORD, json.dumps({"format": _FORMAT, **vars(self)}, indent=1))

    @property
    def digest(self) -> str:
        """It does not depend on where the files lie."""
        return short_digest(as_text(vars(self) | {"files": sorted(map(str, self.files.values()))}))

    @property
    def label(self) -> str:
        return f"{self.algo} on {self.env}, seed {self.seed}"

    @property
    def steps(self) -> int:
        return int(self.settings["n_timesteps"])


def _ancestry(model: Path) -> Description:
    """Runs that start from the seeds of one experiment are seeds of one experiment too."""
    try:
        origin = as_text(Record.read(model.parent).settings) if _is_written_by_a_run(model) else None
    except (*DAMAGE, RecursionError):  # an older run that was moved may seem to start from itself
        origin = None
    return Description(f"{model.stem}#{short_digest(origin or file_digest(model) or str(model))}")


def _is_written_by_a_run(model: Path) -> bool:
    is_final = (model.parent / model.stem).is_dir()
    return is_final or bool(re.fullmatch(r"best_model|rl_model_\d+_steps", model.stem))


def numbered_runs(logs: Path, algo: str, env: str) -> list[tuple[int, Path]]:
    """The folders of an algorithm's runs in one environment, from the first to the latest."""
    pattern = re.compile(re.escape(EnvironmentName(env)) + r"_(\d+)(_[\da-f-]{36})?")
    folders = (logs / algo).iterdir() if (logs / algo).is_dir() else ()
    return sorted((int(match[1]), folder) for folder in folders if (match := pattern.fullmatch(folder.name)))


def folders_by_digest(logs: Path, algo: str, env: str) -> dict[str, Path]:
    """The runs that are finished or can go on. Of two that are the same, a finished one is given."""
    found: dict[str, Path] = {}
    for _, folder in numbered_runs(logs, algo, env):
        try:
            digest = Record.read(folder).digest
        except DAMAGE:  # it is left as it is, and `report` names it
            continue
        can_go_on = (folder / FROZEN).exists() and (folder / UNFINISHED).exists()
        if is_finished(folder) or (can_go_on and not (digest in found and is_finished(found[digest]))):
            found[digest] = folder
    return found


def new_folder(logs: Path, record: Record, frozen: bytes, suffix: str = "") -> Path:
    """A folder with the next number, for a run that has yet to start."""
    number = 1 + max((number for number, _ in numbered_runs(logs, record.algo, record.env)), default=0)
    folder = logs / record.algo / f"{EnvironmentName(record.env)}_{number}{suffix}"
    folder.mkdir(parents=True)
    try:
        write_text(folder / UNFINISHED, "0")
        write_plan(folder, record, frozen)
    except OSError as error:
        shutil.rmtree(folder)
        raise UsageError(f"Cannot write to {folder}: {error}") from error
    return folder


def write_plan(folder: Path, record: Record, frozen: bytes) -> None:
    with atomic_write(folder / FROZEN) as file:
        file.write(frozen)
    record.write(folder)


def final_model(folder: Path, name: str) -> Path:
    """Where it is or will be. ``name`` is the environment's, as in the folder's name."""
    return older.final_model(folder, name) or folder / f"{name}.zip"


def is_finished(folder: Path) -> bool:
    """The final model is named after the environment, as is the folder of RL Zoo's settings."""
    has_model = any(final_model(folder, path.name).is_file() for path in folder.iterdir() if path.is_dir())
    return has_model and not (folder / UNFINISHED).exists()


def steps_done(folder: Path) -> int:
    try:
        return int((folder / UNFINISHED).read_text() or 0)
    except (FileNotFoundError, PermissionError):  # Windows refuses a file that is being replaced
        return 0
