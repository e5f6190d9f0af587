"""Run folders with no frozen settings: those of earlier releases, and those that RL Zoo writes."""

import hashlib
import json
import pickle
import re
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

_PYTHON = "tag:yaml.org,2002:python/"


class _Description(str):
    def __repr__(self) -> str:
        return str(self)


def final_model(folder: Path, name: str) -> Path | None:
    """SB3 took a dot in the environment's name for a suffix, and saved beside the folder of that name."""
    return path if (path := folder / f"{name}_2").is_file() else None


def described(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The flags and the settings, as plain values. No Python object is built."""
    files = list(folder.glob("*/args.yml"))
    if not files:
        raise ValueError("it has no args.yml")
    flags = {name: _plain(node) for name, node in _entries(files[0]).items()}
    settings = {name: _plain(node) for name, node in _entries(files[0].with_name("config.yml")).items()}
    for name, value in settings.items():
        if re.search("<lambda>|<run_path>", repr(value)):  # the name says nothing, but the model has the code
            saved = _saved_attributes(folder / f"{files[0].parent.name}.zip").get(name, str(folder))
            code = saved.get(":serialized:", saved) if isinstance(saved, dict) else saved
            settings[name] = _Description(f"function#{_digest(str(code))}")
    settings["n_timesteps"] = int(
        flags["n_timesteps"] if flags["n_timesteps"] > 0 else settings["n_timesteps"]
    )
    if flags.get("env_kwargs"):
        settings["env_kwargs"] = flags["env_kwargs"]
    if re.match("MiniGrid|BabyAI", flags["env"]) and not (folder / "run.json").exists():
        settings["evaluation"] = "stochastic"
    return flags, settings


def settings_of(folder: Path, name: str, wanted: Iterable[str]) -> dict[str, Any]:
    """The ``wanted`` settings, with their Python objects. Others may name a function that is gone."""
    files = [folder / name / "config.yml", folder / name / "args.yml"]
    settings, flags = (_entries(path) if path.exists() else {} for path in files)
    build = yaml.UnsafeLoader("").construct_document
    found = {key: build(settings[key]) for key in wanted if key in settings}
    if "env_kwargs" in flags and (env_kwargs := build(flags["env_kwargs"])):
        found["env_kwargs"] = env_kwargs
    return found


def statistics_file(model: Path, name: str) -> Path | None:
    """The saved ``VecNormalize`` that belongs to a model whose file holds none.

    A run kept one such file. Each new best model overwrote it, and at last the final model did.

    Raises:
        LookupError: if the model's own statistics were overwritten.
    """
    folder, is_best = model.parent, model.name == "best_model.zip"
    if is_best and (folder / "vecnormalize.pkl").exists():  # PEARL and VariBAD kept a second one
        return folder / "vecnormalize.pkl"
    if not (shared := folder / name / "vecnormalize.pkl").exists():
        return None
    if not (is_best or re.fullmatch(r"rl_model_\d+_steps\.zip", model.name)):
        return shared
    owners = [folder / f"{name}.zip", final_model(folder, name), folder / "best_model.zip"]
    steps = [_saved_attributes(x).get("num_timesteps") for x in (model, *owners) if x and x.exists()]
    if steps[:1] == steps[1:2] or not pickle.loads(shared.read_bytes()).norm_obs:
        return shared
    raise LookupError(
        f"{model} was saved without its VecNormalize statistics, and {shared} has another step's."
    )


def _entries(path: Path) -> dict[str, yaml.Node]:
    """RL Zoo dumps an OrderedDict, which is a list of pairs."""
    root = yaml.compose(path.read_bytes(), yaml.SafeLoader)
    if not isinstance(root, yaml.SequenceNode):
        raise ValueError(f"{path.name} holds no settings")
    return {key.value: value for key, value in (pair.value for pair in root.value[0].value)}


def _plain(node: yaml.Node) -> Any:
    if node.tag.startswith(f"{_PYTHON}name:"):
        return _Description(node.tag.rpartition(":")[2])
    if node.tag.startswith(_PYTHON) and node.tag != f"{_PYTHON}tuple":
        return _Description(f"{node.tag.rpartition('.')[2]}#{_digest(yaml.serialize(node))}")
    if isinstance(node, yaml.MappingNode):
        return {_plain(key): _plain(value) for key, value in node.value}
    if isinstance(node, yaml.SequenceNode):
        return (tuple if node.tag.startswith(_PYTHON) else list)(map(_plain, node.value))
    return yaml.SafeLoader("").construct_document(node)


def _saved_attributes(model: Path) -> dict[str, Any]:
    if not model.exists():
        return {}
    with zipfile.ZipFile(model) as archive:
        return json.loads(archive.read("data"))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:10]
