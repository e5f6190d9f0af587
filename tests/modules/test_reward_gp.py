import io

import numpy as np
import pytest
import torch
from gpytorch import kernels, priors
from hypothesis import given
from hypothesis import strategies as st
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, Matern, WhiteKernel
from torch.testing import assert_close

from rl_plugins.modules import RewardGP, RewardModel


def sample(n, noise=0.1):
    """Inputs and rewards on awkward scales, which standardization must undo."""
    x = torch.rand(n, 2, dtype=torch.float64)
    return x * torch.tensor([1000, 0.01]) + 50, 100 + 7 * (truth(x) + noise * torch.randn(n))


def truth(x):
    return (4 * x[:, 0]).sin() * (3 * x[:, 1]).cos()


def exact_gp(gp, x, y, family=RBF, scale=None):
    """scikit-learn's GP with the same hyperparameters, and its mean and σ as a function of raw inputs."""
    kernel = ConstantKernel(gp.kernel.outputscale.item()) * family(
        gp.kernel.base_kernel.lengthscale[0].tolist()
    )
    exact = GaussianProcessRegressor(
        kernel, alpha=gp.likelihood.noise.item(), optimizer=None, normalize_y=True
    )
    mean, std = x.mean(0), x.std(0, correction=0) if scale is None else scale
    exact.fit(((x - mean) / std).numpy(), y.numpy())
    return exact, lambda z: tuple(
        map(torch.from_numpy, exact.predict(((z - mean) / std).numpy(), return_std=True))
    )


@given(st.integers(0, 2**16), st.integers(2, 40), st.integers(1, 4), st.integers(5, 60))
def test_exact_while_the_distinct_inputs_fit(seed, n_distinct, repeats, chunk):
    torch.manual_seed(seed)
    x, y = sample(n_distinct)
    x, y = x.repeat(repeats, 1), y.repeat(repeats) + torch.randn(n_distinct * repeats)
    gp = RewardGP(2, capacity=40, fit_interval=None)
    for part in zip(x.split(chunk), y.split(chunk), strict=True):
        gp.observe(*part)
    exact, predict = exact_gp(gp, x, y)
    queries = torch.cat([sample(20)[0], x])
    assert_close(gp.predict(queries), predict(queries), atol=1e-6, rtol=0)
    assert gp.log_marginal_likelihood().item() == pytest.approx(exact.log_marginal_likelihood_value_)


def test_another_kernel_is_exact_after_scheduled_fits():
    x, y = sample(100)
    gp = RewardGP(2, kernel=kernels.ScaleKernel(kernels.MaternKernel(1.5, ard_num_dims=2)), widen=False)
    gp.observe(x, y)
    queries = sample(50)[0]
    assert gp.last_fit == 64
    assert_close(gp.predict(queries), exact_gp(gp, x, y, Matern)[1](queries), atol=1e-6, rtol=0)


class GeneralRBF(kernels.RBFKernel):
    """A subclass, which takes GPyTorch's own path."""


@pytest.mark.parametrize("settings", [{}, {"ard_num_dims": 2}, {"active_dims": [1]}], ids=str)
@pytest.mark.parametrize(("n_observed", "n_queries"), [(0, 5), (60, 5), (60, 0)])
def test_the_shortcut_for_rbf_kernels_agrees_with_gpytorch(settings, n_observed, n_queries):
    data, queries, predictions = sample(n_observed), sample(n_queries)[0], []
    for base in (kernels.RBFKernel, GeneralRBF):
        gp = RewardGP(2, capacity=40, kernel=kernels.ScaleKernel(base(**settings)))
        gp.observe(*data)
        predictions.append(gp.predict(queries))
    assert predictions[0][0].shape == (n_queries,)
    assert_close(*predictions, atol=1e-6, rtol=0)


def test_fit_reaches_scikit_learns_optimum():
    x, y = sample(80)
    gp = RewardGP(2)
    gp.observe(x, y)
    gp.fit()
    exact = GaussianProcessRegressor(ConstantKernel() * RBF([1, 1]) + WhiteKernel(0.1), normalize_y=True)
    exact.fit(((x - x.mean(0)) / x.std(0, correction=0)).numpy(), y.numpy())
    assert gp.log_marginal_likelihood().item() == pytest.approx(
        exact.log_marginal_likelihood_value_, abs=0.05
    )


def test_kernel_priors_count_in_the_fit():
    gp = RewardGP(2, kernel=kernels.RBFKernel(lengthscale_prior=priors.NormalPrior(3.0, 0.001)))
    gp.observe(*sample(64))
    assert gp.kernel.lengthscale.item() == pytest.approx(3, abs=0.01)


@pytest.mark.parametrize(
    "kernel", [kernels.LinearKernel(), kernels.RBFKernel(active_dims=[0]) + kernels.PeriodicKernel()]
)
def test_degenerate_and_composite_kernels_outgrow_their_capacity(kernel):
    gp, x = RewardGP(2, capacity=24, kernel=kernel), torch.rand(200, 2)
    gp.observe(x, 3 * x[:, 0] + 0.01 * torch.randn(200))
    assert_close(gp.predict(x)[0].float(), 3 * x[:, 0], atol=0.05, rtol=0)


