"""``ClipPPOLoss`` and ``A2CLoss``."""

import math
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict.nn import CompositeDistribution, NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torch.distributions import Bernoulli, Categorical, Normal
from torch.testing import assert_close
from torchrl import objectives as stock
from torchrl.modules import (
    ActorValueOperator,
    IndependentNormal,
    MaskedCategorical,
    MaskedOneHotCategorical,
    OneHotCategorical,
    ProbabilisticActor,
    TanhNormal,
    ValueOperator,
)
from torchrl.objectives import ValueEstimators
from torchrl.objectives.value import GAE

from rl_plugins.learner import Learner
from rl_plugins.objectives import A2CLoss, ClipPPOLoss
from tests.support import Table, reached, snapshot, tabular_steps, transitions

both = pytest.mark.parametrize("loss_class", [A2CLoss, ClipPPOLoss])


def tabular(loss_class, distribution=Categorical, values=(1, 2), policy=None, **kwargs):
    """Two states, which share the ``policy``'s parameters."""
    policy = policy or {"logits": [0.0, 0.0]}
    tables = nn.ModuleDict(
        {
            "actor": Table(**{name: [row] * 2 for name, row in policy.items()}),
            "critic": Table(v=[[v] for v in values]),
        }
    )
    module = TensorDictModule(tables["actor"], ["observation"], list(policy))
    actor = ProbabilisticActor(module, list(policy), distribution_class=distribution, return_log_prob=True)
    loss = loss_class(actor, ValueOperator(tables["critic"]), **{"loss_critic_type": "l2", **kwargs})
    return tables, loss.make_value_estimator(ValueEstimators.TD0, gamma=0.5)


def steps(n=1, action=0, **others):
    """From state 0 to state 1, for a reward of 1."""
    others = {"action_log_prob": [math.log(0.5)] * n, **others}
    return tabular_steps([0] * n, [action] * n, [1] * n, [1] * n, **others)


UNIT_NORMALS = {"loc": [0.0, 0.0], "scale": [1.0, 1.0]}


@pytest.mark.parametrize("distribution", [Normal, IndependentNormal])
def test_the_ratio_that_is_clipped_is_that_of_the_whole_action(distribution):
    each = -0.5 * math.log(2 * math.pi) - math.log(1.15)
    old = [[each, each]] if distribution is Normal else [2 * each]
    batch = steps(action=[0.0, 0.0], action_log_prob=old, advantage=[1.0], value_target=[0.0])
    output = tabular(ClipPPOLoss, distribution, policy=UNIT_NORMALS)[1](batch)
    assert output["loss_objective"].item() == pytest.approx(-1.2) and output["clip_fraction"] == 1
    assert output["kl_approx"].item() == pytest.approx(1.15**2 - 1 - 2 * math.log(1.15), abs=1e-6)


@both
def test_equal_advantages_normalize_to_zero(loss_class):
    batch = steps(2, advantage=[1.0, 1.0], value_target=[0.0, 0.0])
    assert not tabular(loss_class, normalize_advantage=True, reduction="none")[1](batch)[
        "loss_objective"
    ].any()
    assert tabular(loss_class)[1](batch)["loss_objective"] != 0


@pytest.mark.parametrize(
    ("kind", "distance", "slope"), [("l2", 9, -6), ("l1", 3, -1), ("smooth_l1", 2.5, -1)]
)
def test_one_step_terms(kind, distance, slope):
    """δ = 1 + ½·6 - 1."""
    tables, loss = tabular(A2CLoss, values=(1, 6), loss_critic_type=kind)
    output = loss(steps())
    assert output["loss_objective"].item() == pytest.approx(3 * math.log(2))
    assert output["loss_critic"] == distance
    (output["loss_objective"] + output["loss_critic"]).backward()
    assert tables["critic"].v.grad.tolist() == [[slope], [0]]
    assert tables["actor"].logits.grad.tolist() == [[-1.5, 1.5], [0, 0]]


@both
def test_no_gradient_reaches_the_next_value(loss_class):
    tables, loss = tabular(loss_class)
    output = loss(batch := steps())
    sum(value for key, value in output.items() if key.startswith("loss")).backward()
    assert batch["td_error"] == 1 and tables["critic"].v.grad.tolist() == [[-2], [0]]


@both
def test_a_truncated_episode_bootstraps_and_a_terminated_one_does_not(loss_class):
    rollout = tabular(loss_class)[1].add_advantages(steps(2, terminated=[False, True], done=[True, True]))
    assert rollout["value_target"].tolist() == [[2], [1]] and rollout["advantage"].tolist() == [[1], [0]]


