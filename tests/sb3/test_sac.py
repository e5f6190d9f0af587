import inspect
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3
import torch
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.noise import NormalActionNoise
from torch.testing import assert_close

from rl_plugins._util.batch import as_tensordict
from rl_plugins.sb3 import SAC
from tests.support import snapshot

SMALL = {"buffer_size": 500, "learning_starts": 20, "batch_size": 16, "seed": 0, "device": "cpu"}


def make(algorithm=SAC, env="Pendulum-v1", policy="MlpPolicy", policy_kwargs=None, **kwargs):
    policy_kwargs = {"net_arch": [16], **(policy_kwargs or {})}
    return algorithm(policy, env, policy_kwargs=policy_kwargs, **{**SMALL, **kwargs})


def test_the_arguments_are_sb3s():
    ours, theirs = (inspect.signature(x).parameters.values() for x in (SAC, stable_baselines3.SAC))
    positional = [(x.name, x.default) for x in ours if x.kind is x.POSITIONAL_OR_KEYWORD]
    assert positional == [(x.name, x.default) for x in theirs]


@pytest.mark.parametrize(
    "settings",
    [{}, {"n_steps": 3}, {"ent_coef": 0.2}, {"ent_coef": "auto_0.3", "target_entropy": 0.5, "gamma": 0.5}],
    ids=str,
)
def test_each_term_and_its_gradient_agree_with_sb3s(settings, monkeypatch):
    """With a learning rate of 0, so that SB3's actor too is rated by the critic from before the update."""
    models = [
        make(x, learning_rate=0.0, learning_starts=999, **settings) for x in (SAC, stable_baselines3.SAC)
    ]
    gradients = [{}, {}]
    for model, found in zip(models, gradients, strict=True):
        model.set_random_seed(0)
        model.learn(230)
        for parameter in model.critic_target.parameters():
            parameter.data += 0.05
        for head in (model.actor.mu, model.actor.log_std):  # SB3's log π is inexact where tanh saturates
            head.weight.data *= 0.1
        parts = {
            "actor": model.actor.optimizer,
            "critic": model.critic.optimizer,
            "α": model.ent_coef_optimizer,
        }
        for name, optimizer in parts.items():
            if optimizer is not None:
                parameters = optimizer.param_groups[0]["params"]
                record = partial(
                    lambda *x: x[0].update({x[1]: [p.grad.clone() for p in x[2]]}), found, name, parameters
                )
                monkeypatch.setattr(optimizer, "step", record)
        model.set_random_seed(1)
        model.train(gradient_steps=1, batch_size=64)
    ours, theirs = (model.logger.name_to_value for model in models)
    for name in {"train/actor_loss", "train/critic_loss", "train/ent_coef", "train/ent_coef_loss"} & set(
        theirs
    ):
        assert ours[name] == pytest.approx(theirs[name], rel=1e-4)
    assert {"actor", "critic"} <= set(gradients[1])
    assert_close(*gradients, atol=1e-4, rtol=1e-3)
    assert_close(*(snapshot(model.critic_target) for model in models))


