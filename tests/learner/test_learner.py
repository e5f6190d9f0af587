import copy
import warnings
from functools import partial

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torch._inductor import config as inductor_config
from torch.distributions import Categorical
from torch.testing import assert_close
from torchrl import objectives
from torchrl.data import Bounded
from torchrl.modules import MLP, ProbabilisticActor, QValueActor, TanhNormal, ValueOperator
from torchrl.objectives import HardUpdate, LossModule, SoftUpdate

from rl_plugins.learner import Learner, NonFiniteError, TargetUpdate
from rl_plugins.modules import OptionCriticNetwork
from rl_plugins.objectives import DiscreteSACLoss, DQNLoss, OptionCriticLoss
from tests.meta_support import discrete_sac_networks
from tests.support import option_transitions, snapshot, transitions

pytestmark = pytest.mark.filterwarnings("ignore:No target network updater")
ADAM = partial(torch.optim.Adam, lr=0.05, eps=1e-4)


class Linear(LossModule):
    """Its gradient is the batch's ``x``."""

    def __init__(self, function=lambda weight, x: (weight * x).sum()):
        super().__init__()
        self.weight, self.function = nn.Parameter(torch.zeros(2)), function

    def forward(self, tensordict):
        value = self.function(self.weight, tensordict["x"])
        return TensorDict(loss_a=0.25 * value, loss_b=0.75 * value, not_a_loss=100 * value)


def linear_learner(loss=None, **kwargs):
    loss = loss or Linear()
    return Learner(loss, torch.optim.SGD(loss.parameters(), 1.0), **kwargs)


def pull(*x):
    return TensorDict(x=torch.tensor(x))


def dqn_learner(compile, optimizer=ADAM, updater=None, scheduler=None):
    torch.manual_seed(1)
    network = nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.Linear(4, 2))
    loss = DQNLoss(network)
    groups = [{"params": network[2].parameters(), "lr": 0.01}, {"params": network[:2].parameters()}]
    optimizer = optimizer(groups)
    return Learner(
        loss,
        optimizer,
        max_grad_norm=1.0,
        max_grad_value=0.7,
        target_updater=(updater or partial(TargetUpdate, tau=0.5, interval=2))(loss),
        scheduler=scheduler and scheduler(optimizer),
        compile=compile,
    )


def assert_in_step(eager, compiled, n_updates=4, make_batch=transitions):
    for _ in range(n_updates):
        batch, state = make_batch(), torch.get_rng_state()
        expected = eager.update(batch.clone())
        torch.set_rng_state(state)
        assert compiled.update(batch).loss == pytest.approx(expected.loss, rel=1e-4, abs=1e-5)
    assert_close(snapshot(compiled.loss), snapshot(eager.loss), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("limits", "step"),
    [
        ({}, [3, -4]),
        ({"max_grad_norm": 1}, [0.6, -0.8]),
        ({"max_grad_value": 3.5}, [3, -3.5]),
        ({"max_grad_value": 1, "max_grad_norm": 2**-0.5}, [0.5, -0.5]),
    ],
)
def test_sums_the_loss_keys_and_clips(limits, step):
    learner = linear_learner(**limits)
    learner.loss.weight.grad = torch.ones(2)  # must not leak in
    diagnostics = learner.update(pull(3.0, -4.0)).diagnostics()
    assert (-learner.loss.weight).tolist() == pytest.approx(step, abs=1e-5)
    assert [diagnostics[f"grad_{name}"] for name in ("norm", "max", "rms")] == pytest.approx(
        [5, 4, 12.5**0.5]
    )


def test_targets_follow_at_the_interval_buffers_included():
    learner = dqn_learner(False)
    online, target = learner.loss.value_network_params, learner.loss.target_value_network_params
    weight, statistic = ("module", "2", "weight"), ("module", "1", "running_mean")
    start = target[weight].clone()
    learner.update(transitions())
    assert torch.equal(target[weight], start) and not target[statistic].any()
    learner.update(transitions())
    assert_close(target[weight], (start + online[weight]) / 2)
    assert target[statistic].any() and torch.equal(target[statistic], online[statistic])


@pytest.mark.parametrize(
    "updater", [partial(SoftUpdate, tau=0.2), partial(HardUpdate, value_network_update_interval=3)]
)
def test_stock_updaters_keep_their_own_timetable(updater):
    fused, by_hand = dqn_learner(False, updater=updater), dqn_learner(False, updater=updater)
    stock, by_hand.target_updater = by_hand.target_updater, None
    for _ in range(7):
        batch = transitions(ended=1.0)
        fused.update(batch)
        by_hand.update(batch)
        stock.step()
        weights = (x.loss.target_value_network_params["module", "2", "weight"] for x in (fused, by_hand))
        assert_close(*weights)


