"""``compile="background"`` trains eagerly until another process has built its graphs."""

import gc
import pickle
import warnings
from functools import partial

import pytest
import torch
from torch import fx, nn
from torch.testing import assert_close

from rl_plugins import sb3
from rl_plugins.learner.graph import background
from rl_plugins.learner.graph.cache import TracedPass
from rl_plugins.learner.graph.graph import Graph
from tests.sb3.test_contract import make, on_four, tensors


class Gate:
    """Stands in for the process, and keeps the graph as that would receive it."""

    is_open, received = False, None

    def __init__(self, graph, inputs):
        self.received.append(
            (graph, background.from_rows(pickle.loads(pickle.dumps(background.as_rows(graph)))))
        )

    def is_running(self):
        return not self.is_open


@pytest.fixture
def gate(monkeypatch, trace_only):
    kind = type("Gate", (Gate,), {"received": []})
    monkeypatch.setattr("rl_plugins.learner.graph.graph.Build", kind)
    return kind


@on_four
def test_training_goes_on_and_then_takes_up_the_graphs(algorithm, gate):
    def run(compile):
        gate.is_open = False
        model = make(algorithm, compile=compile).learn(48)
        assert model.learner.n_graphs == 0
        gate.is_open = True
        return model.learn(40, reset_num_timesteps=False)

    eager, model = run(False), run("background")
    assert model.learner.n_graphs and model._actor.traced.graphs
    assert_close(tensors(model), tensors(eager), atol=1e-4, rtol=1e-3)
    for sent, received in gate.received:
        assert fx.GraphModule(nn.Module(), received).code == fx.GraphModule(nn.Module(), sent).code


def test_an_edit_during_the_build_is_not_lost(gate):
    def run(compile):
        gate.is_open = False
        model = make(sb3.A2C, compile=compile).learn(48)
        model.policy.mlp_extractor.value_net[1], gate.is_open = nn.ReLU(), True
        return model.learn(48, reset_num_timesteps=False)

    assert_close(tensors(run("background")), tensors(run(False)), atol=1e-4, rtol=1e-3)


def test_a_graph_is_not_finished_under_autocast(gate):
    layer, x = nn.Linear(3, 2).requires_grad_(False), torch.ones(1, 3)
    run = partial(
        traced := TracedPass("a layer", layer, "background"), lambda xs: ([layer(xs[0])], list), [x]
    )
    run(), run()
    gate.is_open = True
    with torch.autocast("cpu"), pytest.warns(UserWarning, match="autocast"):
        run()
    assert not traced.graphs
    assert_close(run()[0], layer(x))
    assert traced.graphs


def test_a_build_that_fails_leaves_training_eager(gate, monkeypatch):
    monkeypatch.delattr("rl_plugins.learner.graph.internals.compile_graph")
    gate.is_open = True
    with pytest.warns(UserWarning, match="eagerly, because no graph could be built"):
        model = make(sb3.A2C, compile="background").learn(48)
    assert_close(tensors(model), tensors(make(sb3.A2C).learn(48)))


def test_the_real_process_fills_the_cache(tmp_path, monkeypatch):
    from torch._dynamo.utils import counters

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    layer, x = nn.Linear(3, 2).requires_grad_(False), torch.ones(1, 3)
    traced = TracedPass("a layer", layer, "background")

    def run():
        return traced(lambda inputs: ([layer(inputs[0]) + torch.rand(2)], lambda outputs: outputs[0]), [x])

    run(), run()
    (built,) = traced._awaited.values()
    assert built.graph.build.process.wait(300) == 0
    hits = counters["inductor"]["fxgraph_cache_hit"]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Running .* eagerly")
        first, second = run() - layer(x), run() - layer(x)
    assert traced.graphs and counters["inductor"]["fxgraph_cache_hit"] == hits + 1
    assert not first.equal(second) and ((first >= 0) & (first < 1)).all()


def test_a_process_ends_with_its_graph():
    x = torch.ones(2)
    process = Graph(lambda: [x + 1], [], [x], compile=True, in_background=True).build.process
    gc.collect()
    assert process.returncode not in (None, 0)
