"""A traced pass gives what the module would give now."""

import sys
import threading
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.fx import GraphModule
from torch.testing import assert_close

from rl_plugins.learner.graph import graph
from rl_plugins.learner.graph.cache import TracedPass
from rl_plugins.learner.graph.rewrites import REWRITES
from rl_plugins.learner.graph.tracer import trace
from rl_plugins.learner.graph.write_back import writing_back

aten = torch.ops.aten
CALLS = []


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2))
        self.scale, self.shifts, self.config = np.float32(1), [0.0], SimpleNamespace(by_name={"gain": 1.0})

    def forward(self, x):
        CALLS.append(None)
        return self.layers(x) * self.scale * self.config.by_name["gain"] + sum(self.shifts)


class Totalling(nn.Module):
    def __init__(self):
        super().__init__()
        self.total = nn.Buffer(torch.zeros(3))

    def forward(self, x):
        return self.total.add_(x) * 2


def recorded(module, mode="trace"):
    traced = TracedPass(type(module).__name__, module, mode)

    @torch.no_grad()
    def function(tensors):
        return [module(*tensors)], lambda outputs: outputs[0]

    return lambda *tensors: traced(function, tensors)


def runs_python(run, x):
    before = len(CALLS)
    run(x)
    return len(CALLS) > before


def test_one_call_runs_eagerly_the_next_is_traced_and_all_give_the_same_bits():
    module = Scaled()
    run, inputs = recorded(module), torch.randn(4, 5, 3)
    assert [runs_python(run, x) for x in inputs] == [True, True, False, False]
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
        lambda module: module.shifts.append(1.0),
        lambda module: module.shifts.__setitem__(0, 1.0),
        lambda module: module.config.by_name.update(gain=2.0),
        lambda module: setattr(module.config, "by_name", {"gain": 2.0}),
        lambda module: setattr(module.layers[1], "forward", torch.relu),
        lambda module: module.layers[2].register_forward_hook(lambda layer, inputs, output: -output),
    ],
)
def test_it_follows_changes_to_the_module(change):
    module, x = Scaled(), torch.randn(5, 3)
    run = recorded(module)
    *_, before = (run(x) for _ in range(3))
    change(module)
    assert all(torch.equal(run(x), module(x)) for _ in range(3)) and not torch.equal(run(x), before)


def test_it_steps_aside_only_while_a_hook_or_autocast_is_on():
    module, x = Scaled(), torch.randn(5, 3)
    run = recorded(module)
    run(x), run(x)
    with module.layers[0].register_forward_pre_hook(lambda *_: None), pytest.warns(match="a hook"):
        assert runs_python(run, x)
    with torch.autocast("cpu"), pytest.warns(match="autocast"):
        assert run(x).dtype == torch.bfloat16
    assert not runs_python(run, x)


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.count = function, 0

    def forward(self, x):
        return self.function(self, x)


def counting(module, x):
    module.count += 1
    return x * module.count


UNTRACEABLE = {
    "a branch": lambda _, x: x if x.sum() > 0 else -x,
    "a list": lambda _, x: x * x.tolist()[0],
    "an array": lambda _, x: torch.from_numpy(2 * x.numpy()),
    "a boolean index": lambda _, x: x[x > 0].sum(),
    "a literal that data was written into": lambda _, x: x * torch.tensor([0.0]).add_(x).item(),
    "a counter": counting,
}


@pytest.mark.parametrize("mode", ["trace", True])
@pytest.mark.parametrize("name", UNTRACEABLE)
def test_what_cannot_be_traced_still_runs_and_says_so_once(name, mode, trace_only):
    run, plain = recorded(Calling(UNTRACEABLE[name]), mode), Calling(UNTRACEABLE[name])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for x in torch.tensor([[2.0], [5.0], [-3.0], [4.0], [1.0]]):
            assert torch.equal(run(x), plain(x))
    assert sum("Running Calling eagerly" in str(warning.message) for warning in caught) == 1


@pytest.mark.filterwarnings("error:Running")
def test_literals_one_hot_and_checked_distributions_are_traced():
    def function(_, x):
        mean = nn.functional.one_hot(x, 2) * torch.tensor(3.0).sqrt().item()
        return torch.distributions.Normal(mean, 1.0, validate_args=True).mean

    run = recorded(Calling(function))
    assert [run(torch.tensor([x])).argmax() for x in (0, 0, 1)] == [0, 0, 1]


