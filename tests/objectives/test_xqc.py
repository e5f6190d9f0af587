"""XQC's formulas, networks and loss, against worked numbers and torch's own layers."""

from copy import deepcopy

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.envs import BitFlippingEnv
from torch import nn
from torch.testing import assert_close
from torchrl.data import Bounded

from rl_plugins import sb3
from rl_plugins.functional import categorical_mean, categorical_projection
from rl_plugins.learner import Learner, TargetUpdate
from rl_plugins.modules import NormalizedCritics
from rl_plugins.modules.normalized import batch_statistics, normalized_parts
from rl_plugins.objectives import XQCLoss
from tests.meta_support import Sign, continuous_transitions, xqc_networks
from tests.sb3.test_contract import make
from tests.support import snapshot

pytestmark = pytest.mark.filterwarnings("ignore:No target network updater")
ATOMS = torch.linspace(-5, 5, 11)


def test_the_projection_by_hand():
    found = categorical_projection(torch.tensor([0.2, 0.5, 0.3]), torch.tensor([-7.0, 0.25, 1.0]), 1.0)
    assert_close(found, torch.tensor([0.2, 0.375, 0.425]))


@given(n_atoms=st.integers(2, 60), spread=st.floats(0, 20))
def test_the_projection_keeps_the_mass_and_the_mean_of_what_is_inside(n_atoms, spread):
    probabilities, values = torch.randn(4, n_atoms).softmax(-1), spread * torch.randn(4, n_atoms)
    projected = categorical_projection(probabilities, values, 5.0)
    assert_close(projected.sum(-1), torch.ones(4))
    expected = (probabilities * values.clamp(-5, 5)).sum(-1)
    assert_close(categorical_mean(projected.clamp_min(0).log(), 5.0), expected, atol=1e-4, rtol=0)


def stock_copy(network, member):
    """One member, as torch's layers."""
    layers = []
    for norm, weight in zip([network.input_norm, *network.norms], network.weights, strict=True):
        stock, linear = (
            nn.BatchNorm1d(weight.shape[-1], norm.epsilon),
            nn.Linear(*weight.shape[:0:-1], bias=False),
        )
        for name in ("weight", "bias", "running_mean", "running_var"):
            getattr(stock, name).data = getattr(norm, name)[member, :, 0].clone()
        linear.weight.data = weight[member].clone()
        layers += [stock, *[nn.ReLU()] * bool(layers), linear]
    linear.bias = nn.Parameter(network.bias[member, :, 0].clone())
    return nn.Sequential(*layers)


@torch.no_grad()
def shaken(network):
    for tensor in (*network.parameters(), *network.buffers()):
        tensor.add_(0.3 * torch.rand_like(tensor))
    return network


def test_running_statistics_move_only_when_asked_and_padding_counts_for_nothing():
    critics, x = NormalizedCritics(2, hidden=[4]), 3 + 2 * torch.randn(9, 2)
    padded, before = deepcopy(critics), snapshot(critics)
    critics(x)
    with batch_statistics(critics, tracks=False):
        critics(x)
    assert_close(snapshot(critics), before)
    with batch_statistics(critics, tracks=True), batch_statistics(padded, True, torch.arange(12) < 9):
        assert_close(padded(torch.cat([x, torch.full((3, 2), torch.nan)]))[:9], critics(x))
    assert_close(snapshot(padded), snapshot(critics))
    assert_close(critics.input_norm.running_mean[1, :, 0], 0.01 * x.mean(0))
    assert_close(critics.input_norm.running_var[1, :, 0], 0.99 + 0.01 * x.var(0, correction=0))


def test_renormalizing_gives_the_running_statistics_outputs_and_the_batchs_gradients():
    critics = NormalizedCritics(3, hidden=[])
    x = (0.5 + 0.7 * torch.randn(64, 3)).requires_grad_()
    expected = critics(x)
    with batch_statistics(critics, tracks=True, renormalizes=True):
        found = critics(x)
    assert_close(found, expected, atol=1e-5, rtol=1e-4)
    (gradient,) = torch.autograd.grad(found.square().sum(), x)
    assert gradient.sum(0).abs().max() < 1e-3 < gradient.abs().mean()  # batch norm ignores a common shift
    variance = critics.input_norm.running_var[0, :, 0]  # about the running mean, which was 0
    assert_close(variance, 0.99 + 0.01 * x.detach().square().mean(0))


