"""Large products through oneDNN are those of PyTorch's own functions."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from rl_plugins.learner.graph import pool, products
from rl_plugins.learner.graph.cache import TracedPass

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
LAYOUTS = st.sampled_from(["rows", "columns", "gaps", "repeated"])


def laid_out(layout, *shape, dtype):
    *members, rows, columns = shape
    if layout == "columns":
        return torch.randn(*members, columns, rows, dtype=dtype).mT
    if layout == "repeated":
        return torch.randn(columns, dtype=dtype).expand(shape)
    return torch.randn(*members, rows, columns * (1 + (layout == "gaps")), dtype=dtype)[..., :columns]


@given(
    st.sampled_from(["mm", "addmm", "bmm", "baddbmm"]),
    st.tuples(LAYOUTS, LAYOUTS),
    st.sampled_from([(160, 64, 150), (3, 5, 2)]),
    st.sampled_from([torch.float32, torch.float64]),
    st.sampled_from([(1, 1), (0.5, 1), (1, 2)]),
)
def test_each_product_is_torchs(name, layouts, sizes, dtype, factors):
    (rows, inner, columns), members = sizes, [2] * name.startswith("b")
    left = laid_out(layouts[0], *members, rows, inner, dtype=dtype)
    right = laid_out(layouts[1], *members, inner, columns, dtype=dtype)
    operands, options = (left, right), {}
    if "add" in name:
        operands = (torch.randn(*members, 1, columns, dtype=dtype), left, right)
        options = {"alpha": factors[0], "beta": factors[1]}
    kernels, out = products.Products(torch), torch.empty(*members, rows, columns, dtype=dtype)
    getattr(kernels, name)(*operands, **options, out=out)
    assert_close(out, getattr(torch, name)(*operands, **options), atol=1e-4, rtol=1e-4)
    assert kernels.found_large == (rows > 3 and dtype == torch.float32 and options.get("beta", 1) == 1)


@pytest.mark.parametrize("suits", [True, False])
def test_a_compiled_graph_uses_them_only_where_they_suit(monkeypatch, suits):
    calls, linear = [], products.internals.onednn_linear()
    monkeypatch.setattr(pool, "suit_this_cpu", lambda: suits)
    monkeypatch.setattr(products.internals, "onednn_linear", lambda: lambda *x: calls.append(x) or linear(*x))
    layer, x = nn.Linear(128, 128).requires_grad_(False), torch.randn(128, 128)
    compiled = TracedPass("a layer", layer, True)
    for _ in range(3):
        calls.clear()
        output = compiled(lambda tensors: ([layer(*tensors)], lambda outputs: outputs[0]), [x])
    assert len(calls) == suits
    assert_close(output, layer(x))
