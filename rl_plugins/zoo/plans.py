"""A frozen copy of a run's flags and settings. The run trains on it, whatever becomes of their files."""

import pickle
from argparse import Namespace
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import cloudpickle
import gymnasium
from rl_zoo3.utils import EnvironmentName

from rl_plugins.zoo.algorithms import ALL_ALGORITHMS
from rl_plugins.zoo.errors import UsageError
from rl_plugins.zoo.identity import Describer, Description, as_text, short_digest
from rl_plugins.zoo.models import files_beside
from rl_plugins.zoo.runs import FROZEN, Record
from rl_plugins.zoo.sources import file_digest, module_digest, own_modules


@dataclass(frozen=True)
class Plan:
    """One run, before it has a folder. ``frozen`` is the pickle of its flags and settings."""

    record: Record
    frozen: bytes


def plans_for(arguments: Namespace, settings: dict[str, Any], seeds: list[int]) -> list[Plan]:
    describer, plain = Describer(), {}
    for name, value in [*settings.items(), ("eval_env_kwargs", arguments.eval_env_kwargs)]:
        try:
            plain[name] = describer.plain(value)
        except (TypeError, pickle.PicklingError) as error:
            raise UsageError(
                f"A run keeps a copy of its settings, but {name} cannot be copied: {error}"
            ) from error
    flags = vars(arguments) | {"eval_env_kwargs": plain.pop("eval_env_kwargs")}

    names = [*describer.names, *arguments.gym_packages, _module_of(arguments.env)]
    names.append(ALL_ALGORITHMS[arguments.algo].__module__)
    modules = {name: module_digest(name) for name in own_modules(names)}
    files = {name: file_digest(name) for name in sorted(describer.files)}
    for name, digests in {"code": modules, "files": files}.items():
        if digests:
            plain[name] = Description(f"#{short_digest(as_text(digests))}")
    if arguments.trained_agent:
        model = Path(arguments.trained_agent)
        files |= {
            str(x): file_digest(x) for x in (model, *files_beside(model, EnvironmentName(arguments.env)))
        }

    record = Record.of(flags, plain, modules=modules, files=files)
    return [
        Plan(replace(record, seed=seed), cloudpickle.dumps((vars(arguments) | {"seed": seed}, settings)))
        for seed in seeds
    ]


def _module_of(env_id: str) -> str:
    entry_point = gymnasium.spec(env_id).entry_point
    return entry_point.partition(":")[0] if isinstance(entry_point, str) else str(entry_point.__module__)


def thaw(folder: Path) -> tuple[Namespace, dict[str, Any]]:
    """The flags and the settings of the run in ``folder``."""
    try:
        flags, settings = pickle.loads((folder / FROZEN).read_bytes())
    except (EOFError, pickle.UnpicklingError, ImportError, AttributeError) as error:
        raise UsageError(f"Cannot read {folder / FROZEN}: {error}") from error
    return Namespace(**flags), settings


def check_sources(record: Record) -> None:
    """Raise if a module or file that the settings only name is not what it was when they were frozen."""
    changed = [name for name, digest in record.modules.items() if module_digest(name) != digest]
    changed += [name for name, digest in record.files.items() if file_digest(name) != digest]
    if changed:
        raise UsageError(
            f"{', '.join(changed)} changed or went missing after this run was planned. Undo that to go on "
            "with this run, or repeat the command for a new one."
        )