def test_tracing_sees_nothing_of_another_thread():
    layer, x = nn.Linear(1, 1), torch.ones(1)

    def function():
        other = threading.Thread(target=lambda: layer(x).item())
        other.start(), other.join()
        return [x + 1]

    assert [node.target for node in trace(function, [x], {})[0].nodes][1:-1] == [aten.add.Tensor]


DISPATCH_MODE = "utils._python_dispatch.TorchDispatchMode"


@pytest.mark.parametrize(
    ("name", "mode"), [("_foreach_copy_", True), (DISPATCH_MODE, True), (DISPATCH_MODE, "trace")]
)
def test_a_private_name_that_torch_has_dropped_costs_only_speed(name, mode, monkeypatch, trace_only):
    monkeypatch.delattr(f"torch.{name}")
    monkeypatch.delitem(sys.modules, trace.__module__)
    run = recorded(Totalling(), mode)
    with pytest.warns(UserWarning, match=name.rpartition(".")[2]):
        assert [run(torch.ones(3)).tolist() for _ in range(3)] == [[2] * 3, [4] * 3, [6] * 3]


def test_compiled_code_reuses_its_scratch_memory_but_never_an_output(monkeypatch):
    allocated, pool = [], graph.Pool

    def counting_allocations(code, *arguments):
        allocate = code.allocate
        monkeypatch.setitem(
            code._call.__globals__, "empty_strided_cpu", lambda *x: allocated.append(x) or allocate(*x)
        )
        return pool(code, *arguments)

    monkeypatch.setattr(graph, "Pool", counting_allocations)
    module, inputs = Scaled(), torch.randn(4, 5, 3)
    run = recorded(module, True)
    assert_close(torch.stack([run(x) for x in inputs]), module(inputs))
    module.layers[0].weight.data.mul_(2)
    allocated.clear()
    assert_close(run(inputs[0]), module(inputs[0]))
    assert len(allocated) == 1


def test_compiled_code_writes_to_a_buffer_whose_memory_has_moved():
    module, x = Totalling(), torch.tensor([1.0, 2.0, 3.0])
    run = recorded(module, True)
    for _ in range(3):
        run(x)
    module.share_memory()
    assert [run(x).tolist() for _ in range(2)] == [[8, 16, 24], [10, 20, 30]]
    assert module.total.tolist() == [5, 10, 15]


FORMS = st.tuples(
    st.sampled_from([(), (1,), (0, 2), (3, 1), (2, 3)]),
    st.sampled_from([torch.float32, torch.bfloat16, torch.int64, torch.bool]),
    *[st.booleans()] * 4,
)


@given(st.lists(FORMS, min_size=1, max_size=4))
def test_new_values_reach_the_inputs_of_each_call_whatever_their_layout(forms):
    def made(shape, dtype, is_transposed):
        return torch.zeros(shape[::-1], dtype=dtype).t() if is_transposed else torch.zeros(shape, dtype=dtype)

    example = [made(shape, dtype, flip) for shape, dtype, flip, *_ in forms]
    sources = [made(shape, dtype, flip) for shape, dtype, _, flip, *_ in forms]
    scratch = [source if is_kept else None for source, (*_, is_kept, _) in zip(sources, forms, strict=True)]
    varying = {i for i, (*_, varies) in enumerate(forms) if varies}

    def code(inputs):
        inputs.clear()
        return [*(x.copy_(torch.randint(4, x.shape)) for x in sources), "the other output"]

    call = writing_back(code, range(len(forms)), example, varying, scratch)
    for _ in range(2):
        inputs = [x.clone() if i in varying else x for i, x in enumerate(example)]
        assert call(list(inputs)) == ["the other output"]
        assert all(map(torch.equal, inputs, sources))
    assert not any(example[i].any() for i in varying)


def test_autograd_refuses_a_backward_pass_through_values_that_were_written_back():
    weight, new = torch.ones(2, requires_grad=True), torch.zeros(2)
    loss = (weight * weight).sum()
    writing_back(lambda _: [new], [0], [weight.detach()], (), [new])([weight.detach()])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def rewritten(function):
    known = []
    traced, positions = trace(lambda: [function()], known, REWRITES)
    module = GraphModule(nn.Module(), traced)
    return lambda: module(*(known[i] for i in positions))[0], {node.target for node in traced.nodes}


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
