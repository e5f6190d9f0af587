"""A recorded pass gives what the module would give now."""

import warnings
from types import FunctionType

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from rl_plugins._source import without_calls
from rl_plugins._torch_internals import record
from rl_plugins.learner.buffer_pool import PooledCode
from rl_plugins.learner.recorder import Recorder
from rl_plugins.learner.rewrites import fuse_small_operations

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def trusting_these_modules(monkeypatch):
    monkeypatch.setattr("rl_plugins.learner.recorder.is_stock", lambda module: True)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2))
        self.scale, self.calls = np.float32(1), []

    def forward(self, x):
        self.calls.append(None)
        return self.layers(x) * self.scale


def recorded(module, compile=False, patience=0):
    recorder = Recorder(module, compile, patience)

    @torch.no_grad()
    def function(tensors):
        return [module(*tensors)], lambda outputs: outputs[0]

    return lambda *tensors: recorder(function, tensors)


def runs_python(module, run, x):
    before = len(module.calls)
    run(x)
    return len(module.calls) > before


def test_a_replay_starts_after_its_patience_and_gives_the_same_bits():
    module = Scaled()
    run, inputs = recorded(module, patience=2), torch.randn(6, 5, 3)
    assert [runs_python(module, run, x) for x in inputs] == [True, True, True, False, False, False]
    assert all(torch.equal(run(x), module(x)) for x in inputs)


@pytest.mark.parametrize(
    "change",
    [
        lambda module: module.layers[0].weight.data.add_(1),
        lambda module: setattr(module.layers[0].weight, "data", torch.randn(8, 3)),
        lambda module: setattr(module.layers[0], "weight", nn.Parameter(torch.randn(8, 3))),
        lambda module: module.load_state_dict(Scaled().state_dict(), assign=True),
        lambda module: module.layers.__setitem__(1, nn.ReLU()),
        lambda module: module.layers.append(nn.Tanh()),
        lambda module: setattr(module, "scale", 3.0),
        lambda module: module.layers[2].register_forward_hook(lambda layer, inputs, output: -output),
    ],
)
def test_it_follows_changes_to_the_module(change):
    module, x = Scaled(), torch.randn(5, 3)
    run = recorded(module)
    before = run(x)
    change(module)
    assert torch.equal(run(x), module(x)) and not torch.equal(run(x), before)


def test_it_steps_aside_only_while_a_hook_or_autocast_is_on():
    module, x = Scaled(), torch.randn(5, 3)
    run = recorded(module)
    run(x)
    with module.layers[0].register_forward_pre_hook(lambda *_: None):
        assert runs_python(module, run, x)
    with torch.autocast("cpu"):
        assert run(x).dtype == torch.bfloat16
    assert not runs_python(module, run, x)


@pytest.mark.parametrize("compile", [False, True])
def test_what_cannot_be_recorded_still_runs(compile, trace_only):
    class Branching(nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    run = recorded(Branching(), compile)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [run(torch.tensor([x])).item() for x in (2.0, -3.0, 4.0)] == [2, 3, 4]
    assert sum("Running Branching eagerly" in str(warning.message) for warning in caught) == compile


def test_compiled_code_reuses_its_scratch_memory_but_never_an_output(monkeypatch):
    pools, build = [], PooledCode.__init__
    monkeypatch.setattr(
        PooledCode, "__init__", lambda self, *args: (pools.append(self), build(self, *args))[1]
    )
    module, inputs = Scaled(), torch.randn(4, 5, 3)
    run = recorded(module, compile=True)
    outputs = [run(x) for x in inputs]
    assert_close(torch.stack(outputs), module(inputs))
    module.layers[0].weight.data.mul_(2)
    assert_close(run(inputs[0]), module(inputs[0]))
    assert len(pools) == 1 and any(name.startswith("kept_") for name in pools[0]._run.__code__.co_names)


def test_calls_are_replaced_in_the_order_in_which_they_run_or_not_at_all():
    def straight(x):
        return abs(abs(x) - 10), abs(x)

    def looping(x):
        return [abs(x) for _ in range(2)]

    code = without_calls(straight, ["abs"], [True, False, True])
    assert FunctionType(code, {"kept_0": 3, "kept_2": "kept"})(-1) == (7, "kept")
    assert without_calls(looping, ["abs"], [True, True]) is looping.__code__


def rewritten(function):
    module = record(function)
    fuse_small_operations(module.graph)
    module.recompile()
    return module, {node.target for node in module.graph.nodes}


@given(st.tuples(*[st.integers(1, 5)] * 3), st.booleans(), st.booleans())
def test_a_small_product_is_rewritten_to_its_equal(sizes, transposed, has_bias):
    rows, inner, columns = sizes
    left, bias = torch.randn(rows, inner), torch.randn(columns)
    right = torch.randn(columns, inner).T if transposed else torch.randn(inner, columns)

    def product():
        return torch.addmm(bias, left + 1, right * 2) if has_bias else (left + 1) @ (right * 2)

    module, operations = rewritten(product)
    assert not operations & {aten.mm.default, aten.addmm.default}
    assert_close(module(), product())


def test_a_large_product_is_left_to_blas():
    x = torch.randn(64, 64)
    assert aten.mm.default in rewritten(lambda: (x + 1) @ (x + 2))[1]


def test_a_rewritten_draw_is_the_draw_of_multinomial():
    weights = torch.rand(200, 4) * torch.tensor([1.0, 0.0, 3.0, 1.0])
    module, operations = rewritten(lambda: torch.multinomial(weights, 1, True))
    draws = []
    for draw in (module, lambda: torch.multinomial(weights, 1, True)):
        torch.manual_seed(3)
        draws.append(draw())
    assert torch.equal(*draws) and aten.multinomial.default not in operations
