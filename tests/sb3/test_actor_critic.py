"""``PPO`` and ``A2C``, against SB3's own."""

import contextlib
import inspect
import math
from functools import partial

import numpy as np
import pytest
import stable_baselines3
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn
from torch.testing import assert_close

from rl_plugins import sb3
from tests.support import Clock, Toy, logged, snapshot, with_other_rounding

SMALL = {"PPO": {"n_steps": 8, "batch_size": 8, "n_epochs": 2}, "A2C": {"n_steps": 8}}
BOX = spaces.Box(-2, 1, (2,))
both = pytest.mark.parametrize("name", SMALL)


def make(name, action_space=None, library=sb3, policy="MlpPolicy", env=None, n_envs=2, **kwargs):
    env = make_vec_env(env or partial(Toy, action_space=action_space), n_envs)
    return getattr(library, name)(policy, env, **{"seed": 0, "device": "cpu", **SMALL[name], **kwargs})


@both
def test_the_signature_starts_with_sb3s(name):
    ours, theirs = (
        list(inspect.signature(getattr(x, name)).parameters.values()) for x in (sb3, stable_baselines3)
    )
    assert [(x.name, x.default) for x in ours[: len(theirs)]] == [(x.name, x.default) for x in theirs]


ACTIONS = {
    "discrete": (spaces.Discrete(3), {}),
    "box": (BOX, {}),
    "matrix": (spaces.Box(-1, 1, (2, 2), np.float64), {}),
    "multi-discrete": (spaces.MultiDiscrete([2, 3]), {}),
    "multi-binary": (spaces.MultiBinary(2), {}),
    "gsde": (BOX, {"use_sde": True, "sde_sample_freq": 3, "policy_kwargs": {"log_std_init": -2}}),
    "squashed": (BOX, {"use_sde": True, "policy_kwargs": {"squash_output": True, "log_std_init": -2}}),
}


@pytest.mark.parametrize("actions", ACTIONS)
@pytest.mark.parametrize(
    ("name", "settings"),
    [("PPO", {"batch_size": 16, "n_epochs": 1, "clip_range": 0.05, "clip_range_vf": 0.1}), ("A2C", {})],
)
def test_losses_and_gradients_equal_sb3s_on_one_batch(name, settings, actions):
    space, extra = ACTIONS[actions]
    settings = {**settings, **extra, "ent_coef": 0.1, "max_grad_norm": math.inf, "learning_rate": 0.0}
    theirs = make(name, space, stable_baselines3, **settings).learn(16)
    for parameter in theirs.policy.parameters():  # as some epochs would, so that clipping matters
        parameter.data += 0.03 * torch.randn_like(parameter)
    ours, gradients = make(name, space, **settings), []
    ours.policy.load_state_dict(theirs.policy.state_dict())
    ours.rollout_buffer = theirs.rollout_buffer
    for model in (ours, theirs):
        model.set_logger(Logger(None, []))
        model._n_updates = 0
        model.policy.optimizer.register_step_pre_hook(
            lambda optimizer, *_: gradients.append(
                [x.grad.clone() for x in optimizer.param_groups[0]["params"]]
            )
        )
        model.train()
    assert_close(*gradients, atol=1e-5, rtol=1e-4)
    assert_same_figures(ours, theirs)
    assert name == "A2C" or 0 < theirs.logger.name_to_value["train/clip_fraction"] < 1


def assert_same_figures(ours, theirs):
    expected = dict(theirs.logger.name_to_value)
    assert "train/value_loss" in expected
    assert {key: ours.logger.name_to_value.get(key) for key in expected} == pytest.approx(
        expected, 1e-3, 1e-5, nan_ok=True
    )


class Normalizing(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 4)
        self.net = nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.Dropout(0.2))

    def forward(self, observation):
        return self.net(observation)


class Tempered(ActorCriticPolicy):
    def evaluate_actions(self, obs, actions):
        values, log_prob, _ = super().evaluate_actions(obs, actions)
        return 2 * values, log_prob, None


class Doubling(RolloutBuffer):
    def __init__(self, *args, factor, **kwargs):
        super().__init__(*args, **kwargs)
        self.factor = factor

    def compute_returns_and_advantage(self, last_values, dones):
        self.rewards *= self.factor
        super().compute_returns_and_advantage(last_values, dones)


