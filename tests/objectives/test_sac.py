import math
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict.nn import TensorDictModule
from torch.distributions import Categorical, Normal, TanhTransform, TransformedDistribution
from torch.testing import assert_close
from torchrl import objectives as stock
from torchrl.data import Bounded
from torchrl.modules import ProbabilisticActor

from rl_plugins.functional import tanh_gaussian
from rl_plugins.learner import Learner, TargetUpdate
from rl_plugins.objectives import DiscreteSACLoss, SACLoss
from tests.meta_support import continuous_transitions, discrete_sac_networks, sac_networks
from tests.support import Table, reached, snapshot, tabular_steps, transitions

pytestmark = pytest.mark.filterwarnings("ignore:No target network updater")


def sac(bounds=None, **kwargs):
    torch.manual_seed(1)
    settings = {"num_qvalue_nets": None, "target_entropy": -2.0, **kwargs}
    return SACLoss(*sac_networks(stacked=not settings["num_qvalue_nets"], **(bounds or {})), **settings)


def discrete_sac(**kwargs):
    return DiscreteSACLoss(*discrete_sac_networks(), num_qvalue_nets=None, num_actions=2, **kwargs)


def seeded_call(function, batch):
    torch.manual_seed(7)
    return function(batch.clone())


BOTH = pytest.mark.parametrize(
    ("make", "batch"), [(sac, continuous_transitions), (discrete_sac, transitions)]
)


@given(loc=st.floats(-3, 3), scale=st.floats(0.01, 2), noise=st.floats(-2, 2))
def test_log_density_agrees_with_torchs_distributions(loc, scale, noise):
    loc, scale, noise = (torch.tensor([x, 0.5], dtype=torch.float64) for x in (loc, scale, noise))
    pre_tanh, log_prob = tanh_gaussian(loc, scale, noise)
    reference = TransformedDistribution(Normal(loc, scale), TanhTransform())
    assert_close(log_prob, reference.log_prob(pre_tanh.tanh()).sum(), atol=1e-6, rtol=1e-6)


def test_log_density_stays_exact_where_tanh_saturates():
    log_prob = tanh_gaussian(torch.tensor([30.0]), torch.ones(1), torch.zeros(1))[1]
    assert float(log_prob) == pytest.approx(-0.5 * math.log(2 * math.pi) + 60 - math.log(4))


def test_worked_target_with_min_entropy_scale_and_episode_ends():
    """At s'=1, π is uniform and min Q̄ is [1, 3]: y = 2·1 + ½(2 + ½·log 2), or 2 if terminated."""
    logits = TensorDictModule(Table(logits=[[5.0, 0], [0, 0]]), ["observation"], ["logits"])
    critics = Table(q=[[[0.0, 0], [0, 0]], [[1, 4], [2, 3]]])
    loss = DiscreteSACLoss(
        ProbabilisticActor(logits, ["logits"], distribution_class=Categorical),
        TensorDictModule(critics, ["observation"], ["action_value"]),
        num_qvalue_nets=None,
        reward_scale=2.0,
        alpha_init=0.5,
        fixed_alpha=True,
    ).make_value_estimator(gamma=0.5)
    critics.q.data[1] = 100  # the target, not the online critic, rates s'
    batch = tabular_steps([0] * 3, [0] * 3, [1] * 3, [1] * 3, [False, False, True], [False, True, True])
    loss(batch)
    assert_close(batch["td_error"].flatten(), torch.tensor([3 + math.log(2) / 4] * 2 + [2.0]))


