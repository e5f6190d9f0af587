"""Constraints in settings, the costs that runs record, and the violations in the report."""

import csv
import shlex
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from rl_plugins import plot, sb3
from rl_plugins.sb3 import Budget, Limit
from rl_plugins.zoo import main, report
from rl_plugins.zoo.costs import COSTS, Costs
from rl_plugins.zoo.runs import Record
from tests.zoo.test_experiments import killed_at, planned

SMALL = "n_envs:2 n_steps:5 batch_size:10 n_epochs:1 policy_kwargs:dict(net_arch=[4])"
PPO = f"train --algo ppo --env Own-v0 -n 20 --eval-episodes 1 --seed 1 -params {SMALL}"
BOTH = [Limit("cost", 0.5), Budget("energy", 25)]


class Ramp(gym.Env):
    """Each episode costs 0, 1, 2, 3, and uses 8 of energy."""

    observation_space, action_space = gym.spaces.Box(0, 9, (1,)), gym.spaces.Discrete(2)

    def __init__(self, six=False, third=2.0):
        self.six, self.costs = six, [0.0, 1.0, third, 3.0]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.float32([0]), {}

    def step(self, action):
        cost, self.steps = self.costs[self.steps], self.steps + 1
        seen, info = np.float32([self.steps]), {"energy": 2.0}
        if self.six:
            return seen, 1.0, cost, False, False, info
        return seen, 1.0, False, False, info | ({} if cost is None else {"cost": cost})


@pytest.fixture(autouse=True)
def ramp(monkeypatch):
    spec = gym.envs.registration.EnvSpec("Own-v0", Ramp, max_episode_steps=4)
    monkeypatch.setitem(gym.registry, "Own-v0", spec)


@pytest.fixture
def reported(monkeypatch, capsys):
    """The printed report, the CSV's rows, and each picture of violations. Nothing is rendered."""

    def run(*flags):
        pictures, draw = [], plot.violations_against_return
        with monkeypatch.context() as patch:
            patch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
            patch.setattr(report.plot, "violations_against_return", lambda x: pictures.append(x) or draw(x))
            capsys.readouterr()
            main(["report", *flags])
        rows = list(csv.DictReader(Path("logs/report/scores.csv").read_text().splitlines()))
        counts = [{label: [n for n, _ in points] for label, points in x.items()} for x in pictures]
        return capsys.readouterr().out, rows, counts

    return run


def test_every_spelling_is_the_same_run_and_another_limit_is_another(monkeypatch):
    line = "train --algo ppo --env Own-v0 -n 20 --seeds 1"
    files = {
        "quoted.yml": "default:\n  constraints: \"[Limit('cost', 0.5), Budget('energy', 25)]\"",
        "bare.yml": "default:\n  constraints: [Limit('cost', 0.5), Budget('energy', 25)]",
        "items.yml": "default:\n  constraints:\n  - Budget('energy', 25)\n  - {key: cost, limit: 0.5}",
        "own.py": f"from rl_plugins.sb3 import *\nhyperparams = dict(default=dict(constraints={BOTH}))",
    }
    for name, text in files.items():
        Path(name).write_text(text)
    lines = [f"{line} -conf {name}" for name in files]
    line += " -conf bare.yml -params constraints:"
    lines.append(f"{line}Budget('energy',25.0),Limit('cost',limit=1/2)")
    (folder,) = {folder for each in lines for folder in planned(each, monkeypatch)}
    assert Record.read(folder).settings["constraints"] == "[Limit('cost', 0.5), Budget('energy', 25.0)]"
    other, none, empty = (planned(line + x, monkeypatch)[0] for x in ("Limit('cost',1)", "null", "[]"))
    assert len({folder, other, none}) == 3 and none == empty
    assert "constraints" not in Record.read(none).settings


