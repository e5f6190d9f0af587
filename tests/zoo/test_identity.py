"""A run is known by a frozen copy of its settings, and its names and settings stay text."""

import csv
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np
import pytest
from markdown_it import MarkdownIt

from rl_plugins import sb3
from rl_plugins.zoo import main, worker
from rl_plugins.zoo.errors import UsageError
from rl_plugins.zoo.identity import Describer, as_text
from rl_plugins.zoo.results import find_runs
from rl_plugins.zoo.runs import Record
from tests.zoo.test_cli import train
from tests.zoo.test_experiments import LINE, RUNS, planned

SETTINGS = """
import functools, numpy as np, torch
from rl_plugins.sb3 import Option
BONUS, NAMES = 0.01, {"left", "right", "up", "down"}
def scaled(left, by=2):
    return scaled(left - 1) if left > 1 else by * BONUS * left
class Decay:
    power = 3
    def __init__(self, start): self.start = start
    def __call__(self, left): return self.start * left**self.power
values = [
    lambda left: scaled(left) + ("up" in NAMES),
    Decay(0.5),
    functools.partial(scaled, by=7),
    np.arange(2000) == 1000,
    [Option.load("skill"), Option(lambda x: 1, termination=0.25)],
    {"activation_fn": torch.nn.Tanh, "net_arch": [64]},
]
"""
EDITS = [
    *[("0.01", "0.02"), ("by=2", "by=4"), ('"down"', '"back"'), ("power = 3", "power = 2"), ("0.5", "0.6")],
    *[("by=7", "by=8"), ("== 1000", "== 1001"), ("x: 1", "x: 0"), ("0.25", "0.75"), ("Tanh", "ReLU")],
    *[("* BONUS", "+ BONUS"), ('"skill"', '"other"')],
]


def described(source):
    exec(source, names := {"__name__": "settings"})
    return as_text(Describer().plain(names["values"]))


def test_any_change_to_a_setting_changes_its_text_and_nothing_else_does():
    for seed, name in enumerate(["skill", "other"]):
        model = sb3.DQN("MlpPolicy", "CartPole-v1", buffer_size=1, seed=seed, policy_kwargs={"net_arch": [2]})
        sb3.option_from(model).save(name)
    text = described(SETTINGS)
    assert len({text, *(described(SETTINGS.replace(*edit)) for edit in EDITS)}) == len(EDITS) + 1
    assert described(f"# moved down\n\nunused = 1{SETTINGS}") == text and len(text) < 300
    code = f"{SETTINGS}\nfrom rl_plugins.zoo.identity import *\nprint(as_text(Describer().plain(values)))"
    variables = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2]), "PYTHONHASHSEED": "1"}
    assert subprocess.check_output([sys.executable, "-c", code], env=variables, text=True).strip() == text


def test_a_run_trains_on_the_settings_of_the_moment_when_it_was_planned(monkeypatch):
    folders, line = [], f"{LINE} -conf own.py --seeds 1"
    for rate in (0.25, 0.5, 0.25):
        entry = "{'learning_rate': lambda left: RATE * left}"
        Path("own.py").write_text(f"RATE = {rate}\nhyperparams = {{'default': {entry}}}")
        folders += planned(f"{line} --eval-freq 40", monkeypatch)
    Path("own.py").unlink()
    assert folders[0] == folders[2] != folders[1]
    for folder in folders[:2]:
        worker.train(folder)
    assert [sb3.A2C.load(x / "CartPole-v1.zip").lr_schedule(0.5) for x in folders[:2]] == [0.125, 0.25]
    assert len(find_runs(Path("logs"))[0]["CartPole-v1"]) == 2
    main(["enjoy", "--algo", "a2c", "--no-render", "-n", "2"])