@pytest.mark.parametrize(
    "bounds", [{}, {"low": torch.tensor([0.0, -3.0]), "high": torch.tensor([4.0, -2.0])}]
)
def test_terms_and_gradients_agree_with_torchrls(bounds):
    """The ranges 4 and 1 make the rescaling's log-determinant zero, so that the two log π coincide."""
    ours, batch = sac(bounds, num_qvalue_nets=2, alpha_init=0.3), continuous_transitions()
    theirs = stock.SACLoss(
        *sac_networks(stacked=False, **bounds), target_entropy=-2.0, loss_function="l2", alpha_init=0.3
    )
    for target in ours.target_qvalue_network_params.values(True, True):
        target.add_(0.1)
    theirs.load_state_dict(ours.state_dict(), strict=False)

    def in_our_order(data):
        loss_actor, found = theirs.actor_loss(data)
        loss_alpha = theirs.alpha_loss(found["log_prob"]).mean()
        return {
            "loss_actor": loss_actor,
            "loss_qvalue": theirs.qvalue_v2_loss(data)[0],
            "loss_alpha": loss_alpha,
        }

    expected, found = seeded_call(in_our_order, batch), seeded_call(ours, batch)
    for name, value in expected.items():
        assert_close(found[name], value)
        gradients = (
            torch.autograd.grad(term, list(loss.parameters()), materialize_grads=True, retain_graph=True)
            for term, loss in ((found[name], ours), (value, theirs))
        )
        assert_close(*gradients)


def test_discrete_terms_agree_with_torchrls():
    settings = {"num_actions": 2, "alpha_init": 0.3, "loss_function": "l2"}
    ours = DiscreteSACLoss(*discrete_sac_networks(stacked=False), **settings)
    theirs = stock.DiscreteSACLoss(
        *discrete_sac_networks(stacked=False), action_space="categorical", **settings
    )
    theirs.load_state_dict(ours.state_dict(), strict=False)
    batch = transitions()
    assert_close(dict(ours(batch.clone())), dict(theirs(batch.clone())))


@BOTH
def test_each_term_reaches_only_its_own_parameters(make, batch):
    loss, batch = make(), batch()
    batch["observation"].requires_grad_()
    batch["next", "observation"].requires_grad_()
    output = loss(batch)
    owners = {"loss_actor": "actor_network", "loss_qvalue": "qvalue_network", "loss_alpha": "log_alpha"}
    for term, owner in owners.items():
        assert reached(output[term], loss) == {name for name, _ in loss.named_parameters() if owner in name}
        inputs = [batch["observation"], batch["next", "observation"]]
        gradients = torch.autograd.grad(output[term], inputs, allow_unused=True, retain_graph=True)
        assert [gradient is not None for gradient in gradients] == [term == "loss_qvalue", False]


@BOTH
@pytest.mark.parametrize(
    ("settings", "direction"),
    [({"fixed_alpha": True}, 0), ({"target_entropy": 9.0}, 1), ({"target_entropy": -9.0}, -1)],
)
def test_alpha_moves_toward_the_entropy_target_unless_fixed(make, batch, settings, direction):
    loss = make(**settings)
    Learner(loss, torch.optim.AdamW(loss.parameters(), 0.1)).update(batch())
    assert loss.log_alpha.sign() == direction


def test_the_automatic_target_is_minus_the_action_size():
    assert sac(target_entropy="auto", action_spec=Bounded(-1, 1, (2,))).target_entropy == -2


def test_entropy_does_not_depend_on_the_actions_units():
    batch = continuous_transitions()
    assert_close(*(seeded_call(sac(bounds), batch)["entropy"] for bounds in ({}, {"low": 0.0, "high": 0.01})))


def test_penalties(monkeypatch):
    """μ = [1, 3], log σ = [0, 2] and noise 0: mean μ² is 5, mean (log σ)² is 2, and ‖u‖² is 10."""
    monkeypatch.setattr(torch, "randn_like", torch.zeros_like)
    loss, batch = sac(), continuous_transitions()
    parameters = {
        "loc": torch.tensor([1.0, 3]).expand(6, 2),
        "scale": torch.tensor([0.0, 2]).exp().expand(6, 2),
    }
    monkeypatch.setattr(loss, "_distribution_parameters", lambda states: parameters)
    plain = loss(batch)["loss_actor"]
    for name, expected in (("mean_penalty", 5), ("log_std_penalty", 2), ("pre_tanh_penalty", 10)):
        setattr(loss, name, 0.5)
        assert float(loss(batch)["loss_actor"] - plain) == pytest.approx(expected / 2, abs=1e-4)
        setattr(loss, name, 0.0)


