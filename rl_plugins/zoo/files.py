"""Reading settings files, and choosing an environment's entry."""

import difflib
import importlib
import re
import runpy
from pathlib import Path
from typing import Any

import gymnasium
import rl_zoo3
import yaml

from rl_plugins.zoo.errors import UsageError

PACKAGED = Path(__file__).with_name("settings")
ZOO = Path(rl_zoo3.__file__).with_name("hyperparams")
_TYPO_SIMILARITY = 0.85


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, where YAML would let the last one win."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        keys = [key for key, _ in node.value if isinstance(key, yaml.ScalarNode) and key.value != "<<"]
        for index, key in enumerate(keys):
            if any(key.value == earlier.value for earlier in keys[:index]):
                raise yaml.MarkedYAMLError(
                    problem=f"{key.value!r} is given twice", problem_mark=key.start_mark
                )
        return node


# In YAML 1.1, 1e-3 is a string.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)


def read(source: str | Path) -> dict[str, Any]:
    """The entries of a YAML file, or the ``hyperparams`` of a Python file or module."""
    path = Path(source)
    try:
        if path.suffix.lower() in (".yml", ".yaml"):
            with path.open("rb") as file:  # given bytes, PyYAML reads the BOM
                entries = yaml.load(file, _Loader)
        elif path.suffix == ".py":
            entries = runpy.run_path(str(path)).get("hyperparams")
        elif path.is_file():
            raise UsageError(f"The name of a settings file must end in .yml, .yaml or .py: {source}")
        else:
            entries = getattr(importlib.import_module(str(source)), "hyperparams", None)
    except (OSError, ModuleNotFoundError, yaml.YAMLError) as error:
        raise UsageError(f"Cannot read {source}: {error}") from error
    if not isinstance(entries, dict):
        raise UsageError(f"{source} must map each environment's id to its settings.")
    if loose := [key for key, entry in entries.items() if not isinstance(entry, dict)]:
        raise UsageError(f"In {source}, indent the settings under an environment's id. Check {loose}.")
    return entries


def find_entry(algo: str, env_id: str, is_atari: bool, own_file: str | None) -> tuple[dict[str, Any], str]:
    """The environment's settings, and where they are from.

    Without ``own_file``, the order is: this package's entry, RL Zoo's, this package's default.
    """
    files: list[Any] = [own_file] if own_file else [PACKAGED / f"{algo}.yml", ZOO / f"{algo}.yml"]
    sources = {file: read(file) for file in files if own_file or file.exists()}
    if own_file and env_id not in sources[own_file]:
        unknown = [str(key) for key in sources[own_file] if key not in gymnasium.registry]
        for typo in difflib.get_close_matches(env_id, unknown, 1, _TYPO_SIMILARITY):
            raise UsageError(f"{own_file} has an entry for {typo!r}. Did you mean {env_id!r}?")
    for key in (env_id, *["atari"] * is_atari, "default"):
        for file, entries in sources.items():
            if key in entries:
                return dict(entries[key]), f"the entry {key!r} of {file}"
    raise UsageError(
        f"{files[0]} has no entry for {env_id!r} and no 'default': only {list(sources[files[0]])}."
    )