DICT = partial(Toy, spaces.Dict(cell=spaces.Discrete(4), speed=spaces.Box(-1, 1, (2,))))


runs_like_sb3s = pytest.mark.parametrize(
    ("name", "settings"),
    [
        *(("PPO", {"action_space": space, **extra}) for space, extra in list(ACTIONS.values())[3:]),
        (
            "PPO",
            {"clip_range": lambda left: 0.005 + left / 100, "clip_range_vf": lambda left: 0.01 + left / 10},
        ),
        ("PPO", {"batch_size": 5, "learning_rate": lambda left: 1e-3 * left, "vf_coef": 0, "ent_coef": -0.1}),
        ("PPO", {"target_kl": 2e-4, "n_epochs": 5, "learning_rate": 2e-3, "normalize_advantage": False}),
        ("PPO", {"policy_kwargs": {"features_extractor_class": Normalizing}}),
        ("PPO", {"rollout_buffer_class": Doubling, "rollout_buffer_kwargs": {"factor": 2}}),
        ("A2C", {"policy": Tempered, "ent_coef": 0.1, "normalize_advantage": True, "use_rms_prop": False}),
        ("A2C", {"policy": "MultiInputPolicy", "env": DICT, "gae_lambda": 0.5, "rms_prop_eps": 1e-3}),
        ("A2C", {"action_space": BOX, "n_steps": 1, "n_envs": 1}),
    ],
)


@runs_like_sb3s
@pytest.mark.filterwarnings("ignore:You have specified a mini-batch size")
def test_the_runs_that_are_compared_do_not_amplify_rounding(name, settings):
    """Otherwise the next test would pass on one processor and fail on another.

    A clip range that falls to 0 does: a ratio of 1 then lies on the bend, and its last bit decides whether
    the transition has a gradient.
    """
    plain = make(name, library=stable_baselines3, **settings).learn(48)
    rounded = make(name, library=stable_baselines3, **settings)
    with_other_rounding(rounded.policy)
    assert_close(snapshot(rounded.learn(48).policy), snapshot(plain.policy), atol=4e-6, rtol=2e-5)


@pytest.mark.parametrize("compile", [False, True])
@runs_like_sb3s
@pytest.mark.filterwarnings("ignore:You have specified a mini-batch size")
def test_one_seed_gives_the_same_run_as_sb3(name, settings, compile, trace_only):
    theirs = make(name, library=stable_baselines3, **settings).learn(48)
    ours = make(name, compile=compile, **settings).learn(48)
    assert_close(snapshot(ours.policy), snapshot(theirs.policy), atol=2e-5, rtol=1e-4)
    assert_same_figures(ours, theirs)
    assert bool(ours.learner.n_graphs) == compile
    assert "target_kl" not in settings or 3 < ours.learner.n_updates < 25


def test_one_step_a2c_applies_the_td_error_after_every_step():
    sgd = {"optimizer_class": torch.optim.SGD, "net_arch": []}
    settings = {"n_steps": 1, "n_envs": 1, "gamma": 0.5, "vf_coef": 1, "max_grad_norm": None}
    model = make("A2C", env=Clock, learning_rate=0.1, policy_kwargs=sgd, **settings)
    before = snapshot(model.policy)
    action = model.learn(1).rollout_buffer.actions.item()
    value, following = torch.tensor([[1.0, 0.0], [1.0, 1.0]]) @ before["value_net.weight"][0]
    delta = action + 0.5 * following - value
    score = torch.eye(2)[action] - before["action_net.weight"][:, 0].softmax(0)
    assert_close(model.policy.value_net.bias.data[0], 0.1 * 2 * delta)
    assert_close(model.policy.action_net.bias.data, 0.1 * delta * score)
    assert model.learn(9).learner.n_updates == 10


def test_a2cs_critic_can_use_the_absolute_error():
    model = make("A2C", loss_function="l1").learn(16)
    expected = np.abs(model.rollout_buffer.advantages).mean()
    assert model.logger.name_to_value["train/value_loss"] == pytest.approx(expected, rel=1e-5)
    with pytest.raises(ValueError, match="loss_function"):
        make("A2C", loss_function="l3")