class Target(gym.Env):
    """One step; the best action is (2.5, -9), far from the middle of the bounds."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Box(np.array([2, -10], np.float32), np.array([6, 0], np.float32))

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return np.zeros(1, np.float32), -float(np.abs(action - [2.5, -9]).sum()), True, False, {}


@pytest.mark.parametrize("use_sde", [False, True])
def test_it_learns_within_asymmetric_bounds(use_sde):
    settings = {"learning_rate": 0.02, "ent_coef": 0.05, "learning_starts": 100, "batch_size": 64}
    model = make(env=Target(), use_sde=use_sde, **settings).learn(300)
    assert model.predict(np.zeros(1), deterministic=True)[0] == pytest.approx([2.5, -9], abs=1.0)
    assert model.learner.loss.log_alpha.exp() == pytest.approx(0.05)


def test_the_loss_sees_gsdes_standard_deviation():
    model = make(use_sde=True).learn(30)
    batch = as_tensordict(model.recipe.last_batch)
    model.actor.action_log_prob(batch["observation"])
    expected = model.actor.action_dist.distribution.scale
    assert_close(model.learner.loss.actor_network(batch.clone())["scale"], expected)


def test_her_relabels_what_the_loss_sees(trace_only):
    env = make_vec_env(partial(BitFlippingEnv, 8, continuous=True, max_steps=5), 2)
    model = make(
        env=env, policy="MultiInputPolicy", replay_buffer_class=HerReplayBuffer, batch_size=64, compile=True
    )
    batch = as_tensordict(model.learn(40).recipe.last_batch)
    reached = (batch["next", "observation", "achieved_goal"] == batch["observation", "desired_goal"]).all(-1)
    assert reached.sum() > 10 and torch.equal(reached, batch["next", "reward"].flatten() == 0)
    assert model.learner.n_graphs == 1


class OwnNStepBuffer(NStepReplayBuffer):
    pass


@pytest.mark.parametrize(
    "settings",
    [
        {"n_steps": 3},
        {"replay_buffer_class": NStepReplayBuffer, "replay_buffer_kwargs": {"n_steps": 3}},
        {"replay_buffer_class": OwnNStepBuffer, "replay_buffer_kwargs": {"n_steps": 3}},
    ],
)
def test_n_step_discounts_reach_the_loss(settings):
    assert make(gamma=0.5, **settings).learn(30).recipe.last_batch.leaves["n_step_discount"].min() == 0.125


@pytest.mark.parametrize(("discount", "message"), [(0.9**3, "not powers"), (None, "need `discounts`")])
def test_a_buffer_with_another_discount_is_refused(discount, message):
    class Own(ReplayBuffer):
        n_steps = 3

        def sample(self, batch_size, env=None):
            return (
                super()
                .sample(batch_size, env)
                ._replace(discounts=discount and torch.full((batch_size, 1), discount))
            )

    with pytest.raises(ValueError, match=message):
        make(gamma=0.5, replay_buffer_class=Own).learn(30)
    with pytest.raises(ValueError, match="one discount"):
        make(replay_buffer_class=NStepReplayBuffer, replay_buffer_kwargs={"n_steps": 3, "gamma": 0.5})


@pytest.mark.parametrize("moving", ["actor", "critic", "ent_coef"])
def test_separate_learning_rates(moving):
    rates = {"actor": "learning_rate", "critic": "critic_learning_rate", "ent_coef": "ent_coef_learning_rate"}
    model = make(**{name: 0.01 * (part == moving) for part, name in rates.items()})

    def weights():
        return {
            "actor": model.actor.mu.bias,
            "critic": model.critic.qf1[0].bias,
            "ent_coef": model.log_ent_coef,
        }

    before = {name: x.clone() for name, x in weights().items()}
    model.learn(24)
    assert [name for name, x in weights().items() if not torch.equal(x, before[name])] == [moving]


def test_the_target_interval_counts_updates_across_calls():
    model = make(target_update_interval=3, tau=1.0)
    equal = []
    model.learn(
        26,
        lambda *_: not equal.append(torch.equal(model.critic.qf0[0].bias, model.critic_target.qf0[0].bias)),
    )
    assert equal[21:] == [False, False, True, False, False]


@pytest.mark.parametrize("ent_coef", ["auto", 0.1])
@pytest.mark.parametrize("classes", [(SAC, SAC), (stable_baselines3.SAC, SAC), (SAC, stable_baselines3.SAC)])
def test_files_pass_between_this_class_and_sb3s(classes, ent_coef, tmp_path):
    noise = NormalActionNoise(np.zeros(1), np.ones(1))
    settings = {
        "policy_kwargs": {"share_features_extractor": True, "n_critics": 3},
        "action_noise": noise,
        "n_steps": 2,
    }
    saved = make(classes[0], ent_coef=ent_coef, **settings).learn(30)
    saved.save(tmp_path / "model")
    loaded = classes[1].load(tmp_path / "model", gym.make("Pendulum-v1"), "cpu")
    states = [{k: x.get("state", x) for k, x in model.get_parameters().items()} for model in (saved, loaded)]
    assert_close(*states, atol=0, rtol=0)
    assert loaded.replay_buffer.n_steps == 2
    if ent_coef == "auto":
        assert loaded.log_ent_coef == saved.log_ent_coef != 0
    loaded.learn(4, reset_num_timesteps=False)
    assert loaded._n_updates == 14 and (ent_coef != "auto" or loaded.log_ent_coef != saved.log_ent_coef)


def test_the_additions_reach_the_loss_and_statistics_reach_the_log():
    settings = {"reward_scale": 2.0, "mean_penalty": 0.25, "log_std_penalty": 0.5, "pre_tanh_penalty": 0.75}
    model = make(**settings).learn(24)
    assert {name: float(getattr(model.learner.loss, name)) for name in settings} == settings
    model._record_diagnostics()
    names = ("q1_mean", "q2_std", "log_prob_min", "mu_max", "log_std_mean", "alpha")
    assert {f"train/{name}" for name in names} <= set(model.logger.name_to_value)


def test_bad_input_is_named():
    with pytest.raises(ValueError, match=r"Box action space.*DQN"):
        make(env="CartPole-v1")
    for ent_coef in ("auto_0", "automatic", -1):
        with pytest.raises(ValueError, match="ent_coef"):
            make(ent_coef=ent_coef)
    with pytest.raises(ValueError, match="would do nothing"):
        make(ent_coef=0.1, ent_coef_learning_rate=0.1)
