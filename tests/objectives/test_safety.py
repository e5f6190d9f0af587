"""The worst margin to come."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict.nn import TensorDictModule
from torch.testing import assert_close
from torchrl.objectives import ValueEstimators

from rl_plugins.functional import safety_target
from rl_plugins.learner import Learner, TargetUpdate
from rl_plugins.objectives import SafetyLoss
from tests.support import Table, reached, tabular_steps

pytestmark = pytest.mark.filterwarnings("ignore:No target network updater")


def tabular_loss(values, **kwargs):
    network = TensorDictModule(Table(values=values), ["observation"], ["safety_value"])
    return SafetyLoss(network, **kwargs).make_value_estimator(gamma=0.9)


def steps(state, action, margin, following, caps=None, **kwargs):
    batch = tabular_steps(state, action, margin, following, **kwargs)
    batch["next", "action_margins"] = torch.tensor(caps or [[9.0, 9.0]] * len(state))
    return batch.rename_key_(("next", "reward"), ("next", "margin"))


def test_targets_by_worked_numbers():
    margin, following = torch.tensor([1.0, 1, -1, 1]), torch.tensor([-1.0, 2, 3, -5])
    found = safety_target(margin, following, torch.tensor([False, False, False, True]), 0.9)
    assert_close(found, torch.tensor([-0.8, 1, -1, 1]))


@given(st.floats(-5, 5), st.floats(-5, 5), st.floats(0, 1))
def test_a_target_lies_between_the_margin_and_the_worst(margin, following, discount):
    found = safety_target(torch.tensor(margin), torch.tensor(following), torch.tensor(False), discount)
    assert min(margin, following) - 1e-5 <= found <= margin + 1e-5


@pytest.mark.parametrize(
    ("change", "target"),
    [
        ({}, 0.1 + 0.9 * 0.4),  # the best action, by its least member
        ({"caps": [[9.0, 0.1]]}, 0.1 + 0.9 * 0.2),
        ({"terminated": [True]}, 1.0),
        ({"done": [True]}, 0.1 + 0.9 * 0.4),
        ({"safety_discount": [0.5]}, 0.5 + 0.5 * 0.4),
        ({"mask": [[True, False]]}, 0.1 + 0.9 * 0.2),
    ],
    ids=str,
)
def test_the_loss_by_worked_numbers(change, target):
    loss = tabular_loss([[[0, 0], [0, 0]], [[0.2, 0.9], [0.8, 0.4]]], loss_function="l2")
    batch = steps([0], [0], [1.0], [1], **{name: x for name, x in change.items() if name != "mask"})
    if "mask" in change:
        batch["next", "action_mask"] = torch.tensor(change["mask"])
    value = loss(batch)["loss"]
    assert batch["td_error"].item() == pytest.approx(target)
    assert len(reached(value, loss)) == 1
    value.backward()
    (table,) = (x for x in loss.parameters() if x.requires_grad)
    assert table.grad.nonzero().tolist() == [[0, 0, 0], [0, 1, 0]]


@pytest.mark.parametrize(("has_way_off", "start"), [(False, -0.62), (True, 1.0)])
def test_a_chain_into_a_violation_is_unsafe_from_its_start_unless_it_has_a_way_off(has_way_off, start):
    off = 3 if has_way_off else 2
    batch = steps(
        [0, 0, 1, 1, 2, 2, 3, 3],
        [0, 1] * 4,
        [1, 1, 1, 1, -1, -1, 1, 1],
        [1, 1, 2, off, 2, 2, 3, 3],
        terminated=[False] * 4 + [True] * 4,
    )
    loss = tabular_loss([[[0, 0]]] * 4, loss_function="l2")
    learner = Learner(loss, torch.optim.SGD(loss.parameters(), 3.0), target_updater=TargetUpdate(loss, tau=1))
    for _ in range(30):
        learner.update(batch)
    (table,) = (x for x in loss.parameters() if x.requires_grad)
    assert table[0, 0].tolist() == pytest.approx([start] * 2, abs=1e-3)


def test_sums_of_steps_are_refused():
    loss = tabular_loss([[[0, 0]]])
    with pytest.raises(NotImplementedError, match="TD0"):
        loss.make_value_estimator(ValueEstimators.TDLambda)
    with pytest.raises(ValueError, match="single steps"):
        loss(steps([0], [0], [1.0], [0], gamma=[0.81], steps_to_next_obs=[2]))
