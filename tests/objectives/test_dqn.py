import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torchrl import objectives
from torchrl.modules import QValueActor

from rl_plugins.learner import Learner
from rl_plugins.modules import q_network
from rl_plugins.objectives import DQNLoss
from tests.support import Table, reached, tabular_steps, transitions

pytestmark = pytest.mark.filterwarnings("ignore:No target network updater")


def tabular(q=((0, 0), (2, 1)), **kwargs):
    table = Table(q=q)
    return table, DQNLoss(table, **kwargs).make_value_estimator(gamma=0.5)


def errors(loss, batch):
    loss(batch)
    return batch["td_error"].flatten().tolist()


def test_targets_bootstrap_unless_terminated():
    batch = tabular_steps([0] * 3, [0] * 3, [1] * 3, [1] * 3, [False, True, False], [False, True, True])
    assert errors(tabular()[1], batch) == [2, 1, 2]


def test_terminal_transitions_alone_train():
    table, loss = tabular()
    Learner(loss, torch.optim.SGD(loss.parameters(), 0.25)).update(tabular_steps([0], [1], [1], [1], [True]))
    assert table.q.tolist() == [[0, 0.5], [2, 1]]


def test_weights_give_the_mean_of_the_products():
    batch = tabular_steps([0, 0], [0, 0], [1, 3], [1, 1], [True, True], priority_weight=[1.0, 0.0])
    assert tabular(loss_function="l1")[1](batch)["loss"] == 0.5


def test_weighted_huber_and_absolute_priority():
    batch = tabular_steps([0], [0], [-2], [1], [True], priority_weight=[0.25])
    assert tabular(loss_function="smooth_l1")[1](batch)["loss"] == 0.375
    assert batch["td_error"] == 2


@pytest.mark.parametrize(("double", "target"), [(False, 2), (True, 1.5)])
def test_double_chooses_online_and_rates_with_the_target(double, target):
    table, loss = tabular(double_dqn=double)
    table.q.data[1] = torch.tensor([0.0, 9.0])
    assert errors(loss, tabular_steps([0], [0], [1], [1])) == [target]


def test_n_step_discounts():
    assert errors(tabular()[1], tabular_steps([0], [0], [1], [1], n_step_discount=[0.125])) == [1.25]


def test_action_space_is_optional_and_checked():
    assert errors(tabular(action_space="one-hot")[1], tabular_steps([0], [0], [1], [1])) == [2]
    with pytest.raises(ValueError, match="discretize"):
        tabular(action_space="binary")


def masked(mask, terminated=False):
    return tabular_steps([0], [0], [1], [1], [terminated]).set(("next", "valid"), torch.tensor([mask]))


@pytest.mark.parametrize("double", [False, True])
def test_the_target_keeps_to_valid_actions(double):
    loss = tabular(double_dqn=double, action_mask_key="valid")[1]
    assert errors(loss, masked([False, True])) == [1.5]
    assert errors(loss, masked([False, False], terminated=True)) == [1]


@pytest.mark.parametrize("compile", [False, True])
def test_no_valid_action_says_what_to_do(compile, trace_only):
    table, loss = tabular(action_mask_key="valid")
    learner = Learner(loss, torch.optim.SGD(loss.parameters(), 0.1), compile=compile)
    for _ in range(2):
        learner.update(masked([True, True]))
    before = table.q.clone()
    with pytest.raises(ValueError, match=r"no valid action.*Terminate the episode"):
        learner.update(masked([False, False]))
    assert torch.equal(table.q, before) and learner.n_graphs == compile


def test_the_mask_of_a_q_value_actor_is_used():
    actor = QValueActor(Table(q=[[0, 0], [2, 1]]), action_space="categorical", action_mask_key="valid")
    loss = DQNLoss(actor, double_dqn=True).make_value_estimator(gamma=0.5)
    assert errors(loss, masked([False, True]).set("valid", torch.tensor([[True, True]]))) == [1.5]


@pytest.mark.parametrize("double", [False, True])
def test_unweighted_it_equals_torchrl(double):
    actor, batch = QValueActor(nn.Linear(3, 2), action_space="categorical"), transitions((32,))
    ours = DQNLoss(actor, double_dqn=double)
    stock = objectives.DQNLoss(actor, double_dqn=double, action_space="categorical")
    actor[0].module.weight.data.normal_()
    assert_close(ours(batch.clone())["loss"], stock(batch)["loss"])


def test_noise_scales_get_a_gradient():
    network = q_network(3, 2, [8], dueling=True, noisy=True)
    loss = DQNLoss(network, double_dqn=True)
    assert reached(loss(transitions())["loss"], network) == {name for name, _ in network.named_parameters()}


def test_online_and_target_noise_are_fresh_and_independent():
    network, seen = q_network(3, 2, [], noisy=True), []
    network.register_forward_hook(lambda module, *_: seen.append(tuple(module[0].bias_epsilon.tolist())))
    loss = DQNLoss(network, double_dqn=True)
    for _ in range(2):
        loss(transitions())
    assert len(set(seen)) == 6


def test_targets_use_running_statistics_and_leave_them_alone():
    network = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 2))
    loss, batch = DQNLoss(network, double_dqn=True), transitions()
    loss(batch)
    assert_close(network[0].running_mean, 0.1 * batch["observation"].mean(0))
    assert not loss.target_value_network_params["module", "0", "running_mean"].any()
    assert network[0].training
