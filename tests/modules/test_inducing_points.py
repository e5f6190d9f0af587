import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from rl_plugins.modules.gp.inducing_points import select_inducing


def greedy(kernel, preference, capacity):
    chosen = []
    for _ in range(capacity):
        explained = kernel[:, chosen] @ torch.linalg.solve(kernel[chosen][:, chosen], kernel[chosen])
        chosen.append(int(((kernel - explained).diagonal() * preference).argmax()))
    return chosen


@given(st.integers(0, 2**16), st.integers(1, 70), st.integers(1, 20))
def test_it_matches_a_greedy_loop(seed, capacity, extra):
    torch.manual_seed(seed)
    n = capacity + extra
    features, preference = torch.randn(n, 2 * n).double(), 1 + 3 * torch.rand(n).double()
    kernel = features @ features.T
    chosen, others, weights = select_inducing(kernel, preference, capacity)
    assert chosen.tolist() == greedy(kernel, preference, capacity)
    assert sorted([*chosen.tolist(), *others.tolist()]) == list(range(n))
    assert_close(weights @ kernel[chosen][:, chosen], kernel[others][:, chosen])


def test_it_stops_once_every_point_is_explained():
    features = torch.randn(10, 3).double()
    chosen, others, weights = select_inducing(features @ features.T, torch.ones(10).double(), 8)
    assert len(chosen) == 3
    assert_close(weights @ features[chosen], features[others])