@both
@pytest.mark.parametrize(
    ("distribution", "policy", "action", "entropy"),
    [
        (Categorical, {"probs": [0.9, 0.1]}, 0, 0.325),
        (Normal, UNIT_NORMALS, [0.0, 0.0], 2.838),
        (IndependentNormal, UNIT_NORMALS, [0.0, 0.0], 2.838),
        (Bernoulli, {"probs": [0.9, 0.1]}, [1.0, 0.0], 0.650),
    ],
)
def test_entropy(loss_class, distribution, policy, action, entropy):
    output = tabular(loss_class, distribution, policy=policy, entropy_coeff=0.5)[1](steps(action=action))
    assert [output["entropy"].item(), -2 * output["loss_entropy"].item()] == pytest.approx(
        [entropy] * 2, abs=1e-3
    )


@both
@pytest.mark.parametrize("distribution", [IndependentNormal, TanhNormal])
def test_diagnostics_give_the_kl_from_old_to_new_and_describe_the_gaussian(loss_class, distribution):
    tables, loss = tabular(loss_class, distribution, policy={"loc": [3.0], "scale": [2.0]})
    tables["actor"].loc.data[1] = -4
    batch = steps(3, [0.0], loc=[[3.0], [-4.0], [99.0]], scale=[[1.0]] * 3, advantage=[1.0, -2.0, 99.0])
    batch.update({"observation": torch.tensor([0, 1, 0]), "value_target": torch.zeros(3)})
    batch["collector", "mask"] = torch.tensor([True, True, False])
    expected = {"kl": 0.318, "advantage_abs": 1.5, "policy_variance": 4, "policy_mean_max": 4}
    assert loss.diagnostics(batch) == pytest.approx({**expected, "policy_mean_rms": 12.5**0.5}, abs=1e-3)


@both
def test_each_term_reaches_its_own_network(loss_class):
    tables, loss = tabular(loss_class, policy={"logits": [0.0, 0.1]})
    output = loss(steps())
    expected = {"objective": {"actor.logits"}, "entropy": {"actor.logits"}, "critic": {"critic.v"}}
    assert {term: reached(output[f"loss_{term}"], tables) for term in expected} == expected


@pytest.mark.parametrize(("pessimistic", "errors"), [(True, [2.25, 4]), (False, [2.25, 2.25])])
def test_value_clipping(pessimistic, errors):
    """V has moved from 0 to 1: toward the first target, and away from the second."""
    loss = tabular(ClipPPOLoss, clip_value=0.5, pessimistic_value=pessimistic, reduction="none")[1]
    batch = steps(2, advantage=[0.0, 0.0], value_target=[2.0, -1.0], state_value=[0.0, 0.0])
    assert loss(batch)["loss_critic"].tolist() == errors


def test_padding_cannot_overflow_the_ratio():
    tables, loss = tabular(ClipPPOLoss)
    batch = steps(2, action_log_prob=[-0.7, -1e4]).set(("collector", "mask"), torch.tensor([True, False]))
    loss(batch)["loss_objective"].backward()
    assert tables["actor"].logits.grad.isfinite().all()


def networks(distribution):
    if distribution in (IndependentNormal, TanhNormal):
        head, keys = nn.Sequential(nn.Linear(3, 4), NormalParamExtractor()), ["loc", "scale"]
    else:
        head, keys = nn.Linear(3, 2), ["logits"]
    masked = ["mask"] * issubclass(distribution, MaskedCategorical)
    module = TensorDictModule(head, ["observation"], keys)
    actor = ProbabilisticActor(module, keys + masked, distribution_class=distribution, return_log_prob=True)
    return actor, ValueOperator(nn.Linear(3, 1))


def collected(actor, shape=(3, 8)):
    """A rollout of a policy near ``actor``."""
    mask = torch.stack([torch.ones(shape, dtype=torch.bool), torch.rand(shape) < 0.8], -1)
    with torch.no_grad():
        batch = actor(transitions(shape).exclude("action").set("mask", mask))
    return batch.set("action_log_prob", batch["action_log_prob"] + 0.3 * torch.randn(shape))


@given(st.integers(0, 2**16), st.floats(0, 1), st.floats(0, 1))
def test_advantages_equal_torchrls_gae(seed, gamma, lmbda):
    torch.manual_seed(seed)
    loss = ClipPPOLoss(*networks(Categorical)).make_value_estimator(gamma=gamma, lmbda=lmbda)
    rollout, keys = transitions((2, 9)), ("advantage", "value_target", "state_value")
    following, ended = rollout["next", "observation"][:, :-1], rollout["next", "done"][:, :-1]
    rollout["observation"][:, 1:] = torch.where(ended, rollout["observation"][:, 1:], following)
    expected = GAE(gamma=gamma, lmbda=lmbda, value_network=loss.critic_network, vectorized=False)(
        rollout.clone()
    )
    assert_close(dict(loss.add_advantages(rollout).select(*keys)), dict(expected.select(*keys)))


