import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict.nn import TensorDictModule
from torch.distributions import Categorical
from torch.testing import assert_close
from torchrl.modules import IndependentNormal, ProbabilisticActor, ValueOperator

from rl_plugins.modules import OptionCriticNetwork
from rl_plugins.objectives import ClipPPOLoss, OptionCriticLoss, ProximalOptionCriticLoss
from tests.objectives.test_option_critic import step
from tests.support import Table, option_transitions, reached, scored

pytestmark = pytest.mark.filterwarnings("ignore:No target network updater")


def gaussian(loss_class=ProximalOptionCriticLoss, **kwargs):
    """Option 0 is two unit normals."""
    table = Table(
        q=[[0, 0], [1, 3]],
        beta=[[0.5, 0.5]] * 2,
        loc=[[[0, 0], [5, 5]]] * 2,
        scale=[[[1, 1], [3, 3]]] * 2,
    )
    network = TensorDictModule(table, ["observation"], ["option_value", "termination", "loc", "scale"])
    return table, loss_class(network, **kwargs).make_value_estimator(gamma=0.5)


def drawn(action=(0.0, 0.0), **kwargs):
    return step(**kwargs).set("action", torch.tensor([action]))


class Pick(torch.nn.Module):
    """Some outputs of a network with one option, as PPO wants them."""

    def __init__(self, heads, actor):
        super().__init__()
        self.heads, self.actor = heads, actor

    def forward(self, observation):
        values, _, *policy = self.heads(observation)
        return tuple(part.squeeze(-2) for part in policy) if self.actor else values


@given(st.integers(0, 2**16), st.booleans(), st.booleans(), st.sampled_from([None, 0.1]))
def test_one_option_is_ppo(seed, continuous, ahead, clip_value):
    torch.manual_seed(seed)
    network = OptionCriticNetwork(3, 2, 1, hidden=[8], continuous=continuous)
    for parameter in network.module.actor.parameters():
        parameter.data.normal_(0, 0.2)
    keys, distribution = (["loc", "scale"], IndependentNormal) if continuous else (["logits"], Categorical)
    policy = TensorDictModule(Pick(network.module, True), ["observation"], keys)
    actor = ProbabilisticActor(policy, keys, distribution_class=distribution, return_log_prob=True)
    with torch.no_grad():
        batch = actor(scored(option_transitions((2, 7))).exclude("action")).exclude(*keys)
    batch["action_log_prob"] += 0.3 * torch.randn(2, 7)
    batch["option"] = batch["previous_option"] = torch.zeros(2, 7, dtype=torch.long)

    def outcome(loss):
        output = loss(loss.add_advantages(batch.clone()).reshape(-1)[3:] if ahead else batch)
        total = sum(value for key, value in output.items() if key.startswith("loss"))
        return (
            dict(output.select(*ppo.out_keys)),
            total,
            torch.autograd.grad(total, network.parameters()),
        )

    settings = {"normalize_advantage": True, "clip_value": clip_value}
    ppo = ClipPPOLoss(actor, ValueOperator(Pick(network.module, False)), **settings)
    assert_close(outcome(ProximalOptionCriticLoss(network, **settings)), outcome(ppo))


@pytest.mark.parametrize(
    ("settings", "target"),
    [
        ({"truncated": True}, 2),
        ({"terminated": True}, 1),
        ({"switched": True}, 1.75),
        ({"switched": True, "first": True}, 2),
    ],
)
def test_targets_bootstrap_from_the_arrival_value_and_pay_for_a_switch(settings, target):
    rollout = gaussian(deliberation_cost=0.25)[1].add_advantages(drawn(state=1, **settings))
    assert (rollout["value_target"].item(), rollout["advantage"].item()) == (target, target - 1)


def test_the_ratio_is_that_of_the_whole_action_under_the_option_that_acted():
    batch = drawn(state=1, previous=1)  # the advantage is 1
    batch["action_log_prob"] = torch.tensor([-math.log(2 * math.pi * 1.15**2)])
    output = gaussian()[1](batch)
    assert output["loss_objective"].item() == pytest.approx(-1.2)
    assert output["entropy"].item() == pytest.approx(2.838, abs=1e-3)


def test_the_old_policy_and_targets_stay_fixed_while_the_weights_move():
    table, loss = gaussian(loss_critic_type="l2")
    rollout = loss.add_advantages(drawn())
    table.scale.data[:, 0, 0], table.q.data[1] = 2, 100
    output = loss(rollout)
    assert output["loss_objective"].item() == pytest.approx(-0.5 * 2) and output["loss_critic"] == 4
    expected = {
        "kl": 0.318,
        "advantage_abs": 2,
        "policy_variance": 2.5,
        "policy_mean_rms": 0,
        "policy_mean_max": 0,
    }
    assert loss.diagnostics(rollout) == pytest.approx(expected, abs=1e-3)


def test_termination_trains_the_previous_option_with_the_deliberation_cost():
    table, loss = gaussian(termination_margin=0.01, deliberation_cost=0.2)
    loss(loss.add_advantages(drawn(state=1, option=0, previous=1)))["loss_termination"].backward()
    assert_close(table.beta.grad, torch.tensor([[0, 0], [0, 0.21]]))
    assert loss(loss.add_advantages(drawn(state=1, previous=0, first=True)))["loss_termination"] == 0


@pytest.mark.parametrize("loss_class", [OptionCriticLoss, ProximalOptionCriticLoss])
def test_each_term_reaches_its_own_head(loss_class):
    table, loss = gaussian(loss_class, termination_margin=0.01)
    output = loss(drawn((0.5, 0.5), previous=1).set("action_log_prob", torch.tensor([-2.1])))
    policy = "policy" if loss_class is OptionCriticLoss else "objective"
    heads = {"critic": {"q"}, policy: {"loc", "scale"}, "entropy": {"scale"}, "termination": {"beta"}}
    assert {term: reached(output[f"loss_{term}"], table) for term in heads} == heads


def test_plain_option_critic_scores_the_draw_and_not_the_clipped_action():
    batch = drawn((1.0, 0.0)).set("unclipped_action", torch.tensor([[2.0, 0.0]]))
    output = gaussian(OptionCriticLoss)[1](batch)
    assert output["loss_policy"].item() == pytest.approx(2 * (2 + math.log(2 * math.pi)))
