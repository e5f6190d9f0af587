"""The GP's bounds hold, or it says that they do not."""

import math
import warnings

import pytest
import torch
from gpytorch import kernels
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from rl_plugins.functional import sparse_gp
from rl_plugins.modules import RewardGP, RewardModel
from rl_plugins.modules.gp import reward_model
from rl_plugins.modules.gp.linear_algebra import product, with_rows


def covered(gp, x, truth):
    mean, std = gp.predict(x)
    return float(((mean - truth).abs() <= 2 * std).float().mean())


def streamed(gp, x, y, size=32):
    for part in zip(x.split(size), y.split(size), strict=True):
        gp.observe(*part)
    return gp


@pytest.mark.parametrize(
    "truth", [lambda x: (5 * x).sin().prod(-1) * 3, lambda x: (x[:, 0] > 0).float()], ids=["detail", "step"]
)
def test_widening_covers_what_the_inducing_points_cannot_hold(truth):
    x, test = torch.randn(800, 3), torch.randn(1000, 3)
    y = truth(x) + 0.02 * torch.randn(len(x))
    wide, plain = (streamed(RewardGP(3, 32, widen=widen), x, y) for widen in (True, False))
    assert covered(plain, test, truth(test)) < 0.8 and covered(wide, test, truth(test)) >= 0.9
    assert plain.widening == 1 < wide.widening
    assert_close(wide.predict(test)[0], plain.predict(test)[0])


def test_noise_that_repeats_show_is_not_counted_as_doubt():
    points = torch.linspace(-2, 2, 10).unsqueeze(-1)
    x = points[torch.randint(10, (1000,))]
    gp = streamed(RewardGP(1, 32), x, x[:, 0] + torch.randn(len(x)))
    assert gp.predict(points)[1].max() < 0.2 and 0.92 < gp.coverage < 0.99


def test_each_reward_is_scored_before_it_is_learnt():
    gp = RewardGP(1, noise=1e-4, fit_interval=None, kernel=kernels.RBFKernel())
    assert math.isnan(gp.coverage)
    for x, y in enumerate([0.0, 10, 1e3, 1e5]):  # each far from what came before, and then fitted
        gp.observe(torch.tensor([[float(x)]]), torch.tensor([y]))
    assert gp.coverage == 0.25 and gp.predict(torch.tensor([[3.0]]))[0].item() == pytest.approx(1e5, rel=0.01)


def test_short_coverage_is_warned_of_once():
    gp, x = RewardGP(1, 16, noise=1e-3, fit_interval=None), torch.rand(800, 1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        streamed(gp, x, torch.randn(len(x)))
    assert sum("bounds do not hold" in str(warning.message) for warning in caught) == 1
    assert gp.coverage < 0.2


def test_updates_between_rebuilds_give_the_rebuilt_posterior():
    x, test = torch.rand(1100, 2), torch.rand(50, 2)
    y = (3 * x).sin().sum(-1) + 0.1 * torch.randn(len(x))
    gp = RewardGP(2, 32, fit_interval=None)
    gp.observe(x[:1000], y[:1000])
    before = gp.predict(test)[0]
    gp.observe(x[1000:1010], y[1000:1010] + 3)
    assert gp.n_backlog and gp.n_observations == 1010
    quick = gp.predict(test)[0]
    gp.kernel.requires_grad_(False), gp.likelihood.requires_grad_(False), gp.fit()
    rebuilt = gp.predict(test)[0]
    assert not gp.n_backlog and (quick - rebuilt).norm() < 0.1 * (before - rebuilt).norm()


@given(st.integers(0, 2**16), st.integers(1, 6), st.integers(1, 6))
def test_a_posterior_step_equals_conditioning_on_everything(seed, n_old, n_new):
    torch.manual_seed(seed)
    points, y = torch.arange(4.0, dtype=torch.float64), torch.randn(n_old + n_new, dtype=torch.float64)
    kernel, seen = (-(points[:, None] - points).square() / 2).exp(), torch.randint(4, y.shape)
    design, noise = torch.eye(4, dtype=torch.float64)[seen], 0.3 * torch.eye(len(y), dtype=torch.float64)
    covariance = design @ kernel @ design.T + noise

    def exact(n):
        inverse = covariance[:n, :n].inverse()
        return design[:n].T @ inverse @ y[:n], torch.linalg.cholesky(inverse).T @ design[:n]

    (weights, reduction), new = exact(n_old), slice(n_old, None)
    cross = kernel @ design[new].T
    step, rows = sparse_gp.posterior_step(
        reduction, reduction @ cross, design[new].T, covariance[new, new], y[new] - weights @ cross
    )
    all_weights, all_reduction = exact(len(y))
    assert_close(weights + step, all_weights)
    assert_close(reduction.T @ reduction + rows.T @ rows, all_reduction.T @ all_reduction)


@pytest.mark.parametrize("noise", [0.0, 0.5])
def test_lack_of_fit_is_the_miss_without_the_noise(noise):
    """A flat kernel misses rewards of ±1 by 1, whatever the noise."""
    seen = torch.arange(4000) % 2
    y = 2.0 * seen - 1 + noise * torch.randn(4000)
    rows = torch.cat([torch.eye(2)[seen], torch.ones(4000, 1), y[:, None]], -1).double()
    evidence, flat = (
        sparse_gp.standardized_evidence(sparse_gp.triangular_summary(rows)),
        torch.ones(2, 2).double(),
    )
    posterior = sparse_gp.posterior_factors(evidence, flat, torch.tensor(1.0))
    found = sparse_gp.lack_of_fit(evidence, flat, *posterior) * evidence.reward_std**2
    assert found.item() == pytest.approx(1, abs=0.06)


@given(st.integers(1, 200), st.integers(0, 40))
def test_the_fast_linear_algebra_is_the_plain_one(n, width):
    upper, right = torch.randn(n, n, dtype=torch.float64).triu(), torch.randn(n, width, dtype=torch.float64)
    assert_close(torch.from_numpy(product(upper.numpy(), right.numpy(), is_upper=True)), upper @ right)
    if width:
        joined = with_rows(upper, right.T.contiguous())
        assert_close(joined.T @ joined, upper.T @ upper + right @ right.T)
        assert torch.equal(joined, joined.triu())


def test_large_batches_are_predicted_in_blocks_with_the_same_result(monkeypatch):
    model, states = RewardModel(2, 3, capacity=256, fit_interval=None), torch.randn(700, 2)
    model.gp.observe(torch.randn(40, 5), torch.randn(40))
    few, whole = (model.action_bounds(x, 2.0, x.shape[:1]) for x in (states[-5:], states))
    monkeypatch.setattr(reward_model, "_MOST_INPUTS", 1000)
    assert_close(model.action_bounds(states, 2.0, states.shape[:1]), whole)
    assert_close(tuple(bound[-5:] for bound in whole), few)


def test_the_gp_sees_the_chosen_candidate_and_no_padding():
    model = RewardModel(1, 3, candidate_dim=2)
    observation = {
        "user": torch.tensor([[7.0]]),
        "candidates": torch.tensor([[[1.0, 2], [3, 4], [math.nan, 9]]]),
        "action_mask": torch.tensor([[True, True, False]]),
    }
    shape = torch.Size([1])
    assert model.inputs(observation, torch.tensor([1]), None, shape).tolist() == [[7, 3, 4]]
    assert model.action_inputs(observation, shape).tolist() == [[[7, 1, 2], [7, 3, 4], [7, 0, 0]]]


def test_too_many_one_hot_actions_are_refused():
    with pytest.raises(MemoryError, match="one-hot actions"):
        RewardModel(2, 10_000)