def test_an_unknown_updater_is_stepped_by_its_own_code():
    class Counting(SoftUpdate):
        steps = 0

        def step(self):
            self.steps += 1

    learner = dqn_learner(False, updater=partial(Counting, tau=0.5))
    learner.update(transitions())
    assert learner.target_updater.steps == 1


def test_compiled_follows_schedules_loads_and_refusals_without_recompiling(capsys):
    scheduler = partial(
        torch.optim.lr_scheduler.OneCycleLR, max_lr=[0.02, 0.1], total_steps=40
    )  # moves betas too
    eager, compiled = (dqn_learner(compile, scheduler=scheduler) for compile in (False, True))
    assert_in_step(eager, compiled)
    assert "Compiling" in capsys.readouterr().err
    saved = copy.deepcopy(eager.state_dict())
    assert_in_step(eager, compiled)

    for learner in (eager, compiled):
        learner.load_state_dict(copy.deepcopy(saved))
    assert_close(snapshot(compiled.loss), {k: x for k, x in saved["loss"].items() if torch.is_tensor(x)})
    assert_in_step(eager, compiled, 3)

    assert_refuses_nan(compiled)
    assert_in_step(eager, compiled)

    compiled.scheduler = None
    for group in compiled.optimizer.param_groups:
        group["lr"] = 0.0
    before = [parameter.clone() for parameter in compiled.loss.parameters()]
    compiled.update(transitions())
    assert_close(list(compiled.loss.parameters()), before, atol=0, rtol=0)
    assert compiled.n_graphs == 1 and "Compiling" not in capsys.readouterr().err


def assert_refuses_nan(learner):
    def state():
        saved = learner.state_dict()
        return (
            snapshot(learner.loss),
            saved["optimizer"]["state"],
            saved["target_updater"],
            saved["n_updates"],
        )

    before, batch = copy.deepcopy(state()), transitions()
    batch["observation"][0] = torch.nan
    with pytest.raises(NonFiniteError, match=r"not finite in \['loss'\]"):
        learner.update(batch)
    assert_close(state(), before, atol=0, rtol=0)
    assert "td_error" not in batch


def test_eager_refuses_a_non_finite_loss():
    learner = dqn_learner(False)
    learner.update(transitions())
    assert_refuses_nan(learner)


@pytest.mark.parametrize("compile", [False, True])
def test_a_non_finite_gradient_is_not_hidden_by_clipping(compile, trace_only):
    learner = linear_learner(Linear(lambda w, x: (w + x).sqrt().sum()), max_grad_value=1, compile=compile)
    for _ in range(2):
        learner.update(pull(9.0, 9.0))
    before = learner.loss.weight.detach().clone()
    with pytest.raises(NonFiniteError, match="gradient"):
        learner.update(TensorDict(x=-before))
    assert torch.equal(learner.loss.weight, before)


@pytest.mark.parametrize(
    "optimizer",
    [
        partial(ADAM, fused=True),
        partial(ADAM, amsgrad=True, weight_decay=0.1, foreach=True),
        partial(torch.optim.AdamW, lr=0.05, eps=1e-4),
        partial(torch.optim.SGD, lr=0.05, momentum=0.9, nesterov=True),
        partial(torch.optim.RMSprop, lr=0.01, eps=1e-4, momentum=0.5, centered=True),
        partial(torch.optim.Adagrad, lr=0.05, eps=1e-4, lr_decay=0.1),
    ],
)
def test_optimizers_trace(optimizer, trace_only):
    scheduler = partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.7)
    eager, compiled = (dqn_learner(compile, optimizer, scheduler=scheduler) for compile in (False, True))
    assert_in_step(eager, compiled, 5)
    assert compiled.n_graphs == 1


def gaussian_actor():
    module = TensorDictModule(
        nn.Sequential(nn.Linear(3, 2), NormalParamExtractor()), ["observation"], ["loc", "scale"]
    )
    return ProbabilisticActor(
        module,
        ["loc", "scale"],
        spec=Bounded(-1, 1, (1,)),
        distribution_class=TanhNormal,
        return_log_prob=True,
    )


