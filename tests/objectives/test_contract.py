"""What every loss promises. A new loss joins by adding a line to ``CASES``."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch.testing import assert_close
from torchrl.modules import MLP, ProbabilisticActor, ValueOperator
from torchrl.objectives import HardUpdate, SoftUpdate, ValueEstimators
from torchrl.objectives.value import TD0Estimator

from rl_plugins import objectives
from rl_plugins.learner import Learner, TargetUpdate
from rl_plugins.modules import EnsembleQNetwork, GoalNetwork, OptionCriticNetwork, q_network
from rl_plugins.objectives import (
    A2CLoss,
    ClipPPOLoss,
    DiscreteSACLoss,
    DQNLoss,
    EnsembleDQNLoss,
    GoalDQNLoss,
    OptionCriticLoss,
    OptionDQNLoss,
    ProximalOptionCriticLoss,
    SACLoss,
    SafetyLoss,
    XQCLoss,
)
from tests.meta_support import continuous_transitions, discrete_sac_networks, sac_networks, xqc_networks
from tests.support import advised, ensemble_transitions, option_transitions, scored, snapshot, transitions

pytestmark = pytest.mark.filterwarnings("ignore:No target network updater")


def q_module(network, group=()):
    return TensorDictModule(network, [(*group, "observation")], [(*group, "action_value")])


def actor_and_critic(group):
    observation, logits = [(*group, "observation")], (*group, "logits")
    actor = ProbabilisticActor(
        TensorDictModule(MLP(3, 2, num_cells=[8]), observation, [logits]),
        {"logits": logits},
        distribution_class=torch.distributions.Categorical,
        return_log_prob=True,
    )
    return actor, ValueOperator(MLP(3, 1, num_cells=[8]), observation, [(*group, "state_value")])


def option_networks(group):
    layers = {
        "option_value": torch.nn.Linear(3, 5),
        "representation": torch.nn.Linear(3, 2),
        "eigenoption_value": torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Unflatten(-1, (2, 2))),
    }
    return tuple(TensorDictModule(x, [(*group, "observation")], [(*group, key)]) for key, x in layers.items())


def _holding_statistics(make_networks, group):
    """Batch norm's running statistics stay as they are, so that two calls on one batch can be compared."""
    networks = make_networks(group)
    for part in (part for network in networks for part in network.modules() if hasattr(part, "momentum")):
        part.momentum = 0.0
    return networks


def margin_transitions(shape=(6,)):
    batch = transitions(shape).rename_key_(("next", "reward"), ("next", "margin"))
    return batch.set(("next", "action_margins"), torch.randn(*shape, 2))


@dataclass
class Case:
    """``network(group)`` builds the loss's network, or a tuple of them."""

    loss_class: Callable
    network: Callable
    batch: Callable
    has_targets: bool = True
    discrete: bool = True
    sums_rewards: bool = True
    inductor: bool = True  # whether a test pays for a real build, rather than only tracing

    def __str__(self):
        return self.loss_class.func.__name__

    def loss(self, group=(), to="cpu", **kwargs):
        """``to`` is the networks' device or dtype."""
        torch.manual_seed(1)
        networks = self.network(group)
        networks = networks if isinstance(networks, tuple) else (networks,)
        return self.loss_class(*(network.to(to) for network in networks), **kwargs)

    def updater(self, loss):
        return TargetUpdate(loss, tau=0.5, interval=2) if self.has_targets else None