@pytest.mark.parametrize(
    ("algo", "text", "message"),
    [
        ("ppo", "[Limit(cost,0)]", "name 'cost' is not defined"),
        ("ppo", "[Limit('cost',0)", "never closed"),
        ("ppo", "Budget('energy')", "missing 1 required"),
        ("ppo", "Limit('cost',1e999)", "must be a finite number"),
        ("ppo", "['cost']", "Cannot read the constraints"),
        ("ppo", "[('cost',0)]", "neither a Limit nor a Budget"),
        ("ppo", "[Limit('cost',0),Limit('cost',1)]", "at most one of each"),
        ("gp_bounded_dqn", "[Limit('a'),Limit('b')]", "keeps one Limit"),
        ("option_dqn", "Limit('cost')", "takes no constraints"),
        ("td3", "Limit('cost')", "takes no constraints"),
        ("option_critic", "Limit('cost')", "takes no constraints"),
    ],
)
def test_mistakes_are_named_before_a_run_starts(algo, text, message):
    Path("own.yml").write_text("default: {n_timesteps: 1}")
    with pytest.raises(SystemExit, match=message):
        main(f"train --algo {algo} --env Own-v0 -conf own.yml -params constraints:{text}".split())
    assert not Path("logs").exists()


def test_a_baseline_is_measured_against_the_constraints_of_the_others(reported):
    main(f"{PPO} --cost-keys energy".split())
    text, _, counts = reported()
    assert "| Violations (cost above 0) |" in text and counts == [{"ppo": [14]}]

    main(shlex.split(f"{PPO} constraints:\"[Limit('cost', 3), Budget('energy', 25)]\""))
    main(f"{PPO} gamma:0.5".split())
    text, rows, _ = reported()
    assert "| Violations (cost above 3) | Late sum of energy (budget 25) |" in text
    assert "constraints=[Limit(cost, 3.0), Budget(energy, 25.0)]" in text and text.count("| 0 | 8 |") == 2
    assert "| 0 | not recorded |" in text and "_3 did not record info['energy']" in text
    assert sorted(row["late sum of energy (budget 25)"] for row in rows) == ["", "8.0", "8.0"]

    _, rows, (counts,) = reported("--constraints", "Limit('cost', 1.5)")
    assert [row["violations (cost above 1.5)"] for row in rows] == ["8"] * 3 and len(counts) == 3
    with pytest.raises(SystemExit, match="train with --cost-keys heat"):
        reported("--constraints", "Limit('heat')")


def test_a_constrained_run_of_six_values_goes_on_and_plays(quick, monkeypatch, capsys):
    line = (
        f"{PPO} constraints:[Limit('cost',5),Budget('energy',25)] -n 40 --save-freq 10 --env-kwargs six:True"
    )
    with killed_at(28, monkeypatch):
        main(line.split())
    main(line.split())
    assert "Going on from step 20" in capsys.readouterr().out
    costs = Costs.read(Path("logs/ppo/Own-v0_1"))
    assert costs.values["cost"].T.tolist() == [[0, 1, 2, 3, 0, 1, 2, 3, 0, 1] * 2] * 2
    assert costs.episodes.tolist() == [[env, first, 4] for first in (0, 4, 10, 14) for env in (0, 1)]
    kept = sb3.PPO.load("logs/ppo/Own-v0_1/Own-v0.zip").constraints
    assert list(kept) == costs.constraints == [Limit("cost", 5), Budget("energy", 25)]
    main(shlex.split("enjoy --algo ppo --env Own-v0 --no-render -n 8"))
    assert "2 Episodes" in capsys.readouterr().out


def test_the_zoos_own_algorithms_record_six_values_too():
    Path("own.yml").write_text("default: {n_timesteps: 8, policy_kwargs: {net_arch: [4], n_quantiles: 2}}")
    main(shlex.split("train --algo qrdqn --env Own-v0 -conf own.yml --env-kwargs six:True --eval-episodes 1"))
    assert Costs.read(Path("logs/qrdqn/Own-v0_1")).violations(Limit("cost")) == 6


@pytest.mark.parametrize("third", ["None", "float('nan')"])
def test_an_unknown_cost_is_not_counted_as_safe(third, reported):
    main(f"{PPO} --env-kwargs third:{third}".split())
    text, (row,), counts = reported("--constraints", "Limit('cost'), Budget('cost', 1)")
    assert "| at least 10 | unknown |" in text and "no finite info['cost'] at 4 of 20 steps" in text
    assert (row["violations (cost above 0)"], row["steps with unknown cost"], counts) == ("", "4", [])


def test_a_run_without_recorded_costs_keeps_its_own_count(reported):
    main(PPO.split())
    (Path("logs/ppo/Own-v0_1") / COSTS).unlink()
    Path("logs/ppo/Own-v0_1/progress.csv").write_text("time/total_timesteps,safety/violations\n20,3\n")
    text, (row,), counts = reported()
    assert "| Each seed |\n" in text and list(row)[-1] == "folder" and counts == [{"ppo": [3]}]