def continuous_transitions():
    extras = {"action": torch.rand(6, 1) - 0.5, "action_log_prob": -torch.rand(6)}
    return transitions().update({**extras, "advantage": torch.randn(6, 1), "value_target": torch.randn(6, 1)})


def discrete_transitions():
    return continuous_transitions().set("action", torch.randint(2, (6,)))


def stock_learner(name, compile):
    torch.manual_seed(1)
    if name == "DQN":
        loss = objectives.DQNLoss(
            QValueActor(nn.Linear(3, 2), action_space="categorical"), action_space="categorical"
        )
    elif name == "SAC":
        loss = objectives.SACLoss(
            gaussian_actor(), ValueOperator(MLP(4, 1, num_cells=[4]), ["observation", "action"])
        )
    elif name == "TD3":
        actor = TensorDictModule(nn.Sequential(nn.Linear(3, 1), nn.Tanh()), ["observation"], ["action"])
        critic = ValueOperator(MLP(4, 1, num_cells=[4]), ["observation", "action"])
        loss = objectives.TD3Loss(actor, critic, bounds=(-1, 1))
    elif name == "PPO":
        loss = objectives.ClipPPOLoss(gaussian_actor(), ValueOperator(nn.Linear(3, 1)))
    else:
        logits = TensorDictModule(nn.Linear(3, 2), ["observation"], ["logits"])
        actor = ProbabilisticActor(logits, ["logits"], distribution_class=Categorical, return_log_prob=True)
        kind = objectives.A2CLoss if name == "discrete A2C" else objectives.ClipPPOLoss
        loss = kind(actor, ValueOperator(nn.Linear(3, 1)))
    updater = SoftUpdate(loss, tau=0.3) if name in ("DQN", "SAC", "TD3") else None
    return Learner(loss, ADAM(loss.parameters()), max_grad_norm=1, target_updater=updater, compile=compile)


@pytest.mark.parametrize("name", ["DQN", "SAC", "TD3", "PPO", "discrete PPO", "discrete A2C"])
def test_stock_losses_compile(name, request):
    if name != "SAC":
        request.getfixturevalue("trace_only")
    eager, compiled = stock_learner(name, False), stock_learner(name, True)
    assert_in_step(
        eager, compiled, 5, continuous_transitions if name in ("SAC", "TD3", "PPO") else discrete_transitions
    )
    assert compiled.n_graphs == 1


def test_changed_settings_are_never_frozen_into_the_graph(trace_only):
    def make(compile):
        torch.manual_seed(1)
        loss = OptionCriticLoss(OptionCriticNetwork(3, 2, 2, hidden=[4]))
        return Learner(loss, ADAM(loss.parameters()), compile=compile)

    learners = make(False), make(True)
    changes = [
        (lambda x: None, 1),
        (lambda x: setattr(x.loss, "entropy_coeff", 5.0), 1),
        (lambda x: setattr(x.loss, "deliberation_cost", torch.tensor(2.0)), 1),
        (lambda x: setattr(x.loss, "reduction", "sum"), 2),
        (lambda x: x.loss.make_value_estimator(gamma=0.1), 3),
        (lambda x: x.set_clipping(0.01), 4),
        (lambda x: x.optimizer.param_groups[0].update(weight_decay=0.5), 5),
    ]
    for change, n_graphs in changes:
        for learner in learners:
            change(learner)
        assert_in_step(*learners, 3, option_transitions)
        assert learners[1].n_graphs == n_graphs


def test_keys_that_shared_a_tensor_when_traced_can_differ_later(trace_only):
    def aliased():
        batch = transitions()
        return batch.set(("next", "observation"), batch["observation"])

    learners = dqn_learner(False), dqn_learner(True)
    assert_in_step(*learners, 3, aliased)
    assert_in_step(*learners)


