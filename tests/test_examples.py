"""Every example runs. How well they learn is for benchmarks/ to say."""

import importlib
from pathlib import Path

import pytest

EXPECTED = {
    "option_critic_sb3": ({"steps": 512}, "Options in use"),
    "option_critic_torchrl": ({"steps": 512, "episodes": 1}, "optimum 15.0"),
    "dqn_sb3": ({"steps": 200}, "Mean return"),
    "dqn_torchrl": ({"steps": 200}, "Mean return"),
    "bootstrapped_dqn_sb3": ({"steps": 120}, "Treasure found"),
    "bootstrapped_dqn_torchrl": ({"steps": 48}, "Treasure found"),
    "recommender_sb3": ({"steps": 120}, "subscribed"),
    "recommender_torchrl": ({"steps": 30}, "subscribed"),
    "gp_bounded_dqn_sb3": ({"steps": 120}, "upper Q"),
    "gp_bounded_dqn_torchrl": ({"steps": 60}, "upper Q"),
}


@pytest.mark.parametrize("name", EXPECTED)
def test_example_runs(name, capsys):
    arguments, text = EXPECTED[name]
    importlib.import_module(f"examples.{name}").main(compile=False, **arguments)
    assert text in capsys.readouterr().out


def test_no_example_is_left_out():
    assert {path.stem for path in (Path(__file__).parents[1] / "examples").glob("*.py")} == {
        *EXPECTED,
        "demo",
    }
