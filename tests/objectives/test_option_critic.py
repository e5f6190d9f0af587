import math
from unittest.mock import patch

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch.testing import assert_close
from torchrl.data import Categorical
from torchrl.objectives import ValueEstimators
from torchrl.objectives.value import GAE, TD0Estimator, TD1Estimator, TDLambdaEstimator

from rl_plugins.learner import Learner
from rl_plugins.modules import OptionCriticActor, OptionCriticNetwork
from rl_plugins.objectives import OptionCriticLoss
from tests.support import Table, option_transitions, reached, tabular_steps

pytestmark = pytest.mark.filterwarnings("ignore:No target network updater")


def tabular(q=((0, 0), (1, 3)), beta=((0.5, 0.5), (0.5, 0.5)), **kwargs):
    table = Table(q=q, beta=beta, logits=[[[0.0, 0.0], [0.0, 0.0]]] * 2)
    network = TensorDictModule(table, ["observation"], ["option_value", "termination", "action_logits"])
    return table, OptionCriticLoss(network, **kwargs).make_value_estimator(gamma=0.5)


def step(state=0, option=0, previous=0, first=False, switched=False, terminated=False, truncated=False):
    return tabular_steps(
        [state],
        [0],
        [1],
        [1],
        [terminated],
        [terminated or truncated],
        option=[option],
        previous_option=[previous],
        is_init=[first],
        option_switched=[switched],
        option_epsilon=[0.5],
    )


def errors(loss, batch):
    loss(batch)
    return batch["td_error"].flatten().tolist()


@pytest.mark.parametrize(("ending", "target"), [("truncated", 2), ("terminated", 1)])
def test_target(ending, target):
    assert errors(tabular()[1], step(**{ending: True})) == [target]


def test_arrival_uses_the_target_q_and_the_online_termination():
    table, loss = tabular()
    table.q.data[1] = 100
    table.beta.data[1, 0] = 1
    assert errors(loss, step()) == [1 + 0.5 * 3]


def test_worked_terms():
    output = tabular(entropy_coeff=0.1)[1](step())
    assert output["loss_critic"].item() == 0.5 * 2**2
    assert output["loss_policy"].item() == pytest.approx(2 * math.log(2))
    assert output["loss_entropy"].item() == pytest.approx(-0.1 * math.log(2))


def test_returns_run_back_from_the_arrival_value_and_stop_at_an_episode_end():
    loss = tabular()[1]
    rollout = torch.cat([step(), step(terminated=True), step(), step(truncated=True), step(), step()])
    assert errors(loss, rollout) == [1.5, 1, 2, 2, 2, 2]
    loss.make_value_estimator(ValueEstimators.TDLambda, gamma=0.5, lmbda=0.5)
    assert errors(loss, rollout)[0] == 1 + 0.5 * (0.5 * 2 + 0.5 * 1)


@pytest.mark.parametrize(
    ("settings", "advantage"),
    [({}, 0.01), ({"state_value": "epsilon_greedy"}, 0.51), ({"deliberation_cost": 0.2}, 0.21)],
)
def test_termination_trains_the_previous_option_at_the_arrival_state(settings, advantage):
    table, loss = tabular(termination_margin=0.01, **settings)
    batch = step(state=1, option=0, previous=1)
    batch["next", "observation"][:] = 0
    loss(batch)["loss_termination"].backward()
    torch.testing.assert_close(table.beta.grad, torch.tensor([[0, 0], [0, advantage]]))


@pytest.mark.parametrize("previous", [0, -1, 99])
def test_no_termination_loss_on_a_first_step(previous):
    assert tabular()[1](step(state=1, previous=previous, first=True))["loss_termination"] == 0


def test_deliberation_cost_is_paid_at_a_switch_only():
    loss = tabular(deliberation_cost=0.25)[1]
    assert errors(loss, step(switched=True)) == [1.75]
    assert errors(loss, step()) == errors(loss, step(switched=True, first=True)) == [2]


def test_each_term_reaches_its_own_head():
    table, loss = tabular(termination_margin=0.01)
    table.logits.data.normal_()
    output = loss(step(state=0, previous=1))
    heads = {"critic": "q", "policy": "logits", "entropy": "logits", "termination": "beta"}
    assert {term: reached(output[f"loss_{term}"], table) for term in heads} == {
        term: {head} for term, head in heads.items()
    }


def test_policy_and_termination_leave_the_real_critic_alone():
    network = OptionCriticNetwork(3, 2, 2)
    # With no margin, a batch whose previous options are all greedy has no termination gradient.
    batch = option_transitions().set("is_init", torch.zeros(6, 1, dtype=torch.bool))
    output = OptionCriticLoss(network, termination_margin=0.01)(batch)
    for term, parts in (
        ("policy", {"actor"}),
        ("termination", {"actor"}),
        ("critic", {"critic", "log_gain"}),
    ):
        assert {name.split(".")[1] for name in reached(output[f"loss_{term}"], network)} == parts