def test_the_terms_agree_with_a_plain_implementation(monkeypatch):
    monkeypatch.setattr(torch, "randn_like", lambda like: torch.full_like(like, 0.3))
    actor, critic = map(shaken, xqc_networks())
    (policy,), (critics,) = normalized_parts(actor), normalized_parts(critic)
    loss = XQCLoss(actor, critic, alpha_init=0.2, reward_scale=0.5, target_entropy=-1.0)
    loss.make_value_estimator(gamma=0.9)
    policy, targets = stock_copy(policy, 0), [stock_copy(critics, i) for i in range(2)]
    shaken(critics)
    online = [stock_copy(critics, i) for i in range(2)]
    batch = continuous_transitions((8,))
    batch["next", "terminated"] = batch["next", "done"] = (torch.arange(8) == 2)[:, None]

    def draw(observation):
        mean, raw = policy(observation).double().chunk(2, -1)
        normal = torch.distributions.Normal(mean, (6 * raw.tanh() - 4).exp())
        u = mean + 0.3 * normal.scale
        return u.tanh().float(), (normal.log_prob(u) + 2 * u.cosh().log()).sum(-1).float()

    policy.eval()
    next_action, next_log_prob = draw(batch["next", "observation"])
    policy.train()
    action, log_prob = draw(batch["observation"])
    x = torch.cat([batch["observation"], action], -1)
    q = torch.minimum(*(network.eval()(x).softmax(-1) @ ATOMS for network in online))
    pairs = [(batch["observation"], batch["action"]), (batch["next", "observation"], next_action)]
    both = torch.cat([torch.cat(pair, -1) for pair in pairs])
    following, target = [network(both)[8:].softmax(-1).detach() for network in targets], np.zeros((8, 11))
    for i in range(8):
        for mass, atom in zip(min((p[i] for p in following), key=ATOMS.dot), ATOMS, strict=True):
            value = 0.5 * batch["next", "reward"][i] + (i != 2) * 0.9 * (atom - 0.2 * next_log_prob[i])
            target[i] += (mass * (1 - (value.clamp(-5, 5) - ATOMS).abs()).relu()).detach().numpy()
    errors = [nn.functional.cross_entropy(x.train()(both)[:8], torch.tensor(target).float()) for x in online]

    found = loss(batch)
    assert_close(found["loss_qvalue"], sum(errors), atol=1e-4, rtol=1e-4)
    assert_close(found["loss_actor"], (0.2 * log_prob - q).mean(), atol=1e-4, rtol=1e-4)
    assert float(found["loss_alpha"]) == pytest.approx(-np.log(0.2) * (log_prob.mean().item() - 1), rel=1e-4)


def test_a_terminal_target_sits_at_the_reward():
    loss, batch = XQCLoss(*xqc_networks(), target_entropy=-1.0), continuous_transitions((4,))
    batch["next", "terminated"][:], batch["next", "done"][:], batch["next", "reward"][:] = True, True, 1.25
    (critics,) = normalized_parts(loss.qvalue_network)
    critics.weights[-1].data.zero_()
    loss(batch)["loss_qvalue"].backward()  # the gradient is the prediction less the target
    assert_close(1 / 11 - critics.bias.grad[0, :, 0], 0.75 * (ATOMS == 1) + 0.25 * (ATOMS == 2))


@pytest.mark.parametrize(
    ("term", "owner"),
    [("loss_actor", "actor_network"), ("loss_qvalue", "qvalue_network"), ("loss_alpha", "log_alpha")],
)
def test_each_term_reaches_its_own_parameters(term, owner):
    loss = XQCLoss(*xqc_networks(), target_entropy=-1.0)
    loss(continuous_transitions())[term].backward()
    trained = {name: x for name, x in loss.named_parameters() if x.requires_grad}
    assert {name for name, x in trained.items() if x.grad is not None} == {
        x for x in trained if x.startswith(owner)
    }