@both
@pytest.mark.parametrize(
    "distribution",
    [OneHotCategorical, MaskedCategorical, MaskedOneHotCategorical, IndependentNormal, TanhNormal],
)
def test_terms_and_gradients_equal_torchrls_own(loss_class, distribution):
    actor, critic = networks(distribution)
    settings = {"normalize_advantage": True, "clip_value": 0.1} if loss_class is ClipPPOLoss else {}
    ours, theirs = (x(actor, critic, **settings) for x in (loss_class, getattr(stock, loss_class.__name__)))
    batch = ours.value_estimator(collected(actor)).reshape(-1)
    batch["state_value"] = batch["state_value"] + 0.2 * torch.randn(24, 1)

    def terms_and_gradients(loss):
        torch.manual_seed(2)  # a squashed Gaussian's entropy is sampled
        terms = {key: value for key, value in loss(batch).items() if key.startswith("loss")}
        return terms, torch.autograd.grad(sum(terms.values()), list(ours.parameters()))

    assert_close(terms_and_gradients(ours), terms_and_gradients(theirs), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "distribution", [OneHotCategorical, MaskedCategorical, IndependentNormal, TanhNormal]
)
def test_torchrls_distributions_compile_and_follow_a_schedule(distribution, trace_only):
    def trained(compile):
        torch.manual_seed(3)
        loss = ClipPPOLoss(*networks(distribution))
        learner = Learner(loss, torch.optim.SGD(loss.parameters(), 0.1), compile=compile)
        for epsilon in (0.2, 0.2, 0.01):
            loss.clip_epsilon = epsilon
            learner.update(collected(loss.actor_network))
        assert learner.n_graphs == compile
        return snapshot(loss)

    assert_close(trained(True), trained(False))


def test_a_value_head_trains_the_trunk_that_it_shares():
    trunk = TensorDictModule(nn.Linear(3, 3), ["observation"], ["hidden"])
    logits = TensorDictModule(nn.Linear(3, 2), ["hidden"], ["logits"])
    policy = ProbabilisticActor(logits, ["logits"], distribution_class=Categorical)
    model = ActorValueOperator(trunk, policy, ValueOperator(nn.Linear(3, 1), ["hidden"]))
    batch = transitions().set("hidden", torch.zeros(6, 3))  # as the collector left it, and now stale
    head, whole = (
        A2CLoss(model.get_policy_operator(), critic)(batch)
        for critic in (model.get_value_head(), model.get_value_operator())
    )
    assert_close(dict(head), dict(whole))
    assert reached(head["loss_critic"], trunk)


def test_the_value_is_found_by_name():
    actor, table = tabular(A2CLoss)[1].actor_network, Table(v=[[1], [6]], cost=[[9], [9]])
    named = TensorDictModule(table, ["observation"], [("critic", "state_value"), "cost"])
    trunk = TensorDictModule(nn.Identity(), ["observation"], ["hidden"])
    for critic in (named, TensorDictSequential(trunk, TensorDictModule(table, ["hidden"], ["v", "_"]))):
        loss = A2CLoss(actor, critic).make_value_estimator(gamma=0.5)
        assert loss.add_advantages(steps())["advantage"] == 3
    with pytest.raises(ValueError, match="Name just one"):
        A2CLoss(actor, TensorDictModule(table, ["observation"], ["v", "cost"]))


@both
def test_bad_input_is_named(loss_class):
    actor, critic = networks(Categorical)
    for name, value in {"loss_critic_type": "l3", "entropy_coeff": -1}.items():
        with pytest.raises(ValueError, match=name):
            loss_class(actor, critic, **{name: value})
    with pytest.raises(TypeError, match="one number as entropy_coeff"):
        loss_class(actor, critic, entropy_coeff={"action": 0.1})
    with pytest.raises(TypeError, match="ProbabilisticActor"):
        loss_class(critic, critic)
    parts = partial(CompositeDistribution, distribution_map={"a": Categorical, "b": Categorical})
    with pytest.raises(TypeError, match="one action"):
        loss_class(ProbabilisticActor(actor[0], ["params"], ["a", "b"], distribution_class=parts), critic)
    with pytest.raises(TypeError, match="average_gae"):
        loss_class(actor, critic).make_value_estimator(
            GAE(gamma=1, lmbda=1, value_network=None, average_gae=True)
        )
    with pytest.raises(ValueError, match="advantage"):
        tabular(loss_class)[1](steps(2, advantage=[[1.0, 1.0]] * 2, value_target=[0.0, 0.0]))
    with pytest.raises(ValueError, match="action"):
        tabular(loss_class, IndependentNormal, policy=UNIT_NORMALS)[1](steps(2, [0.0]))
