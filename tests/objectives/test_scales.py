"""Calibration, shared targets and pessimism, against worked numbers."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict.nn import TensorDictModule
from torch.testing import assert_close
from torchrl.envs import GymEnv

from rl_plugins.builders import build_sac
from rl_plugins.functional.returns import return_size
from rl_plugins.learner import Learner, TargetUpdate
from rl_plugins.modules import EnsembleQNetwork
from rl_plugins.modules.units import ColumnScale
from rl_plugins.objectives import DQNLoss, EnsembleDQNLoss, OptionDQNLoss, SACLoss
from tests.support import Table, ensemble_transitions, tabular_steps


def auto(**settings):
    network = EnsembleQNetwork(3, 2, 3, hidden=[8], prior_scale="auto", **settings)
    loss = EnsembleDQNLoss(network).make_value_estimator(gamma=0.9)
    return network, loss, TargetUpdate(loss)


@pytest.mark.parametrize(
    ("low", "high", "mean", "horizon", "avoidable", "expected"),
    [
        (1, 1, 1, 20, 0, 20),  # a reward at every step
        (-1, 0, -0.99, 50, 0, 49.5),  # a cost at every step but the last
        (0, 5, 0.01, 50, 0.9, 5),  # a rare prize
        (-0.002, 0, -0.001, 10, 0.25, 5.01),  # avoidable costs, and no prize yet
        (0, 0, 0, 10, 1, 1),
    ],
)
def test_the_size_of_returns(low, high, mean, horizon, avoidable, expected):
    assert return_size(*torch.tensor([low, high, mean, horizon, avoidable]).float()) == pytest.approx(
        expected
    )


def input_scale():
    return ColumnScale([3], size=0.2)


@given(st.floats(-4, 4), st.floats(-100, 100))
def test_inputs_lose_their_units_and_offsets(exponent, offset):
    x, plain, moved = torch.linspace(0, 1, 30).view(10, 3).square(), input_scale(), input_scale()
    y = (x + offset) * 10 ** (exponent * torch.tensor([1, 0, -1]))
    for rows in (slice(4), slice(4, None)):
        plain.measure(x[rows])
        moved.measure(y[rows])
    assert_close(moved(y), plain(x), atol=1e-3, rtol=0)


def test_rare_and_constant_columns_are_not_blown_up():
    x, scale, constant = torch.zeros(1000, 3), input_scale(), input_scale()
    x[::2, 0], x[0, 1] = 1, 1
    scale.measure(x)
    assert scale(x).square().mean().sqrt() == pytest.approx(0.2)
    assert scale(torch.ones(3)).max() < 1.4  # four spreads, though the last column has never moved
    assert scale(torch.full((3,), 1e20)).max() < 7
    constant.measure(torch.full((5, 3), 7.0))
    assert_close(constant(torch.full((3,), 7.0)), torch.full((3,), 0.2))


@pytest.mark.parametrize("n_inputs", [3, 300])
def test_the_priors_are_a_set_share_of_the_returns(n_inputs):
    network = EnsembleQNetwork(n_inputs, 2, 3, prior_scale="auto", index_input=True)
    loss = EnsembleDQNLoss(network).make_value_estimator(gamma=0.75)
    loss.calibrate(tabular_steps([0, 1, 2], [0] * 3, [-3] * 3, [1, 2, 0]))
    prior = network.scales.unit * network.scale * network.prior(torch.arange(3))
    assert prior.square().mean().sqrt() == pytest.approx(12 / 5)
    assert network.scales.shrinkage == pytest.approx(1 - 4**-0.25)
    assert_close(loss.target_value_network_params["module", "scales", "unit"].data, network.scales.unit)


@pytest.mark.parametrize("whole_loss", [False, True])
def test_weights_without_a_share_keep_their_values_as_they_train_on(whole_loss):
    def build():
        network = EnsembleQNetwork(3, 2, 3, prior_scale="auto", index_input=True)
        loss = EnsembleDQNLoss(network).make_value_estimator(gamma=0.75)
        return network, loss, loss if whole_loss else network

    (older, loss, saved), steps = build(), tabular_steps([0, 1, 2], [0] * 3, [-3] * 3, [1, 2, 0])
    older.scales.prior_share.fill_(1 / math.sqrt(4))
    loss.calibrate(steps)
    network, loss, loaded = build()
    loaded.load_state_dict({k: x for k, x in saved.state_dict().items() if "prior_share" not in k})
    loss.calibrate(steps)
    assert_close(network(torch.arange(3)), older(torch.arange(3)))


def test_a_penalty_for_ending_is_no_sign_of_a_prize():
    network = EnsembleQNetwork(3, 2, 3, prior_scale="auto", index_input=True)
    EnsembleDQNLoss(network).calibrate(tabular_steps([0, 1], [0, 0], [0, -1], [1, 2], [False, True]))
    assert network.scales.headroom == 2


@pytest.mark.parametrize("mode", [False, "trace"])
def test_training_without_calibrating_is_refused(mode):
    _, loss, updater = auto()
    learner = Learner(loss, torch.optim.Adam(loss.parameters()), target_updater=updater, compile=mode)
    with pytest.raises(ValueError, match="calibrate"):
        learner.update(ensemble_transitions())
    loss.calibrate(ensemble_transitions((2, 3)))
    assert math.isfinite(learner.update(ensemble_transitions()).loss)
    with pytest.raises(ValueError, match="prior_scale='auto'"):
        EnsembleDQNLoss(EnsembleQNetwork(3, 2, 3)).calibrate(ensemble_transitions())


def test_no_next_value_counts_for_more_than_the_ceiling():
    network, loss, _ = auto()
    batch = ensemble_transitions()
    batch["next", "reward"].fill_(1)
    batch["next", "terminated"].fill_(False)
    loss.calibrate(batch.set("bootstrap_mask", torch.ones(6, 3, dtype=torch.bool)))
    loss.target_value_network_params["module", "network", "2", "bias"].data.fill_(1e4)
    loss(batch)
    chosen = network(batch["observation"])[torch.arange(6), :, batch["action"]]
    assert_close(batch["td_error"][:, 0], (1 + 0.9 * (10 + 2 * 10) - chosen).abs().mean(-1).detach())
    network.scales.is_fixed.fill_(True)
    loss(batch)
    assert batch["td_error"].min() > 1e3


def test_shared_members_are_linear_in_their_index_and_raised_by_their_spread():
    network, x = EnsembleQNetwork(3, 2, 8, index_dim=2), torch.randn(5, 3)
    learned, prior = network.network(x), 5 * network.prior(x)
    assert_close(prior.mean(1), torch.zeros(5, 2))
    assert (torch.linalg.matrix_rank(learned - learned.mean(1, keepdim=True), atol=1e-5) == 2).all()
    assert_close(
        network(x) - learned - prior, (learned + prior).std(1, True, True).expand(5, 8, 2) * (7 / 8) ** 0.5
    )


def table(values):
    return TensorDictModule(Table(q=values), ["observation"], ["action_value"])


def test_a_shared_target():
    loss = EnsembleDQNLoss(table([[[0.0], [0.0]], [[0.0], [8.0]]]), bootstrap=False, target_sharing=0.5)
    TargetUpdate(loss.make_value_estimator(gamma=0.5))
    assert loss(tabular_steps([0], [0], [1], [1]))["loss"] == 2**2 + 4**2


@pytest.mark.parametrize("size", [1.0, 10.0])
def test_pessimism_is_the_conservative_gap_over_valid_actions(size):
    loss = DQNLoss(
        table([[0.0, size * math.log(3), 99.0]]), pessimism=2.0, reward_size=size, delay_value=False
    )
    batch = tabular_steps([0], [0], [0], [0], [True], action_mask=[[True, True, False]])
    term = loss(batch)["loss_pessimism"]
    assert term.item() == pytest.approx(2 * size**2 * math.log(4))
    (gradient,) = torch.autograd.grad(term, list(loss.parameters()))
    assert_close(gradient, size * torch.tensor([[-1.5, 1.5, 0]]))


@pytest.mark.parametrize(("kind", "key"), [(DQNLoss, "action_value"), (OptionDQNLoss, "option_value")])
def test_pessimism_weighs_as_much_as_a_large_td_loss_which_it_does_not_train(kind, key):
    network = TensorDictModule(Table(q=[[0.0, math.log(3)]]), ["observation"], [key])
    loss = kind(network, pessimism=2.0, delay_value=False)
    batch = tabular_steps([0] * 3, [0] * 3, [2, 4, 1000], [0] * 3, [True] * 3)
    batch["collector", "mask"] = torch.tensor([True, True, False])
    term = loss(batch)["loss_pessimism"]
    assert term.item() == pytest.approx(2 * (2**2 + 4**2) / 2 * math.log(4))
    (gradient,) = torch.autograd.grad(term, list(loss.parameters()))
    assert_close(gradient, 20 * torch.tensor([[-0.75, 0.75]]))


def test_sacs_pessimism_adds_the_distance_from_the_logged_action():
    env = GymEnv("Pendulum-v1")
    actor, critics = build_sac(env, hidden=[8])
    batch, terms = env.rollout(5), []
    for parameter in critics.parameters():
        parameter.data.fill_(0)
    list(critics.parameters())[-1].data.fill_(-7)
    for pessimism in (0.0, 3.0):
        loss = SACLoss(
            actor, critics, num_qvalue_nets=None, pessimism=pessimism, delay_qvalue=False, target_entropy=0.0
        )
        torch.manual_seed(0)
        terms.append(loss(batch)["loss_actor"])
    distance = (actor(batch.clone())["loc"].tanh() - batch["action"] / 2).square().mean()
    assert_close(terms[1] - terms[0], 3 * 7 * distance)