def test_beyond_capacity_it_follows_drifting_data_and_stays_near_the_exact_gp():
    x, y = sample(1500)
    order = x[:, 0].argsort()
    x, y, gp = x[order], y[order], RewardGP(2, capacity=48, widen=False)
    for part in zip(x.split(50), y.split(50), strict=True):
        gp.observe(*part)
    queries = sample(200)[0]
    # Length scales are in units of the inducing points' spread, which here is not the data's.
    predict = exact_gp(gp, x, y, scale=gp.input_variance.sqrt())[1]
    (mean, std), (exact_mean, exact_std) = gp.predict(queries), predict(queries)
    assert ((mean - exact_mean).abs() / exact_std).mean() < 0.5
    assert (std / exact_std).median().item() == pytest.approx(1, abs=0.1)


def test_state_has_a_fixed_size_and_all_of_it_survives_saving():
    gp, fresh = (RewardGP(2, capacity=16, update_interval=10, fit_interval=50) for _ in range(2))
    shapes = {name: x.shape for name, x in gp.state_dict().items()}
    gp.observe(*sample(130))
    gp.observe(*sample(3))
    assert {name: x.shape for name, x in gp.state_dict().items()} == shapes and gp.n_observations == 133
    file = io.BytesIO()
    torch.save(gp.state_dict(), file)
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    x, y = sample(60)
    for model in (gp, fresh):
        model.observe(x, y)
    assert_close(fresh.predict(x), gp.predict(x), atol=0, rtol=0)


@pytest.mark.parametrize("reward", [0.0, 0.1, 1e6])
def test_repeated_inputs_and_constant_rewards_stay_finite(reward):
    gp = RewardGP(2)
    for _ in range(30):
        gp.observe(torch.full((10, 2), 0.3), torch.full((10,), reward, dtype=torch.float64))
    mean, std = gp.predict(torch.tensor([[0.3, 0.3], [9.0, 9.0]]))
    assert mean.tolist() == pytest.approx([reward] * 2, abs=1e-6)
    assert std[0] / (reward or 1) < 0.05 < 0.5 < std[1] / (reward or 1) < 1


def test_bad_data_is_refused_and_nothing_is_lost():
    gp = RewardGP(2)
    x, y = sample(5)
    gp.observe(x, y)
    with pytest.raises(ValueError, match="NaN"):
        gp.observe(x, y * np.nan)
    with pytest.raises(ValueError, match="GP inputs"):
        gp.observe(x[:, :1], y)
    assert gp.n_observations == 5
    with pytest.raises(TypeError, match="float64"):
        gp.float().predict(x)


@pytest.mark.parametrize(
    ("settings", "action", "expected"),
    [
        ({"n_actions": 3}, [2], [1, 2, 0, 0, 1]),
        ({"n_actions": 3}, [[0, 1, 0]], [1, 2, 0, 1, 0]),
        ({"action_dim": 1}, [[0.5]], [1, 2, 0.5]),
        ({"inputs": "state", "features": torch.square}, [2], [1, 4]),
        ({"inputs": "next_state"}, [2], [3, 4]),
    ],
)
def test_what_the_gp_sees(settings, action, expected):
    here, there = torch.tensor([[[1.0, 2]], [[3, 4]]])
    assert RewardModel(2, **settings).inputs(here, torch.tensor(action), there, torch.Size([1])).tolist() == [
        expected
    ]


def test_raw_images_need_a_feature_map():
    with pytest.raises(ValueError, match="feature map"):
        RewardModel(48, 2).inputs(torch.zeros(1, 3, 4, 4), torch.zeros(1), None, torch.Size([1]))


def test_a_long_run_of_zero_rewards_does_not_blind_it():
    gp, peak = RewardGP(2, capacity=64), torch.tensor([[0.7, 0.7]])
    gp.observe(torch.rand(1024, 2) * torch.tensor([1, 0.1]), torch.zeros(1024))
    assert gp.predict(peak)[1] > 0.9
    for x in torch.rand(960, 2).split(32):
        gp.observe(x, (-(x - peak).square().sum(-1) / 0.05).exp())
    assert gp.predict(peak)[0].item() == pytest.approx(1, abs=0.1)


def test_an_action_never_taken_is_the_least_certain():
    model, actions = RewardModel(1, 3, fit_interval=None), torch.tensor([0] * 20 + [1])
    states = torch.linspace(0, 1, 21).unsqueeze(-1)
    model.gp.observe(model.inputs(states, actions, None, actions.shape), torch.randn(21))
    lower, upper = model.action_bounds(states, 2.0, actions.shape)
    assert ((upper - lower).argmax(-1) == 2).all()


def test_repeating_one_input_leaves_the_scale_of_the_others_alone():
    gp, (x, y) = RewardGP(2, fit_interval=None), sample(10)
    gp.observe(torch.cat([x, x[:1].expand(500, 2)]), torch.cat([y, y[:1].expand(500)]))
    assert_close(gp.input_variance, x.var(0, correction=0))


def test_with_30_inputs_it_finds_the_one_that_matters_and_clears_no_unsafe_point():
    gp, x, test = RewardGP(30, capacity=128), torch.randn(520, 30), torch.randn(1000, 30)
    assert gp.kernel.base_kernel.lengthscale.flatten().tolist() == pytest.approx([30**0.5] * 30)
    gp.observe(x, x[:, 0] + 0.1 * torch.randn(len(x)))
    mean, std = gp.predict(test)
    assert (mean - test[:, 0]).square().mean() < 0.02
    cleared = mean - 2 * std >= -1
    assert not cleared[test[:, 0] < -1.2].any() and cleared[test[:, 0] > 0].all()