@inductor_config.patch({"cpp.cxx": ("no-such-compiler",)})
def test_without_a_compiler_it_warns_once_and_runs_eagerly():
    eager, compiled = dqn_learner(False), dqn_learner(True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_in_step(eager, compiled)
    assert sum("C++ compiler" in str(warning.message) for warning in caught) == 1
    assert compiled.n_graphs == 0


@pytest.mark.parametrize("mode", ["trace", True])
def test_a_loss_that_cannot_be_traced_says_so_and_runs_eagerly(mode, trace_only):
    learner = linear_learner(Linear(lambda w, x: (w * x).sum() * x[0].item()), compile=mode)
    learner.update(pull(1.0, 1.0))
    with pytest.warns(UserWarning, match=r"eagerly.*\.item\(\)"):
        learner.update(pull(2.0, 1.0))
    assert learner.loss.weight.tolist() == [-5, -3]


def test_a_compiler_that_cannot_build_is_quoted_and_updates_run_eagerly(monkeypatch):
    def fail(*_):
        raise OSError("C++ compile error\n\nCommand: g++\nx.cpp:1: fatal error: Python.h: No such file")

    monkeypatch.setattr("rl_plugins.learner.graph.internals.compile_graph", fail)
    with pytest.warns(UserWarning, match=r"eagerly.*Python\.h"):
        assert_in_step(dqn_learner(False), dqn_learner(True))


@pytest.mark.parametrize("mode", ["trace", True])
def test_discrete_sacs_bounds_on_alpha_hold_in_a_graph(mode, trace_only):
    def make(compile):
        torch.manual_seed(1)
        actor, critic = discrete_sac_networks(stacked=False)
        bounds = {"min_alpha": 0.9, "max_alpha": 1.1, "target_entropy": 0.1}
        loss = DiscreteSACLoss(actor, critic, num_actions=2, **bounds)
        return Learner(loss, ADAM(loss.parameters()), target_updater=TargetUpdate(loss), compile=compile)

    eager, traced = make(False), make(mode)
    assert_in_step(eager, traced, 8)
    assert traced.n_graphs == 1 and traced.update(transitions()).outputs["alpha"] == pytest.approx(0.9)


@pytest.mark.parametrize("mode", [False, "trace", True])
def test_grad_holds_the_clipped_gradient(mode, trace_only):
    learner = linear_learner(max_grad_norm=1, compile=mode)
    for x in (1.0, 2.0, 3.0):
        learner.update(pull(x, -4.0))
    assert learner.loss.weight.grad.tolist() == pytest.approx([0.6, -0.8])


def test_bad_wiring_is_named():
    loss = DQNLoss(nn.Linear(3, 2), reduction="none")
    with pytest.raises(ValueError, match="reduction='mean'"):
        Learner(loss, ADAM(loss.parameters())).update(transitions())
    with pytest.raises(ValueError, match="none of the optimizer's parameters"):
        Learner(Linear(), ADAM(loss.parameters())).update(pull(1.0, 1.0))
    with pytest.raises(ValueError, match="different loss"):
        linear_learner(target_updater=TargetUpdate(loss))
    with pytest.raises(ValueError, match="'trace'"):
        linear_learner(compile="fast")
    with pytest.raises(ValueError, match="max_grad_norm"):
        linear_learner(max_grad_norm=0)
    with pytest.raises(ValueError, match="target_updater"):
        linear_learner().load_state_dict(dqn_learner(False).state_dict())


@pytest.mark.parametrize(
    ("before", "after"), [(1.0, 5.0), (None, 5.0), (torch.tensor(1.0), torch.tensor(5.0))]
)
def test_a_rebound_attribute_takes_effect(before, after, trace_only):
    loss = Linear(lambda w, x: (w * x).sum() * (1.0 if loss.factor is None else loss.factor))
    loss.factor = before
    learner = linear_learner(loss, compile=True)
    for loss.factor in (before, before, after, after):
        learner.update(pull(1.0, 0.0))
    assert loss.weight[0] == -12 and learner.n_graphs == 2


def test_settings_that_never_repeat_are_reported():
    learner = linear_learner(compile=True)
    with pytest.warns(UserWarning, match="keep changing"):
        for step in range(40):
            learner.set_clipping(1.0 + step)
            learner.update(pull(1.0, 0.0))


def test_the_graph_given_to_inductor_never_writes_to_its_inputs(monkeypatch):
    def checked(module, _):
        def run(*inputs):
            before = [tensor.clone() for tensor in inputs]
            outputs = module(*inputs)
            assert_close(list(inputs), before, atol=0, rtol=0)
            return outputs

        return run

    monkeypatch.setattr("rl_plugins.learner.graph.internals.compile_graph", checked)
    eager, compiled = dqn_learner(False), dqn_learner(True)
    assert_in_step(eager, compiled)
    assert compiled.n_graphs == 1


def test_a_loss_may_hold_an_expanded_constant(trace_only):
    scale = torch.tensor([2.0]).expand(2)
    learner = linear_learner(Linear(lambda w, x: (w * x * scale).sum()), compile=True)
    for _ in range(3):
        learner.update(pull(1.0, 0.0))
    assert learner.loss.weight.tolist() == [-6, 0] and learner.n_graphs == 1