@pytest.mark.parametrize(("file", "name"), [("rewards.py", "rewards"), ("map.txt", "map.txt")])
def test_a_changed_module_or_file_makes_another_run_and_stops_one_that_waits(file, name, monkeypatch):
    Path("wrappers.py").write_text("from rewards import BONUS")
    Path("rewards.py").write_text("BONUS = 1")
    Path("map.txt").write_text("BONUS = 1")
    monkeypatch.syspath_prepend(Path.cwd())
    line = f"{LINE} policy:MlpPolicy env_wrapper:'wrappers.Bonus' --env-kwargs layout:'map.txt' --seeds 1"
    (first,) = planned(line, monkeypatch)
    Path("wrappers.py").write_text("# a comment\nfrom rewards import BONUS")
    assert planned(line, monkeypatch) == [first]
    Path(file).write_text("BONUS = 2")
    (second,) = planned(line, monkeypatch)
    assert Record.read(first).settings != Record.read(second).settings
    with pytest.raises(UsageError, match=f"^{name} changed"):
        worker.train(first)


def test_runs_that_start_from_the_seeds_of_one_experiment_share_a_row(quick):
    main(f"{LINE} --seeds 1 2".split())
    for seed in (1, 2):
        main(f"{LINE} --seeds {seed} --trained-agent {RUNS}/CartPole-v1_{seed}/CartPole-v1.zip".split())
    assert [len(runs) for runs in find_runs(Path("logs"))[0]["CartPole-v1"].values()] == [2, 2]


def test_folders_with_brackets_and_ids_with_dots(quick, monkeypatch):
    env, logs = "lab/Pole-1.5-v0", "logs[v2]"
    monkeypatch.setitem(gym.registry, env, replace(gym.spec("CartPole-v1"), id=env))
    for seed in (1, 2):
        train("a2c", f"-f {logs} --seed {seed} -n 200", env=env)
    assert [len(runs) for runs in find_runs(Path(logs))[0][env].values()] == [2]
    main(f"enjoy --algo a2c --env {env} -f {logs} --exp-id 1 --no-render -n 2".split())
    main(f"plot_train -a a2c -e {env} -f {logs} -w 1".split())
    assert len(plt.gca().lines) == 2


def copies(n, logs=Path("logs")):
    main(f"{LINE} --seeds 0 -f {logs}".split())
    folders = [
        shutil.copytree(logs / "a2c/CartPole-v1_1", logs / f"a2c/CartPole-v1_{i + 2}") for i in range(n)
    ]
    for seed, folder in enumerate(folders, 1):
        replace(Record.read(folder), seed=seed).write(folder)
    return folders


def test_damaged_runs_are_named_and_block_neither_the_report_nor_training(quick):
    *truncated, not_finite, empty, garbled = damaged = copies(6)
    for folder, name in zip(truncated, ["evaluations.npz", "run.json", "CartPole-v1.zip"], strict=True):
        os.truncate(folder / name, 100)
    np.savez(not_finite / "evaluations.npz", timesteps=[20, 40], results=[[9.0], [np.nan]])
    os.truncate(empty / "evaluations.npz", 0)
    (garbled / "progress.csv").write_text("safety/violations\n3\n")
    found, notes = find_runs(Path("logs"))
    assert [run.record.seed for run in found["CartPole-v1"]["a2c"]] == [0]
    assert [note.partition(" is damaged: ")[0] for note in notes] == list(map(str, damaged))
    main(f"{LINE} --seeds 9".split())
    assert len(find_runs(Path("logs"))[0]["CartPole-v1"]["a2c"]) == 2


def test_settings_stay_text_in_the_table_the_csv_and_the_pictures(quick):
    tags = ["a|b", "$5_to_$9", "<b>*x*</b> _y_ [z](w) `v` &amp; \\", "1", "'1'"]
    for folder, tag in zip(copies(len(tags), logs := Path("=1+1")), tags, strict=True):
        record = Record.read(folder)
        replace(record, settings=record.settings | {"tag": tag}).write(folder)
    with plt.rc_context({"svg.fonttype": "none"}):
        main(["report", str(logs), "--formats", "svg"])
    tokens = MarkdownIt().enable("table").parse((logs / "report/report.md").read_text())
    texts = {x.children[0].content for x in tokens if x.children and len(x.children) == 1}
    assert {f"a2c tag={tag}" for tag in [*tags[:4], "1-2"]} <= texts
    assert "a2c tag=$5_to_$9" in (logs / "report/CartPole-v1-returns.svg").read_text()
    rows = list(csv.DictReader((logs / "report/scores.csv").read_text().splitlines()))
    assert len(rows) == 6 and all(row["folder"].startswith("'=1+1") for row in rows)
