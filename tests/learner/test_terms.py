"""Choosing and weighting a loss's terms, and the settings that a learner takes."""

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close
from torchrl.envs import GymEnv
from torchrl.modules import MLP, ValueOperator
from torchrl.objectives import CQLLoss, LossModule

from rl_plugins.builders import build_sac
from rl_plugins.learner import Learner, NonFiniteError
from tests.learner.test_learner import linear_learner, pull

pytestmark = pytest.mark.filterwarnings("ignore:No target network updater")
MODES = pytest.mark.parametrize("compile", [False, "trace", True])


class Separate(LossModule):
    """Each output is its own parameter times one entry of the batch's ``x``."""

    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(()) for _ in range(3))

    def forward(self, tensordict):
        a, b, c = (weight * x for weight, x in zip(self.weights, tensordict["x"].unbind(), strict=True))
        return TensorDict(loss_a=a, loss_b=b, bonus=c, note=a.detach())

    def moved(self):
        return [-weight.item() for weight in self.weights]


@MODES
def test_terms_are_weighted_left_out_and_brought_in(compile, trace_only):
    weights = {"loss_a": np.float32(0.5), "loss_b": 0, "bonus": -2}
    learner = linear_learner(Separate(), loss_weights=weights, compile=compile)
    for _ in range(4):
        result = learner.update(pull(1.0, torch.nan, 1.0))  # a term that is left out can do no harm
    assert learner.loss.moved() == [2, 0, -8] and learner.n_graphs == bool(compile)
    assert result.loss == 0.5 * -1.5 - 2 * 6 and result.outputs["bonus"] == 6
    with pytest.raises(NonFiniteError, match=r"in \['bonus'\]"):
        learner.update(pull(1.0, torch.nan, torch.inf))


@MODES
def test_a_term_can_train_at_every_other_update_with_its_optimizer_state_at_rest(compile, trace_only):
    loss = Separate()
    learner = Learner(loss, torch.optim.Adam(loss.parameters(), 1.0), compile=compile)
    for step in range(12):
        learner.set_loss_weights({"loss_b": step % 2})
        learner.update(pull(1.0, 1.0, 1.0))
    assert loss.moved() == pytest.approx([12, 6, 0]) and learner.n_graphs == 2 * bool(compile)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"loss_c": 1}, r"names \['loss_c'\], but the loss returned \['bonus', 'loss_a'"),
        ({"loss_a": 0, "loss_b": 0}, "other than 0"),
        ({"note": 1}, "'note', which has no gradient"),
        ({"loss_a": np.nan}, "finite numbers"),
        (["loss_a"], "must map"),
    ],
)
def test_bad_weights_are_named(weights, message):
    with pytest.raises(ValueError, match=message):
        linear_learner(Separate(), loss_weights=weights).update(pull(1.0, 1.0, 1.0))


@pytest.mark.parametrize(
    ("weights", "term"), [(None, "loss_actor"), ({"loss_actor": 0, "loss_actor_bc": 1}, "loss_actor_bc")]
)
def test_cql_trains_its_actor_on_one_of_its_two_losses(weights, term):
    env = GymEnv("Pendulum-v1")
    actor = build_sac(env, hidden=[4])[0]
    critic = ValueOperator(MLP(4, 1, num_cells=[4]), ["observation", "action"])
    loss, batch = CQLLoss(actor, critic, action_spec=env.action_spec), env.rollout(4)
    parameters = list(loss.actor_network_params.values(True, True))
    with torch.random.fork_rng():
        expected = torch.autograd.grad(loss(batch.clone())[term], parameters)
    linear_learner(loss, loss_weights=weights).update(batch)
    assert_close([parameter.grad for parameter in parameters], list(expected))


@MODES
def test_a_scheduler_that_needs_a_metric_is_refused_and_works_beside_the_learner(compile, trace_only):
    learner = linear_learner(Separate(), compile=compile)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(learner.optimizer, factor=0.5, patience=0)
    with pytest.raises(ValueError, match="ReduceLROnPlateau needs a metric"):
        Learner(learner.loss, learner.optimizer, scheduler=plateau)
    for _ in range(4):
        learner.update(pull(1.0, 1.0, 1.0))
        plateau.step(1.0)
    assert learner.loss.moved()[0] == 1 + 1 + 0.5 + 0.25


def test_a_graph_follows_an_optimizer_setting_that_is_a_numpy_scalar(trace_only):
    learner = linear_learner(Separate(), compile=True, max_grad_value=np.float32(1))
    for decay in (0.5, 0.5, 0.5, 1.0):
        learner.optimizer.param_groups[0]["weight_decay"] = np.float32(decay)
        learner.update(pull(2.0, 2.0, 2.0))
    assert learner.loss.moved()[0] == 1 and learner.n_graphs == 1
