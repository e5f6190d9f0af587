from functools import partial

import pytest
import torch
from tensordict.nn import TensorDictModule
from torch.distributions import Normal, kl_divergence
from torch.testing import assert_close
from torchrl import objectives as stock
from torchrl.modules import MLP, QValueActor

from rl_plugins.learner import Learner, TargetUpdate
from rl_plugins.modules import (
    ContextFeatures,
    DeterministicContextEncoder,
    GaussianContextEncoder,
    RecurrentContextEncoder,
)
from rl_plugins.objectives import DiscreteSACLoss, DQNLoss, PEARLLoss, SACLoss
from tests.meta_support import continuous_transitions, discrete_sac_networks, sac_networks
from tests.support import reached, snapshot, transitions

pytestmark = pytest.mark.filterwarnings("ignore:No target network updater")
STATE = ["observation", "task_latent"]
BASES = {
    "sac": lambda **kwargs: SACLoss(
        *sac_networks(latent=2), num_qvalue_nets=None, target_entropy=-2, **kwargs
    ),
    "discrete": lambda: DiscreteSACLoss(
        *discrete_sac_networks(latent=2), num_qvalue_nets=None, num_actions=2
    ),
    "dqn": lambda: DQNLoss(
        TensorDictModule(MLP(5, 2, num_cells=[8]), STATE, ["action_value"]), double_dqn=True
    ),
    "stock sac": lambda: stock.SACLoss(*sac_networks(latent=2, stacked=False), target_entropy=-2.0),
    "stock discrete": lambda: stock.DiscreteSACLoss(
        *discrete_sac_networks(latent=2, stacked=False), action_space="categorical", num_actions=2
    ),
    "stock dqn": lambda: stock.DQNLoss(
        QValueActor(MLP(5, 2, num_cells=[8]), in_keys=STATE, action_space="categorical"),
        action_space="categorical",
    ),
}
EVERY_BASE = pytest.mark.parametrize("base", BASES)


def pearl(base="sac", encoder=GaussianContextEncoder, kl_coeff=0.1, **kwargs):
    torch.manual_seed(1)
    features = ContextFeatures(n_actions=None if base.endswith("sac") else 2)
    return PEARLLoss(BASES[base](**kwargs), encoder(6, 2, [8], features=features), kl_coeff=kl_coeff)


def task_batch(base="sac"):
    steps = continuous_transitions if base.endswith("sac") else transitions
    batch = steps((3, 4))
    batch.batch_size = [3]
    return batch.set("context", steps((3, 5)))


def call(loss, batch):
    torch.manual_seed(7)
    return dict(loss(batch.clone()))


@EVERY_BASE
def test_the_encoder_learns_from_the_critic_and_the_kl_alone(base):
    loss = pearl(base)
    encoder = {name for name, _ in loss.named_parameters() if name.startswith("encoder")}
    for name, term in call(loss, task_batch(base)).items():
        assert term.requires_grad == name.startswith("loss")
        if name == "loss_kl":
            assert reached(term, loss) == encoder
        elif name.startswith("loss"):
            assert reached(term, loss) & encoder == (encoder if name in ("loss", "loss_qvalue") else set())


@pytest.mark.parametrize(
    "encoder", [GaussianContextEncoder, DeterministicContextEncoder, RecurrentContextEncoder]
)
def test_without_the_kl_the_encoder_still_moves(encoder):
    loss = pearl(encoder=encoder, kl_coeff=0.0)
    before = snapshot(loss.encoder)
    Learner(loss, torch.optim.SGD(loss.parameters(), 0.1)).update(task_batch())
    assert all(not torch.equal(x, before[name]) for name, x in snapshot(loss.encoder).items())


def test_the_kl_is_summed_over_tasks_and_logs_cover_all_of_them():
    loss, batch = pearl(kl_coeff=0.3), task_batch()
    mean, variance = loss.encoder(batch["context"])
    kl = kl_divergence(Normal(mean, variance.sqrt()), Normal(0.0, 1.0))
    expected = {
        "loss_kl": 0.3 * kl.sum(),
        "kl": kl.sum() / 3,
        "latent_abs_mean": mean.abs().mean(),
        "latent_variance": variance.mean(),
    }
    output = call(loss, batch)
    assert_close({name: output[name] for name in expected}, expected)
    assert call(pearl(encoder=DeterministicContextEncoder), batch)["loss_kl"] == 0


def test_the_critics_term_and_its_gradient_equal_a_plain_implementation(monkeypatch):
    """One z per task; the target sees sg(z), and its action is drawn at s'."""
    monkeypatch.setattr(torch, "randn_like", partial(torch.full_like, fill_value=0.3))
    loss, batch = pearl(alpha_init=0.2, reward_scale=3.0).make_value_estimator(gamma=0.9), task_batch()
    actor, critics = loss.loss.actor_network[0].module, loss.loss.qvalue_network.module
    mean, variance = loss.encoder(batch["context"])
    total = 0
    for task, z in zip(batch.unbind(0), mean + 0.3 * variance.sqrt(), strict=True):
        z, following = z.expand(4, 2), task["next"]
        with torch.no_grad():
            policy = Normal(*actor(following["observation"], z))
            u = policy.loc + 0.3 * policy.scale
            log_prob = (policy.log_prob(u) - (1 - u.tanh() ** 2).log()).sum(-1, keepdim=True)
            value = critics(following["observation"], z, u.tanh()).amin(1) - 0.2 * log_prob
            target = 3 * following["reward"] + 0.9 * ~following["terminated"] * value
        total += (critics(task["observation"], z, task["action"]).squeeze(-1) - target).square().sum() / 12
    found = loss(batch)["loss_qvalue"]
    assert_close(found, total)
    assert_close(*(torch.autograd.grad(x, list(loss.encoder.parameters())) for x in (found, total)))


