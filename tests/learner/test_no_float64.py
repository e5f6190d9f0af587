"""Apple's MPS has no float64. Here the CPU stands in for it."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

from rl_plugins._util.devices import widest_float
from rl_plugins.data import NStep, PrioritizedSampler
from tests.learner.test_learner import dqn_learner
from tests.support import transitions


class NoDoubles(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        assert getattr(result, "dtype", None) != torch.float64, func
        return result


@pytest.mark.filterwarnings("error:Running updates eagerly")
@pytest.mark.parametrize("compile", [False, "trace", True])
def test_storing_sampling_and_updating_make_none(compile, monkeypatch, trace_only):
    for module in ("data.samplers", "learner.graph.optimizers", "learner.graph.update"):
        monkeypatch.setattr(f"rl_plugins.{module}.widest_float", lambda _: widest_float(torch.device("mps")))
    learner = dqn_learner(compile)
    buffer = TensorDictReplayBuffer(
        storage=LazyTensorStorage(20), sampler=PrioritizedSampler(20), transform=NStep(3, 0.99)
    )
    with NoDoubles():
        buffer.extend(transitions((20,)))
        for _ in range(4):
            result = learner.update(batch := buffer.sample(8))
            buffer.update_tensordict_priority(batch)
        assert result.diagnostics()["q_mean"] == result.outputs["q_mean"].item()
    assert learner.n_graphs == bool(compile)
