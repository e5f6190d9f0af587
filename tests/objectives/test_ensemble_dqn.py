import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torch.testing import assert_close

from rl_plugins.functional import bounded_rewards
from rl_plugins.learner import Learner, TargetUpdate
from rl_plugins.modules import CandidateScorer, EnsembleQNetwork
from rl_plugins.objectives import DQNLoss, EnsembleDQNLoss
from tests.support import Table, ensemble_transitions, reached, snapshot, tabular_steps, transitions

pytestmark = pytest.mark.filterwarnings("ignore:No target network updater")


def member_as_mlp(ensemble, member):
    layers = []
    for layer in list(ensemble.network)[::2]:
        linear = nn.Linear(*layer.weight.shape[1:])
        linear.load_state_dict({"weight": layer.weight[member].T, "bias": layer.bias[member, 0]})
        layers += [linear, nn.ReLU()]
    return nn.Sequential(*layers[:-1])


@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize("n_members", [1, 3])
def test_each_member_trains_and_is_clipped_like_its_own_dqn(n_members, double):
    ensemble = EnsembleQNetwork(3, 2, n_members, hidden=[8], prior_scale=0)
    singles = [member_as_mlp(ensemble, member) for member in range(n_members)]
    losses = [EnsembleDQNLoss(ensemble, double_dqn=double), *(DQNLoss(x, double_dqn=double) for x in singles)]
    learners = [
        Learner(
            x,
            torch.optim.SGD(x.parameters(), 0.5),
            max_grad_norm=0.3,
            target_updater=TargetUpdate(x, interval=3),
        )
        for x in losses
    ]
    for _ in range(5):
        batch = transitions().set("bootstrap_mask", torch.ones(6, n_members, dtype=torch.bool))
        whole, *parts = (learner.update(batch) for learner in learners)
        assert whole.loss == pytest.approx(sum(part.loss for part in parts), rel=1e-4)
        assert_close(whole.priority, torch.stack([part.priority for part in parts]).mean(0))
    x = torch.randn(4, 3)
    assert_close(ensemble(x), torch.stack([single(x) for single in singles], -2))


def test_a_masked_member_gets_no_gradient():
    ensemble, batch = EnsembleQNetwork(3, 2, 3), ensemble_transitions()
    batch["bootstrap_mask"] = torch.tensor([True, False, True]).expand(6, 3)
    EnsembleDQNLoss(ensemble)(batch)["loss"].backward()
    for parameter in ensemble.network.parameters():
        assert parameter.grad.flatten(1).any(1).tolist() == [True, False, True]


def test_a_batch_without_masks_names_the_transform_that_adds_them():
    batch = ensemble_transitions().exclude("bootstrap_mask")
    with pytest.raises(KeyError, match="BootstrapMask transform"):
        EnsembleDQNLoss(EnsembleQNetwork(3, 2, 3))(batch)


def test_the_acting_network_trains_and_priors_never_move():
    ensemble = EnsembleQNetwork(
        4, 2, 3, make_encoder=lambda: nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
    )
    before, loss = snapshot(ensemble.train()), EnsembleDQNLoss(ensemble)
    optimizer = torch.optim.AdamW(loss.parameters(), 0.1)
    learner = Learner(loss, optimizer, max_grad_norm=1, target_updater=TargetUpdate(loss, tau=0.3))
    for _ in range(3):
        learner.update(ensemble_transitions())
    assert all(
        torch.equal(x, before[name]) == name.startswith("prior") for name, x in snapshot(ensemble).items()
    )


def test_noise_scales_get_a_gradient():
    ensemble = EnsembleQNetwork(3, 2, 3, noisy=True)
    assert "network.0.weight_sigma" in reached(
        EnsembleDQNLoss(ensemble)(ensemble_transitions())["loss"], ensemble
    )


@pytest.mark.parametrize(("terminated", "expected"), [(False, [1, 2, 3]), (True, [0.5, 1, 1.5])])
def test_reward_bounds_converge_on_one_looping_state(terminated, expected):
    table, one = Table(q=[[[0.0], [0.0], [0.0]]]), torch.ones(1)
    loss = EnsembleDQNLoss(table, bootstrap=False).make_value_estimator(gamma=0.5)
    learner = Learner(loss, torch.optim.SGD(loss.parameters(), 0.5), target_updater=TargetUpdate(loss))
    rewards = bounded_rewards(one, 0.25 * one, 2.0, one, one.bool())
    for _ in range(25):
        learner.update(tabular_steps([0], [0], rewards.tolist(), [0], [terminated]))
    assert table.q.flatten().tolist() == pytest.approx(expected, abs=1e-5)


def test_padded_candidates_reach_neither_target_nor_gradient():
    scorer = CandidateScorer(EnsembleQNetwork(2, 1, 3))
    network = TensorDictModule(scorer, ["candidates", "valid"], ["action_value"])
    loss = EnsembleDQNLoss(network, action_mask_key="valid")

    def outcome(padding):
        torch.manual_seed(2)
        batch = ensemble_transitions()
        for group in (batch, batch["next"]):
            group["candidates"] = torch.cat([torch.randn(6, 2, 2), torch.full((6, padding, 2), torch.nan)], 1)
            group["valid"] = (torch.arange(2 + padding) < 2).expand(6, -1)
        value = loss(batch)["loss"]
        return value, torch.autograd.grad(value, list(scorer.scorer.network.parameters()))

    assert_close(outcome(padding=4), outcome(padding=0))


def test_a_network_without_heads_is_rejected():
    with pytest.raises(ValueError, match="heads"):
        EnsembleDQNLoss(nn.Linear(3, 2))(ensemble_transitions())