CASES = [
    Case(
        partial(OptionCriticLoss, deliberation_cost=0.1, state_value="epsilon_greedy"),
        lambda group: OptionCriticNetwork(3, 2, 2, hidden=[8], in_key=(*group, "observation")),
        option_transitions,
    ),
    Case(
        partial(OptionCriticLoss),
        lambda group: OptionCriticNetwork(3, 2, 1, hidden=[8], in_key=(*group, "observation"), n_given=1),
        lambda shape=(6,): advised(option_transitions(shape)),
        inductor=False,
    ),
    Case(
        partial(OptionDQNLoss, n_given=1, double_dqn=True),
        option_networks,
        lambda shape=(6,): advised(transitions(shape)),
        sums_rewards=False,
        inductor=False,
    ),
    Case(
        partial(GoalDQNLoss),
        lambda group: TensorDictModule(
            GoalNetwork(3, 2, [8]), [(*group, "observation"), (*group, "goal")], [(*group, "action_value")]
        ),
        lambda shape=(6,): transitions(shape).set("goal", torch.randn(*shape, 3)),
        sums_rewards=False,
        inductor=False,
    ),
    Case(partial(DQNLoss), lambda group: q_module(q_network(3, 2, [8]), group), transitions, inductor=False),
    Case(
        partial(EnsembleDQNLoss, double_dqn=True),
        lambda group: q_module(EnsembleQNetwork(3, 2, 3, hidden=[8], dueling=True), group),
        ensemble_transitions,
        inductor=False,
    ),
    Case(
        partial(EnsembleDQNLoss, target_sharing=0.5, pessimism=1.0, reward_size=2.0),
        lambda group: q_module(EnsembleQNetwork(3, 2, 3, hidden=[8], index_dim=2), group),
        ensemble_transitions,
        inductor=False,
    ),
    Case(
        partial(A2CLoss, loss_critic_type="l1"),
        actor_and_critic,
        transitions,
        has_targets=False,
        inductor=False,
    ),
    Case(
        partial(ClipPPOLoss, normalize_advantage=True, clip_value=0.5),
        actor_and_critic,
        lambda shape=(6,): scored(transitions(shape)),
        has_targets=False,
        inductor=False,
    ),
    Case(
        partial(ProximalOptionCriticLoss, deliberation_cost=0.1, normalize_advantage=True),
        lambda group: OptionCriticNetwork(
            3, 2, 2, hidden=[8], in_key=(*group, "observation"), continuous=True
        ),
        lambda shape=(6,): scored(option_transitions(shape)).set("action", 0.1 * torch.randn(*shape, 2)),
        has_targets=False,
        discrete=False,
        inductor=False,
    ),
    Case(
        partial(SACLoss, target_entropy=-2.0, num_qvalue_nets=None, alpha_init=0.5, pre_tanh_penalty=0.1),
        sac_networks,
        continuous_transitions,
        discrete=False,
        inductor=False,
    ),
    Case(
        partial(XQCLoss, target_entropy=-1.0, alpha_init=0.1),
        partial(_holding_statistics, xqc_networks),
        continuous_transitions,
        discrete=False,
        sums_rewards=False,
        inductor=False,
    ),
    Case(
        partial(DiscreteSACLoss, num_actions=2, num_qvalue_nets=None, alpha_init=0.5),
        discrete_sac_networks,
        transitions,
        inductor=False,
    ),
    Case(
        partial(SafetyLoss),
        lambda group: TensorDictModule(
            EnsembleQNetwork(3, 2, 3, hidden=[8]), [(*group, "observation")], [(*group, "safety_value")]
        ),
        margin_transitions,
        sums_rewards=False,
        inductor=False,
    ),
]


def constant_noise(like):
    return torch.full_like(like, 0.3)


@pytest.fixture(autouse=True)
def same_noise_for_every_transition(monkeypatch):
    """So that SAC's terms can be compared between calls and between batch layouts."""
    monkeypatch.setattr(torch, "randn_like", constant_noise)


def cases_with(feature):
    return pytest.mark.parametrize("case", [case for case in CASES if getattr(case, feature)], ids=str)


@pytest.fixture(params=CASES, ids=str)
def case(request):
    return request.param


def terms(output):
    return {key: value for key, value in output.items() if key.startswith("loss")}


def one_step(loss):
    return loss.make_value_estimator(ValueEstimators.TD0, gamma=0.9)


def nest(loss, group):
    """Points every key of the loss into ``group``."""
    keys = {field.name: getattr(loss.tensor_keys, field.name) for field in fields(loss.tensor_keys)}
    keys = {name: key for name, key in keys.items() if key and key[0] != group and name != "priority_weight"}
    loss.set_keys(**{name: (group, key) for name, key in keys.items()})
    return loss


def test_every_loss_has_a_case():
    """Three take other batches, and are held to these promises beside their own tests."""
    assert {*map(str, CASES), "LaplacianLoss", "PEARLLoss", "VariBADLoss"} == set(objectives.__all__)


def test_declared_keys_are_enough_and_all_needed(case):
    loss, batch = case.loss(), case.batch()
    assert set(loss(batch.select(*loss.in_keys)).keys()) == set(loss.out_keys)
    for key in loss.in_keys:
        with pytest.raises(KeyError, match=key if isinstance(key, str) else key[-1]):
            loss(batch.exclude(key))


def test_only_loss_terms_carry_gradients_and_they_sum(case):
    loss = case.loss()
    output = loss(case.batch())
    assert all(value.requires_grad == key.startswith("loss") for key, value in output.items())
    sum(terms(output).values()).backward()
    assert all(x.grad is not None for x in loss.parameters() if x.requires_grad)


def test_the_batch_gains_a_priority_and_nothing_else(case):
    batch = case.batch()
    before = batch.clone()
    case.loss()(batch)
    priority = batch.pop("td_error")
    assert priority.shape == (6, 1) and (priority >= 0).all() and not priority.requires_grad
    assert set(batch.keys(True, True)) == set(before.keys(True, True)) and (batch == before).all()