def test_the_automatic_entropy_target_is_half_of_sacs():
    assert XQCLoss(*xqc_networks(), action_spec=Bounded(-1, 1, (2,))).target_entropy == -1


def assert_unit_norms(network):
    for weight in (weight for part in normalized_parts(network) for weight in part.weights):
        assert_close(weight.norm(dim=-1), torch.ones(weight.shape[:2]))


@pytest.mark.parametrize("compile", [False, True])
def test_weights_have_unit_norm_after_each_update(compile, trace_only):
    loss = XQCLoss(*(networks := xqc_networks()), target_entropy=-1.0)
    learner = Learner(
        loss, torch.optim.Adam(loss.parameters(), 0.1), target_updater=TargetUpdate(loss), compile=compile
    )
    for _ in range(3):
        learner.update(continuous_transitions())
    assert_unit_norms(nn.ModuleList(networks))


def test_the_actor_and_alpha_train_at_every_third_update():
    model, moved = make(sb3.XQC, policy_delay=3, policy_kwargs={"net_arch": [4]}).learn(8), []
    for _ in range(4):
        parts = (
            model.policy.actor.layers.weights[0],
            model.policy.log_alpha,
            model.policy.critic.layers.bias,
        )
        before = [x.detach().clone() for x in parts]
        model.train(1, 8)
        moved.append(
            [not torch.allclose(x, old, atol=1e-6, rtol=0) for x, old in zip(parts, before, strict=True)]
        )
    assert moved == [[True] * 3, [False, False, True], [False, False, True], [True] * 3]


def test_the_papers_size_is_a_setting_and_yields_to_the_users_numbers():
    model = sb3.XQC("MlpPolicy", "Pendulum-v1", size="paper", tau=0.1, buffer_size=10)
    assert (model.batch_size, model.gradient_steps, model.policy_delay, model.tau) == (256, 2, 3, 0.1)
    assert [x.shape[1] for x in model.policy.critic.layers.weights] == [512] * 4 + [101]


@pytest.mark.parametrize("kind", [sb3.PEARL, sb3.VariBAD])
def test_meta_rl_takes_it_as_its_base(kind):
    settings = {"base": "xqc", "policy_kwargs": {"net_arch": [8]}, "train_tasks": [-1, 1]}
    model = make(kind, Sign(), **settings).learn(40)
    assert isinstance(model.learner.loss.loss, XQCLoss) and model.learner.loss.loss.target_entropy == -0.5
    assert model.learner.loss.loss.renormalizes
    assert model._n_updates > 4 and model.policy.log_alpha.exp() < 0.02
    assert_unit_norms(model.policy.critic)
    with pytest.raises(ValueError, match="'xqc' for a Box"):
        make(kind, Sign(discrete=True), **settings)
    with pytest.raises(ValueError, match="leave reward_scale"):
        make(kind, Sign(), reward_scale=2.0, **settings)


def test_it_learns_from_a_hindsight_buffer():
    env = gym.wrappers.TimeLimit(BitFlippingEnv(2, continuous=True), 4)
    model = make(sb3.XQC, env, "MultiInputPolicy", replay_buffer_class=HerReplayBuffer, n_steps=1).learn(24)
    assert model._n_updates and model.policy.reward_units.count == 256


@pytest.mark.parametrize(
    ("limit", "given", "expected"),
    [(125, {}, 0.96), (9, {}, 0.95), (999, {}, 0.995), (9, {"gamma": 0.995}, 0.995)],
)
def test_gamma_follows_the_time_limit_unless_it_is_given(limit, given, expected):
    env = gym.make("Pendulum-v1", max_episode_steps=limit)
    model = make(sb3.XQC, env, learning_starts=130, policy_kwargs={"net_arch": [4]}, **given).learn(136)
    assert model.gamma == pytest.approx(expected) == float(model.learner.loss.value_estimator.gamma)
    assert model.replay_buffer.gamma == model.gamma and model.policy.reward_units.count > 110
