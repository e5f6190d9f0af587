"""The writer, the table of moved names, and what ``load`` opens."""

import io
import json
import os
import sys
import tomllib
import zipfile
from functools import partial
from importlib import import_module
from importlib.metadata import metadata
from pathlib import Path

import numpy as np
import pytest
import torch
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from rl_plugins import data, sb3
from rl_plugins._migrations import names
from tests.sb3.runs import assert_same, stored, tiny, weights

ROOT = Path(__file__).parents[1]


@pytest.mark.skipif(os.name == "nt", reason="limits the size of files")
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_full_disk_leaves_the_previous_file_and_no_litter(tmp_path):
    import resource

    exported, example = tiny(sb3.A2C).export(), np.zeros(3, np.float32)
    writers = {
        "option": sb3.Option(torch.nn.Linear(9, 9)).save,
        "policy": tiny(sb3.OptionCritic).policy.save,
        **{kind.__name__: tiny(kind).policy.save for kind in (sb3.DQN, sb3.SAC, sb3.PPO)},
        "pt2": partial(exported.save, observation=example),
        "onnx": partial(exported.to_onnx, observation=example),
        "priorities": data.PrioritizedSampler(8).dumps,
        "balance": data.BalancedSampler(8).dumps,
        "tasks": data.TaskReplayBuffer(2).dumps,
    }
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    for name, write in writers.items():
        write(tmp_path / "new folder" / name)
        before = files()
        with pytest.raises((OSError, RuntimeError)):
            resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
            try:
                write(tmp_path / "new folder" / name)
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert files() == before, name
    assert len(files()) == len(writers)


@pytest.mark.parametrize("name", ["run", "run v1.2"])
def test_a_model_named_like_a_folder_is_saved_beside_it_and_found_there(name, tmp_path):
    (tmp_path / name).mkdir()
    (model := tiny(sb3.A2C)).save(tmp_path / name)
    assert (tmp_path / f"{name}.zip").is_file()
    assert_same(weights(sb3.A2C.load(str(tmp_path / name))), weights(model))


def test_moves_chain_and_the_most_specific_holds(monkeypatch):
    monkeypatch.setattr(names, "MOVED", {"a.b": "x.y", "a.b.c:Old": "z:New", "x.y.d": "w"})
    expected = {
        ("a.b", "Kind"): ("x.y", "Kind"),
        ("a.b.c", "Older"): ("x.y.c", "Older"),
        ("a.b.c", "Old.method"): ("z", "New.method"),
        ("a.b.d", "Kind"): ("w", "Kind"),
        ("a.bc", "Kind"): ("a.bc", "Kind"),
    }
    assert {old: names.present_name(*old) for old in expected} == expected


def test_every_move_leads_somewhere():
    for old in names.MOVED:
        module, name = names.present_name(*f"{old}:__name__".split(":")[:2])
        assert hasattr(import_module(module), name)


@pytest.fixture
def skills(tmp_path, monkeypatch):
    """A user's module."""
    (tmp_path / "skills.py").write_text(
        "import torch\n"
        "from rl_plugins.sb3.common.buffers.replay_buffers import IndexedReplayBuffer\n"
        "class Buffer(IndexedReplayBuffer): pass\n"
        "class Activation(torch.nn.ReLU): pass\n"
        "def right(observation): return 1\n"
        "def rate(progress): return 0.25\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    yield import_module("skills")
    for name in ("skills", "moved_skills"):
        sys.modules.pop(name, None)


def move(skills):
    Path(skills.__file__).rename(Path(skills.__file__).with_stem("moved_skills"))
    del sys.modules["skills"]
    sys.path_importer_cache.clear()


def test_every_kind_of_file_opens_through_the_table(skills, tmp_path, monkeypatch):
    option, layers = sb3.Option(skills.right), {"net_arch": [4], "activation_fn": skills.Activation}
    model = tiny(sb3.OptionDQN, options=[option], policy_kwargs=layers, replay_buffer_class=skills.Buffer)
    model.learn(16).save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    model.policy.save(policy := io.BytesIO())
    sb3.option_from(model, skills.right).save(tmp_path / "option")
    move(skills)
    monkeypatch.setitem(names.MOVED, "skills", "moved_skills")
    loaded = sb3.OptionDQN.load(tmp_path / "model")
    loaded.load_replay_buffer(tmp_path / "buffer")
    assert_same(weights(loaded), weights(model))
    assert_same(stored(loaded), stored(model))
    found = [
        loaded.options[0].policy,
        type(loaded.replay_buffer),
        type(model.policy).load(io.BytesIO(policy.getvalue())).activation_fn,
        sb3.Option.load(tmp_path / "option").termination,
    ]
    assert {part.__module__ for part in found} == {"moved_skills"}


def test_a_keyword_replaces_a_setting_whose_code_is_gone(skills, tmp_path):
    tiny(sb3.OptionDQN, options=[sb3.Option(skills.right)], learning_rate=skills.rate).save(tmp_path / "m")
    move(skills)
    with pytest.raises(
        ValueError, match="'learning_rate' that cannot be opened here: No module named 'skills'"
    ):
        sb3.OptionDQN.load(tmp_path / "m", options=[sb3.Option(len)])
    loaded = sb3.OptionDQN.load(tmp_path / "m", options=[sb3.Option(len)], learning_rate=0.5)
    assert (loaded.policy.options[0].policy, loaded.lr_schedule(1)) == (len, 0.5)
    with pytest.raises(TypeError, match="no setting 'colour'"):
        sb3.OptionDQN.load(tmp_path / "m", colour=1)


def test_an_older_model_is_saved_again_in_the_present_format(tmp_path):
    old = sb3.OptionCritic.load(ROOT / "tests/sb3/saved/format_1/OptionCritic.zip")
    old.save(tmp_path / "model")
    settings = json.loads(zipfile.ZipFile(tmp_path / "model.zip").read("data"))
    assert (settings["format_version"], settings["_saved_by"]) == (2, "OptionCritic")
    assert "_last_options" not in settings


def test_the_pins_install_on_the_oldest_declared_python():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    oldest = project["requires-python"].removeprefix(">=")
    pins = [x for x in (ROOT / "constraints.txt").read_text("utf-8").splitlines() if not x.startswith("#")]
    needs = {pin: metadata(Requirement(pin).name).get("Requires-Python", "") for pin in pins}
    assert len(needs) > 10
    assert not {pin: python for pin, python in needs.items() if oldest not in SpecifierSet(python)}