@both
def test_sb3s_models_open_and_train_on(name, tmp_path):
    theirs = make(name, BOX, stable_baselines3, use_sde=True).learn(16)
    theirs.save(tmp_path / "model")
    ours = getattr(sb3, name).load(tmp_path / "model", theirs.get_env(), "cpu")
    assert_close(
        ours.get_parameters()["policy.optimizer"]["state"], theirs.policy.optimizer.state_dict()["state"]
    )
    assert_close(snapshot(ours.policy), snapshot(theirs.policy))
    assert ours.learn(16, reset_num_timesteps=False).learner.n_updates > 0


@both
@pytest.mark.parametrize("interrupt", [False, True])
def test_resuming_after_a_stop_continues_from_the_true_state(name, interrupt):
    model = make(name, env=partial(Clock, 11), n_envs=1)

    def stop(local, _):
        assert local["obs_tensor"].tolist() == model._last_obs.tolist()
        if interrupt and model.num_timesteps == 11:
            raise KeyboardInterrupt
        return model.num_timesteps < 11

    with pytest.raises(KeyboardInterrupt) if interrupt else contextlib.nullcontext():
        model.learn(100, stop)
    model.learn(8, reset_num_timesteps=False)
    assert model.rollout_buffer.observations.tolist() == [[2, step] for step in range(8)]
    assert model.rollout_buffer.episode_starts.flatten().tolist() == [1] + [0] * 7


@both
def test_logs_describe_the_last_training_call(name):
    model = make(name, spaces.Box(-9, 9, (1,)), learning_rate=0.0).learn(16)
    policy = model.policy
    policy.action_net.weight.data.zero_(), policy.action_net.bias.data.fill_(-3)
    model.train()
    policy.log_std.data.fill_(math.log(2))
    figures, before = logged(model), snapshot(policy)
    epochs = SMALL[name].get("n_epochs", 1)
    expected = {
        "kl": 0.318,
        "policy_variance": 4,
        "policy_mean_rms": 3,
        "policy_mean_max": 3,
        "entropy": 1.419,
    }
    expected |= {
        "epochs": epochs,
        "samples": 16 * epochs,
        "advantage_abs": abs(model.rollout_buffer.advantages).mean(),
    }
    assert {key: figures[f"train/{key}"] for key in expected} == pytest.approx(expected, abs=1e-3)
    assert_close(snapshot(policy), before)


@pytest.mark.parametrize("actions", ["discrete", "multi-discrete", "multi-binary", "squashed"])
def test_the_exact_kl_is_logged_for_every_kind_of_action(actions):
    space, extra = ACTIONS[actions]
    moved, still = (
        logged(make("PPO", space, learning_rate=x, **extra).learn(16))["train/kl"] for x in (1e-2, 0.0)
    )
    assert moved > 1e-4 and still == pytest.approx(0, abs=1e-7)


@both
def test_state_dependent_std_learns_and_is_saved(name, tmp_path):
    settings = {"policy_kwargs": {"state_dependent_std": True}}
    model, observations = make(name, BOX, **settings).learn(32), torch.randn(2, 3)
    model.save(tmp_path / "model"), model.policy.save(tmp_path / "policy")
    policies = (
        model.policy,
        type(model).load(tmp_path / "model").policy,
        type(model.policy).load(tmp_path / "policy"),
    )
    first, *loaded = (x.cpu().get_distribution(observations).distribution.scale for x in policies)
    assert (first[0] != first[1]).all() and all(torch.equal(first, other) for other in loaded)
    with pytest.raises(ValueError, match="state_dependent_std"):
        make(name, **settings)


def test_settings_changed_on_a_live_model_take_effect():
    models = []
    for library in (stable_baselines3, sb3):
        model = make("PPO", library=library).learn(16)
        model.ent_coef, model.vf_coef, model.normalize_advantage, model.batch_size = 0.5, 2.0, False, 4
        model.clip_range = model.clip_range_vf = lambda _: 0.01
        models.append(model.learn(16))
    assert_close(*(snapshot(model.policy) for model in models))