def test_dispatch(case):
    loss, batch = case.loss(), case.batch()
    arguments = {key if isinstance(key, str) else "_".join(key): batch[key] for key in loss.in_keys}
    expected = loss(batch)
    assert_close(loss(**arguments), tuple(expected[key] for key in loss.out_keys))


def test_set_keys(case):
    loss, batch = case.loss(), case.batch()
    expected, reward = loss(batch.clone()), loss.tensor_keys.reward
    loss.set_keys(reward=("a", "r"), action=("a", "act"), priority=("a", "p"))
    batch.rename_key_(("next", reward), ("next", "a", "r")).rename_key_("action", ("a", "act"))
    assert_close(dict(loss(batch)), dict(expected))
    assert (("next", "a", "r") in loss.in_keys) != isinstance(loss, GoalDQNLoss)
    assert batch["a", "p"].shape == (6, 1)
    assert loss.value_estimator.tensor_keys.reward == ("a", "r")
    with pytest.raises(ValueError, match="not an accepted"):
        loss.set_keys(nonsense="x")


def test_agents_share_a_policy(case):
    """Three agents in a nested group equal three trajectories; time is the batch's last dimension."""
    agents = case.batch((5, 3))
    agents["priority_weight"] = torch.rand(5, 1).expand(5, 3)
    batch = TensorDict(
        agents=agents.exclude("next", "priority_weight"),
        next=TensorDict(agents=agents["next"], batch_size=[5]),
        priority_weight=agents["priority_weight"][:, 0],
        batch_size=[5],
    )
    nested, plain = nest(case.loss(("agents",)), "agents"), case.loss()
    for loss in (nested, plain):
        loss.make_value_estimator(ValueEstimators.TDLambda if case.sums_rewards else ValueEstimators.TD0)
    assert_close(terms(nested(batch)), terms(plain(agents.transpose(0, 1))))
    assert batch["agents", "td_error"].shape == (5, 3, 1)


@given(shape=st.lists(st.integers(1, 3), min_size=1, max_size=3))
def test_any_leading_dimensions(case, shape):
    loss, batch = one_step(case.loss()), case.batch(tuple(shape))
    assert_close(terms(loss(batch)), terms(loss(batch.reshape(-1))))


@cases_with("sums_rewards")
def test_time_is_found_by_name(case):
    loss, batch = case.loss().make_value_estimator(ValueEstimators.TD1), case.batch((2, 5))
    expected = terms(loss(batch))
    assert_close(terms(loss(batch.transpose(0, 1).clone().refine_names("time", None))), expected)


def test_reductions(case):
    batch = case.batch((2, 3))
    each, total, mean = (terms(case.loss(reduction=name)(batch)) for name in ("none", "sum", "mean"))
    for key, values in each.items():
        assert values.shape == (2, 3)
        assert_close((values.sum(), values.mean()), (total[key], mean[key]))
    with pytest.raises(ValueError, match="reduction"):
        case.loss(reduction="median")


def test_priority_weights_multiply_and_are_not_renormalized(case):
    batch, weight = case.batch(), torch.rand(6)
    each = terms(case.loss(reduction="none")(batch))
    weighted = terms(case.loss()(batch.set("priority_weight", weight)))
    if "loss_orthonormality" in each:  # a term over pairs of states weighs both
        assert weighted.pop("loss_orthonormality") != (each.pop("loss_orthonormality") * weight).mean()
    assert_close(weighted, {key: (values * weight).mean() for key, values in each.items()})


@pytest.mark.parametrize(
    ("case", "estimator"),
    [
        (case, ValueEstimators[name])
        for case in CASES
        for name in (["TD0", "TD1", "TDLambda"] if case.sums_rewards else ["TD0"])
    ],
    ids=str,
)
def test_padding_changes_nothing(case, estimator):
    loss, padded = case.loss().make_value_estimator(estimator), case.batch((8,))
    padded["next", "done"][3:5] = padded["next", "terminated"][3:5] = False
    real = padded[:5].clone()
    padded["collector", "mask"] = torch.arange(8) < 5
    padded["next", loss.tensor_keys.reward][5:] = 1e6
    assert_close(dict(loss(padded)), dict(loss(real)))
    assert not padded["td_error"][5:].any()


@cases_with("discrete")
def test_one_hot_actions_equal_indices(case):
    loss, batch = case.loss(), case.batch()
    expected = terms(loss(batch))
    assert_close(terms(loss(batch.set("action", torch.eye(2, dtype=torch.long)[batch["action"]]))), expected)


