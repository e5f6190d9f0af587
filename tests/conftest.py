import multiprocessing

import pytest
import torch
from hypothesis import HealthCheck, settings

from rl_plugins.learner.graph import internals

settings.register_profile(
    "quick",
    max_examples=25,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")
torch.set_num_threads(1)


@pytest.fixture
def forkserver():
    """Pickles what workers get, as TorchRL's default does, but imports torch only once."""
    previous = multiprocessing.get_start_method()
    multiprocessing.set_start_method("forkserver", force=True)
    yield
    multiprocessing.set_start_method(previous, force=True)


@pytest.fixture
def trace_only(monkeypatch):
    """Runs the traced graph as it is. That checks all but Inductor, whose builds take 20 s each."""
    monkeypatch.setattr(internals, "compile_graph", lambda module, inputs: module)
