import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import tensor
from torch.distributions import Normal, kl_divergence
from torch.testing import assert_close

from rl_plugins import functional as F

seeds = st.integers(0, 2**16)


def test_the_objective_is_clipped_only_where_that_lowers_it():
    ratio = tensor([1.5, 0.5, 1.5, 0.5], requires_grad=True)
    objective = F.clipped_objective(ratio, tensor([2.0, 2.0, -2.0, -2.0]), 0.2)
    assert objective.tolist() == pytest.approx([2.4, 1, -3, -1.6])
    assert torch.autograd.grad(objective.sum(), ratio)[0].tolist() == [0, 2, -2, 0]


def test_clipped_value():
    assert F.clipped_value(tensor([0.0, 1.25, 3.0]), torch.ones(3), 0.5).tolist() == [0.5, 1.25, 1.5]


@given(seeds, st.integers(2, 20))
def test_standardize_equals_numpy_whatever_the_padding(seed, n):
    torch.manual_seed(seed)
    values = torch.randn(n, dtype=torch.float64)
    expected = torch.from_numpy(
        (values.numpy() - values.numpy().mean()) / (values.numpy().std(ddof=1) + 1e-8)
    )
    assert_close(F.standardize(values), expected)
    assert_close(F.standardize(torch.cat([values, 1e6 * values]), torch.arange(2 * n) < n)[:n], expected)


def test_a_lone_entry_is_not_standardized():
    assert F.standardize(tensor([3.0])) == F.standardize(tensor([3.0, 9.0]), tensor([True, False]))[0] == 3


def test_approximate_kl_averages_to_the_kl_from_old_to_new():
    old, new = Normal(0.0, 1.0), Normal(0.3, 0.7)
    draws = old.sample([200_000])
    estimates = F.approximate_kl(new.log_prob(draws) - old.log_prob(draws))
    assert estimates.min() >= 0
    assert estimates.mean().item() == pytest.approx(kl_divergence(old, new).item(), abs=0.005)


def test_a_gaussian_option_scores_and_draws_with_its_own_mean_and_scale():
    n = 5000
    loc, scale = (tensor(x).expand(n, 2, 2) for x in ([[0.0, 0.0], [3.0, -1.0]], [[1.0, 1.0], [0.5, 2.0]]))
    option, first = torch.ones(n).long(), torch.zeros(n).bool()
    heads = (torch.zeros(n, 2), torch.zeros(n, 2), loc, option, first, 0.0)
    actions = F.continue_or_switch(*heads, scale=scale)[0]
    assert_close((actions.mean(0), actions.std(0)), (loc[0, 1], scale[0, 1]), atol=0.08, rtol=0)
    assert torch.equal(F.continue_or_switch(*heads, True, scale)[0], loc[:, 1])
    log_prob, entropy = F.log_prob_and_entropy(loc[:1], option[:1], tensor([[3.5, -1.0]]), scale[:1])
    assert log_prob.item() == pytest.approx(-0.5 - math.log(2 * math.pi))
    assert entropy.item() == pytest.approx(2.838, abs=1e-3)