def test_float64(case):
    batch = case.batch()
    expected = terms(case.loss()(batch))
    doubled = batch.apply(lambda x: x.double() if x.is_floating_point() else x)
    found = terms(case.loss(to=torch.float64)(doubled))
    assert_close(found, {key: value.double() for key, value in expected.items()}, atol=1e-5, rtol=1e-5)


def test_a_shape_that_would_broadcast_is_named(case):
    loss = case.loss()
    for key in [*loss.in_keys, "priority_weight"]:
        name = key if isinstance(key, str) else key[-1]
        if name != "observation":
            with pytest.raises(ValueError, match=name):
                loss(case.batch().set(key, torch.zeros(6, 6, dtype=torch.long)))


@cases_with("sums_rewards")
def test_value_estimators(case):
    loss, batch = case.loss(), case.batch((20,))

    def total(*args, **kwargs):
        return sum(terms(loss.make_value_estimator(*args, **kwargs)(batch)).values())

    assert_close(total(ValueEstimators.TDLambda, lmbda=0.0), total(ValueEstimators.TD0))
    assert_close(total(ValueEstimators.TDLambda, lmbda=1.0), total(ValueEstimators.TD1))
    assert_close(total(TD0Estimator(gamma=0.5, value_network=None)), total(ValueEstimators.TD0, gamma=0.5))
    assert total(ValueEstimators.TD0, gamma=0.5) != total(ValueEstimators.TD0) != total(ValueEstimators.TD1)
    with pytest.raises(NotImplementedError, match="TDLambda"):
        total(ValueEstimators.VTrace)
    with pytest.raises(TypeError, match="lmbda"):
        total(ValueEstimators.TD0, lmbda=0.5)
    with pytest.raises(ValueError, match="gamma"):
        total(gamma=1.5)


@cases_with("has_targets")
@pytest.mark.parametrize(
    "make_updater", [partial(SoftUpdate, tau=0.5), partial(HardUpdate, value_network_update_interval=1)]
)
def test_stock_updaters_move_the_targets(case, make_updater):
    loss = case.loss()
    updater, before = make_updater(loss), snapshot(loss)
    Learner(loss, torch.optim.SGD(loss.parameters(), 0.1)).update(case.batch())
    assert all(torch.equal(x, before[name]) for name, x in snapshot(loss).items() if "target" in name)
    updater.step()
    after, tau = snapshot(loss), 1 - getattr(updater, "eps", 0)
    targets = [name for name in after if name.startswith("target_") and name != "target_entropy"]
    assert targets
    for name in targets:
        online = after[name.removeprefix("target_")]
        assert_close(after[name], before[name].lerp(online, tau) if online.is_floating_point() else online)


def test_state_dict_round_trip(case):
    trained, batch = case.loss(), case.batch()
    Learner(trained, torch.optim.SGD(trained.parameters(), 0.1)).update(batch)
    fresh = case.loss()
    fresh.load_state_dict(trained.state_dict())
    assert_close(terms(fresh(batch)), terms(trained(batch)))


# One loss of each family. The next test has the learner trace them all.
FAMILIES = ("OptionCriticLoss", "EnsembleDQNLoss", "ClipPPOLoss", "XQCLoss")


@pytest.mark.parametrize("case", {str(x): x for x in CASES if str(x) in FAMILIES}.values(), ids=str)
def test_dynamo_traces_one_graph(case):
    torch.compiler.reset()  # the losses share a wrapper, and would use up its recompilations
    loss, batch = case.loss(), case.batch()
    assert_close(terms(torch.compile(loss, fullgraph=True, backend="eager")(batch)), terms(loss(batch)))


def test_compiled_learner_agrees_with_eager(case, request):
    if not case.inductor:
        request.getfixturevalue("trace_only")

    def learner(compile):
        loss = case.loss()
        optimizer = torch.optim.Adam(loss.parameters(), 1e-2, eps=1e-4)
        updater = case.updater(loss)
        return Learner(loss, optimizer, max_grad_norm=0.5, target_updater=updater, compile=compile)

    eager, compiled = learner(False), learner(True)
    for _ in range(6):
        batch = case.batch((2, 4)).update({"priority_weight": torch.rand(2, 4)})
        batch["collector", "mask"] = torch.rand(2, 4) < 0.8
        expected, found = eager.update(batch.clone()), compiled.update(batch)
        assert found.diagnostics() == pytest.approx(expected.diagnostics(), rel=1e-3, abs=1e-5)
        assert_close(batch["td_error"], expected.priority, atol=1e-4, rtol=1e-4)
    assert_close(snapshot(compiled.loss), snapshot(eager.loss), atol=1e-4, rtol=1e-4)
    assert compiled.n_graphs == 1
