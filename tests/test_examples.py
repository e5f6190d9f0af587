"""Every example runs. How well they learn is for benchmarks/ to say."""

import importlib.util
import json
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

from examples import demo, shield_torchrl
from rl_plugins.sb3 import OptionDQN

EXPECTED = {
    "option_critic_sb3": ({"steps": 512}, "Options in use"),
    "option_critic_torchrl": ({"steps": 512, "episodes": 1}, "optimum 15.0"),
    "proximal_option_critic_sb3": ({"steps": 256, "n_envs": 2}, "Mean return"),
    "proximal_option_critic_torchrl": ({"steps": 64, "frames_per_batch": 64}, "each option"),
    "option_dqn_sb3": ({"steps": 120}, "NW to north"),
    "option_dqn_torchrl": ({"steps": 32}, "under the given option"),
    "ppo_sb3": ({"steps": 64, "n_steps": 16}, "Mean return"),
    "ppo_torchrl": ({"steps": 64, "frames_per_batch": 64}, "policy_variance"),
    "a2c_sb3": ({"steps": 80}, "Mean return"),
    "a2c_torchrl": ({"steps": 10}, "Mean return"),
    "multi_agent_torchrl": ({}, "[2.0, 5.0, 6.0]"),
    "sac_sb3": ({"steps": 105}, "Mean return"),
    "sac_torchrl": ({"steps": 150}, "Mean return"),
    "xqc_sb3": ({"steps": 40}, "controller"),
    "xqc_torchrl": ({"steps": 40}, "Mean return"),
    "pearl_sb3": ({"steps": 1050, "picture": "a.png"}, "by episode"),
    "pearl_torchrl": ({"steps": 1024, "n_test_tasks": 2}, "by episode"),
    "varibad_sb3": ({"steps": 1050}, "first episode at"),
    "varibad_torchrl": ({"steps": 1024, "n_test_tasks": 2}, "by episode"),
    "offline_meta_torchrl": ({"steps": 80, "updates": 2, "n_test_tasks": 1}, "by episode"),
    "dqn_sb3": ({"steps": 200}, "Mean return"),
    "dqn_torchrl": ({"steps": 200}, "Mean return"),
    "bootstrapped_dqn_sb3": ({"steps": 120}, "Treasure found"),
    "bootstrapped_dqn_torchrl": ({"steps": 48}, "Treasure found"),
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


def test_demo_scores_saves_and_draws(tmp_path, capsys):
    demo.main(steps=128, n_seeds=1, episodes=1, folder=tmp_path)
    assert "DQN, seed 0" in capsys.readouterr().out
    assert len(OptionDQN.load(tmp_path / "option_dqn.zip").options) == 8
    assert plt.imread(tmp_path / "four_rooms.png").std() > 0
