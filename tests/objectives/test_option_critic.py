import math

import pytest
import torch
from tensordict.nn import TensorDictModule
from torchrl.objectives import ValueEstimators

from rl_plugins.learner import Learner
from rl_plugins.modules import OptionCriticNetwork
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