def test_a_second_rollout_trains_too():
    table, loss = tabular()
    learner = Learner(loss, torch.optim.SGD(loss.parameters(), 0.5))
    values = []
    for _ in range(2):
        learner.update(step(first=True))
        values.append(table.q[0, 0].item())
    assert values == [1, 1.5]


@pytest.mark.parametrize("settings", [{"state_value": "mean"}, {"deliberation_cost": -1}])
def test_bad_settings_are_named(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        tabular(**settings)


def test_returns_do_not_cross_between_the_trajectories_of_a_flattened_batch():
    loss = tabular(q=((0, 0), (0, 0)))[1]
    rollout = torch.cat([step()] * 4).set(("collector", "traj_ids"), torch.tensor([0, 0, 1, 1]))
    assert errors(loss, rollout) == [1.5, 1, 1.5, 1]
    assert errors(loss, torch.cat([step(), step(), step(first=True), step()])) == [1.5, 1, 1.5, 1]


@pytest.mark.parametrize(
    ("name", "stock", "rates", "first"),
    [
        ("TD0", TD0Estimator, {}, 2),
        ("TD1", TD1Estimator, {}, 1.5),
        ("TDLambda", TDLambdaEstimator, {"lmbda": 0.5}, 1.75),
        ("GAE", GAE, {"lmbda": 0.5}, 1.75),
    ],
)
def test_the_value_estimator_gives_the_returns(name, stock, rates, first):
    class Doubling(stock):
        def value_estimate(self, *args, **kwargs):
            return 2 * super().value_estimate(*args, **kwargs)

    loss, rollout = tabular()[1], torch.cat([step(), step(terminated=True), step(truncated=True), step()])
    estimator = loss.make_value_estimator(ValueEstimators[name], gamma=0.5, **rates).value_estimator
    with patch.object(estimator, "value_estimate", wraps=estimator.value_estimate) as called:
        assert errors(loss, rollout) == [first, 1, 2, 2]
    assert called.call_count == 1 and isinstance(estimator, stock)
    loss.make_value_estimator(Doubling, gamma=0.5, **rates)
    assert errors(loss, rollout) == pytest.approx([2 * first, 2, 4, 4])

    loss, batch = OptionCriticLoss(OptionCriticNetwork(3, 2, 2)), option_transitions((7, 3))
    batch.refine_names("time", None)
    ours = errors(loss.make_value_estimator(ValueEstimators[name], gamma=0.9, **rates), batch)
    loss.make_value_estimator(stock(gamma=0.9, value_network=loss.network, **rates))
    assert errors(loss, batch) == pytest.approx(ours, abs=1e-5)


def test_the_actor_finds_heads_by_name():
    """Option 1 is the best, and option 0 never ends."""
    table = Table(logits=[[[9, 0], [0, 9]]], beta=[[0, 1]], q=[[2, 3]])
    state = TensorDict(observation=0, previous_option=0, is_init=[False])
    for names, renamed in (
        (["action_logits", "termination", "option_value"], None),
        (["action_logits", ("heads", "termination"), "q"], {"option_value": "q"}),
    ):
        network = TensorDictModule(table, ["observation"], names)
        actor = OptionCriticActor(network, Categorical(2), eps_init=0.0, head_keys=renamed)
        assert [actor(state.set("is_init", [first]))["option"] for first in (False, True)] == [0, 1]
    with pytest.raises(TypeError, match="needs one 'option_value'"):
        OptionCriticActor(network, Categorical(2))
    with pytest.raises(ValueError, match="head_keys takes"):
        OptionCriticActor(network, Categorical(2), head_keys={"value": "q"})


def test_what_torchrl_asks_of_a_loss():
    """A state dict, nested keys, a call without a TensorDict, reductions and priority weights."""
    batch, weight = option_transitions(), torch.rand(6)
    loss = OptionCriticLoss(OptionCriticNetwork(3, 2, 2), reduction="none")
    each = loss(batch.clone())
    arguments = {key if isinstance(key, str) else "_".join(key): batch[key] for key in loss.in_keys}
    assert_close(loss(**arguments), tuple(each[key] for key in loss.out_keys))
    nested = OptionCriticLoss(OptionCriticNetwork(3, 2, 2, in_key=("group", "observation")), reduction="sum")
    nested.load_state_dict(loss.state_dict())
    nested.set_group("group")
    moved = {"group": batch.exclude("next"), "next": {"group": batch["next"]}, "is_init": batch["is_init"]}
    for key, total in nested(TensorDict({**moved, "priority_weight": weight}, [6])).items():
        assert_close(total, (each[key] * weight).sum() if key.startswith("loss") else each[key])
