"""Every example runs. How well they learn is for benchmarks/ to say."""

import importlib.util
import json
import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

from examples import demo, shield_torchrl

EXPECTED = {
    "option_critic_torchrl": ({"steps": 512, "episodes": 1}, "optimum 15.0"),
    "option_dqn_sb3": ({"steps": 120}, "NW to north"),
    "option_dqn_torchrl": ({"steps": 32}, "under the given option"),
    "ppo_torchrl": ({"steps": 64, "frames_per_batch": 64}, "policy_variance"),
    "multi_agent_torchrl": ({}, "[2.0, 5.0, 6.0]"),
    "sac_torchrl": ({"steps": 150}, "Mean return"),
    "pearl_sb3": ({"steps": 1050, "picture": "a.png"}, "by episode"),
    "pearl_torchrl": ({"steps": 1024, "n_test_tasks": 2}, "by episode"),
    "offline_meta_torchrl": ({"steps": 80, "updates": 2, "n_test_tasks": 1}, "by episode"),
    "recommender_sb3": ({"steps": 120}, "subscribed"),
    "recommender_torchrl": ({"steps": 30}, "subscribed"),
    "gp_bounded_dqn_sb3": ({"steps": 120, "picture": "a.png"}, "upper Q"),
    "gp_bounded_dqn_torchrl": ({"steps": 60}, "upper Q"),
    "shield_sb3": ({"steps": 24}, "violations in 24 steps"),
    "shield_torchrl": ({"steps": 16}, "each fifth"),
    "trainer_torchrl": ({"steps": 256, "workers": 1}, "loss_termination"),
    "mellowmax": ({"steps": 110}, "Mean return"),
    "offline": ({"steps": 400, "updates": 5}, "of 400 recorded"),
}


@pytest.mark.parametrize("name", EXPECTED)
def test_example_runs(name, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arguments, text = EXPECTED[name]
    importlib.import_module(f"examples.{name}").main(compile=False, **arguments)
    assert text in capsys.readouterr().out
    assert ("picture" in arguments) == Path("a.png").exists()


def test_the_open_bandit_example_runs(capsys):
    if importlib.util.find_spec("obp") is None:
        pytest.skip("obp is not installed")
    importlib.import_module("examples.open_bandit").main(steps=2, rows=500)
    assert "vote for item" in capsys.readouterr().out


def test_the_shields_example_sees_its_costs(capsys, monkeypatch):
    monkeypatch.setattr("rl_plugins.learner.safety._UPDATES_PER_VIOLATION", 1)
    shield_torchrl.main(steps=80, compile=False)
    assert any(json.loads(capsys.readouterr().out.split("training:")[1]))


def test_no_example_is_left_out():
    assert {path.stem for path in (Path(__file__).parents[1] / "examples").glob("*.py")} == {
        *EXPECTED,
        "demo",
        "metaworld_ml1",  # runs in envs/test_ml1.py
        "open_bandit",
        "local_ray",  # these two run in test_ray.py
        "ray_torchrl",
    }


def test_the_demo_counts_and_draws(tmp_path, capsys):
    demo.main(size=1, episodes=120, folder=tmp_path)
    assert re.search(r"BootstrappedDQN found it in [1-9]\d+ of 120", capsys.readouterr().out)
    assert plt.imread(tmp_path / "deep_sea.png").std() > 0