def test_an_impossible_action_keeps_discrete_sac_finite():
    loss = discrete_sac()
    loss.actor_network[0].module[-1].bias.data[0] = -torch.inf
    result = Learner(loss, torch.optim.SGD(loss.parameters(), 0.0)).update(transitions())
    assert result.outputs["entropy"] == 0


def test_statistics_are_right_and_leave_the_generator_alone():
    loss, batch = sac(), continuous_transitions()
    state = torch.get_rng_state()
    found = loss.statistics(batch)
    assert torch.equal(state, torch.get_rng_state())
    names = ("q1", "q2", "log_prob", "mu", "log_std", "pre_tanh")
    assert set(found) == {f"{name}_{figure}" for name in names for figure in ("mean", "std", "min", "max")}
    q2 = loss.qvalue_network(batch.clone())["state_action_value"][:, 1]
    log_std = loss.actor_network(batch.clone())["scale"].log()
    assert (found["q2_max"], found["log_std_min"]) == pytest.approx((q2.max().item(), log_std.min().item()))


@pytest.mark.parametrize("num_qvalue_nets", [None, 3])
def test_asymmetric_bounds_compile(trace_only, num_qvalue_nets):
    def trained(compile):
        loss = sac(
            {"low": torch.tensor([0.0, -3]), "high": torch.tensor([1.0, 5])},
            num_qvalue_nets=num_qvalue_nets,
            max_alpha=0.99,
        )
        optimizer = torch.optim.SGD(loss.parameters(), 0.01)
        learner = Learner(loss, optimizer, target_updater=TargetUpdate(loss, tau=0.5), compile=compile)
        for _ in range(4):
            learner.update(continuous_transitions())
        assert learner.n_graphs == compile
        return snapshot(loss)

    assert_close(trained(True), trained(False))


def test_a_reloaded_learner_has_its_targets_alpha_and_optimizer(tmp_path):
    def learner():
        loss = sac()
        return Learner(
            loss, torch.optim.Adam(loss.parameters(), 0.1), target_updater=TargetUpdate(loss, tau=0.5)
        )

    first, second, batch = learner(), learner(), continuous_transitions()
    first.update(batch.clone())
    torch.save(first.state_dict(), tmp_path / "state")
    second.load_state_dict(torch.load(tmp_path / "state"))
    for each in (first, second):
        seeded_call(each.update, batch)
    assert_close(snapshot(second.loss), snapshot(first.loss), atol=0, rtol=0)


def test_it_pickles_and_runs_without_vmap():
    loss, batch = sac(num_qvalue_nets=2), continuous_transitions()
    for other in (pickle.loads(pickle.dumps(loss)), sac(num_qvalue_nets=2, deactivate_vmap=True)):
        assert_close(dict(seeded_call(other, batch)), dict(seeded_call(loss, batch)))


def test_bad_input_is_named():
    with pytest.raises(TypeError, match="DiscreteSACLoss"):
        SACLoss(*discrete_sac_networks())
    with pytest.raises(TypeError, match="logits"):
        DiscreteSACLoss(*sac_networks())
    with pytest.raises(ValueError, match="finite"):
        sac({"high": torch.inf})
    with pytest.raises(ValueError, match="reward_scale"):
        sac(reward_scale=-1)
    with pytest.raises(ValueError, match="alpha_init"):
        sac(alpha_init=0)
    for stacked, count in ((True, 2), (False, None)):
        with pytest.raises(ValueError, match="num_qvalue_nets"):
            SACLoss(*sac_networks(stacked=stacked), num_qvalue_nets=count, fixed_alpha=True)(
                continuous_transitions()
            )