def test_order_and_padding_of_the_context_change_nothing():
    loss, batch = pearl(), task_batch()
    expected = call(loss, batch)
    padding = continuous_transitions((3, 2)).apply(lambda x: x * torch.nan if x.is_floating_point() else x)
    order = torch.randperm(7)
    batch["context"] = torch.cat([batch["context"], padding], 1)[:, order]
    batch["context_mask"] = (order < 5).expand(3, 7)
    found = call(loss, batch)
    assert_close(found, expected)
    assert all(
        x.isfinite().all() for x in torch.autograd.grad(found["loss_kl"], list(loss.encoder.parameters()))
    )


@EVERY_BASE
def test_declared_keys_dispatch_and_priorities(base):
    loss, batch = pearl(base), task_batch(base)
    expected = call(loss, batch)
    assert set(expected) == set(loss.out_keys)
    assert_close(call(loss, batch.select(*loss.in_keys)), expected)
    torch.manual_seed(7)
    found = loss(**{key if isinstance(key, str) else "_".join(key): batch[key] for key in loss.in_keys})
    assert_close(found, tuple(expected[key] for key in loss.out_keys))
    keys = set(batch.keys(True, True))
    loss(batch)
    assert set(batch.keys(True, True)) - keys == {"td_error"} and batch["td_error"].shape[:2] == (3, 4)


def test_set_keys_reaches_the_wrapped_loss_but_not_the_context():
    loss, batch = pearl(), task_batch()
    expected = call(loss, batch)
    loss.set_keys(reward="dense", context=("a", "c"), priority=("a", "p"))
    batch.rename_key_(("next", "reward"), ("next", "dense")).rename_key_("context", ("a", "c"))
    assert_close(call(loss, batch), expected)
    loss(batch)
    assert batch["a", "p"].shape == (3, 4, 1)
    with pytest.raises(ValueError, match="not an accepted"):
        loss.set_keys(nonsense="x")


def test_reductions_masks_and_weights_are_the_wrapped_losss():
    batch, valid, weight = task_batch(), torch.rand(3, 4) < 0.7, torch.rand(3, 4)
    each = call(pearl(reduction="none"), batch)
    loss = pearl()
    loss.loss_mask_key = "valid"
    found = call(loss, batch.update({"valid": valid, "priority_weight": weight}))
    assert_close(found["loss_qvalue"], (each["loss_qvalue"] * weight)[valid].mean())
    assert each["loss_kl"].shape == (3,)


def test_float64():
    actor, critic = (network.double() for network in sac_networks(latent=2))
    inner = SACLoss(actor, critic, num_qvalue_nets=None, target_entropy=-2)
    batch = task_batch().apply(lambda x: x.double() if x.is_floating_point() else x)
    output = PEARLLoss(inner, GaussianContextEncoder(6, 2, [8]).double())(batch)
    assert {value.dtype for value in output.values()} == {torch.float64}


@EVERY_BASE
def test_stock_updaters_and_state_dicts(base):
    loss, batch = pearl(base), task_batch(base)
    updater, before = stock.SoftUpdate(loss, tau=0.5), snapshot(loss.loss)
    Learner(loss, torch.optim.SGD(loss.parameters(), 0.1)).update(batch)
    updater.step()
    after = snapshot(loss.loss)
    targets = [name for name in after if name.startswith("target_") and "_params" in name]
    assert targets
    for name in targets:
        assert_close(after[name], before[name].lerp(after[name.removeprefix("target_")], 0.5))
    fresh = pearl(base)
    fresh.load_state_dict(loss.state_dict())
    assert_close(call(fresh, batch), call(loss, batch))


@pytest.mark.parametrize(
    ("base", "encoder"),
    [
        ("sac", RecurrentContextEncoder),
        ("discrete", DeterministicContextEncoder),
        ("dqn", GaussianContextEncoder),
    ],
)
def test_compiled_updates_equal_eager_ones(base, encoder, trace_only):
    def trained(compile):
        loss = pearl(base, encoder)
        optimizer = torch.optim.Adam(loss.parameters(), 0.01, eps=1e-4)
        learner = Learner(loss, optimizer, target_updater=TargetUpdate(loss, tau=0.5), compile=compile)
        for step in range(4):
            loss.kl_coeff = 0.1 * step
            learner.update(task_batch(base).set("context_mask", torch.rand(3, 5) < 0.7))
        assert learner.n_graphs == compile
        return snapshot(loss)

    assert_close(trained(True), trained(False), atol=1e-5, rtol=1e-4)


def test_dynamo_traces_one_graph():
    loss, batch = pearl(), task_batch()
    torch.compiler.reset()  # earlier tests may have used up the recompiles of a hook that all losses share
    assert_close(call(torch.compile(loss, fullgraph=True, backend="eager"), batch), call(loss, batch))


def test_bad_input_is_named():
    loss, batch = pearl(), task_batch()
    with pytest.raises(KeyError, match="context"):
        loss(batch.exclude("context"))
    with pytest.raises(ValueError, match=r"\(3, 5, 7\).*takes.*6"):
        loss(batch.clone().set(("context", "observation"), torch.zeros(3, 5, 4)))
    with pytest.raises(ValueError, match="priority_weight"):
        loss(batch.clone().set("priority_weight", torch.ones(3, 1)))
    with pytest.raises(ValueError, match="task_latent"):
        PEARLLoss(SACLoss(*sac_networks(), num_qvalue_nets=None, fixed_alpha=True), loss.encoder)(batch)
    with pytest.raises(TypeError, match="wraps"):
        PEARLLoss(loss, loss.encoder)
    with pytest.raises(NotImplementedError, match="TD0"):
        loss.make_value_estimator(stock.ValueEstimators.TDLambda)
