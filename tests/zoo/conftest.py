import sys

import gymnasium as gym
import matplotlib.pyplot as plt
import pytest

from rl_plugins.zoo import checkpoints, experiment
from tests.zoo.test_experiments import InProcess


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with plt.rc_context():
        yield
    plt.close("all")
    for name, module in list(sys.modules.items()):  # the next test may write another of the same name
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def registered(monkeypatch):
    def register(make):
        monkeypatch.setitem(gym.registry, "Own-v0", gym.envs.registration.EnvSpec("Own-v0", make))
        return "Own-v0"

    return register


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(experiment, "LocalRun", InProcess)
    monkeypatch.setattr(experiment, "_POLL_SECONDS", 0)
    monkeypatch.setattr(experiment, "_EVALUATIONS", 2)
    monkeypatch.setattr(checkpoints, "_QUICK_SECONDS", float("inf"))
