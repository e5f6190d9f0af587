import inspect
from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import VecNormalize
from stable_baselines3.her import HerReplayBuffer
from torch.testing import assert_close

from rl_plugins.envs import Recommender
from rl_plugins.sb3 import DQN, BootstrappedDQN, GPBoundedDQN
from tests.support import Clock, Toy, snapshot

SMALL = {"buffer_size": 100, "learning_starts": 10, "batch_size": 8, "seed": 0, "device": "cpu"}
FAMILY = [DQN, partial(BootstrappedDQN, n_members=3), partial(GPBoundedDQN, gp_kwargs={"capacity": 8})]


def test_the_signature_starts_with_sb3s():
    ours, theirs = (list(inspect.signature(x).parameters.values()) for x in (DQN, stable_baselines3.DQN))
    assert [(x.name, x.default) for x in ours[: len(theirs)]] == [(x.name, x.default) for x in theirs]


class CustomBuffer(ReplayBuffer):
    pass


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"n_steps": 3, "tau": 0.3, "gradient_steps": -1, "max_grad_norm": 0.1},
        {"train_freq": (1, "episode"), "gradient_steps": 2, "learning_rate": lambda left: 1e-3 * left},
        {"optimize_memory_usage": True, "replay_buffer_kwargs": {"handle_timeout_termination": False}},
        {"replay_buffer_class": NStepReplayBuffer, "replay_buffer_kwargs": {"n_steps": 2, "gamma": 0.99}},
        {"replay_buffer_class": CustomBuffer},
        {"replay_buffer_class": HerReplayBuffer},
    ],
)
def test_one_seed_gives_the_same_weights_as_sb3(settings):
    her = settings.get("replay_buffer_class") is HerReplayBuffer
    policy, make_env = ("MultiInputPolicy", partial(BitFlippingEnv, 4)) if her else ("MlpPolicy", Toy)
    theirs, ours = (
        algorithm(policy, make_env(), target_update_interval=10, **SMALL, **settings).learn(160)
        for algorithm in (stable_baselines3.DQN, DQN)
    )
    assert_close(snapshot(ours.policy), snapshot(theirs.policy), atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize("n_steps", [1, 3])
def test_loss_and_gradients_equal_sb3s_on_one_batch(n_steps):
    settings = {**SMALL, "n_steps": n_steps, "max_grad_norm": np.inf, "learning_rate": 1e-2}
    theirs = stable_baselines3.DQN("MlpPolicy", Toy(), **settings).learn(60)  # the target now lags
    theirs.replay_buffer.rewards *= 3  # so that errors fall on both sides of the Huber loss's bend
    ours, gradients = DQN("MlpPolicy", Toy(), **settings).learn(1), []
    ours.policy.load_state_dict(theirs.policy.state_dict())
    batch = theirs.replay_buffer.sample(64)
    assert 0 < batch.dones.sum() < 64
    fixed = SimpleNamespace(sample=lambda *_, **__: batch, n_steps=n_steps)
    ours.replay_buffer = theirs.replay_buffer = fixed
    for model in (theirs, ours):
        model.policy.optimizer.register_step_pre_hook(
            lambda optimizer, *_: gradients.append(
                [x.grad.clone() for x in optimizer.param_groups[0]["params"]]
            )
        )
        model.train(1, 64)
    assert_close(*gradients)
    assert ours._last_update.loss == pytest.approx(theirs.logger.name_to_value["train/loss"], rel=1e-5)


def test_sb3s_models_and_buffers_open(tmp_path):
    theirs = stable_baselines3.DQN("MlpPolicy", Toy(), n_steps=2, **SMALL).learn(40)
    theirs.save(tmp_path / "model")
    theirs.save_replay_buffer(tmp_path / "buffer")
    ours = DQN.load(tmp_path / "model", Toy(), device="cpu", prioritized=True)
    assert_close(snapshot(ours.policy), snapshot(theirs.policy))
    for model in (ours, GPBoundedDQN("MlpPolicy", Toy(), n_members=2, **SMALL)):
        model.load_replay_buffer(tmp_path / "buffer")
        assert set(model.replay_buffer.draw(2000).first[0]) == set(range(40))
        assert model.learn(8, reset_num_timesteps=False).replay_buffer.size() == 48
    assert model.reward_model.gp.n_observations == 48 and model.replay_buffer.bootstrap_masks[:40].any()


@pytest.mark.parametrize("algorithm", FAMILY)
def test_stopping_resuming_and_restarting_store_no_false_transition(algorithm):
    model = algorithm("MlpPolicy", make_vec_env(Clock, 2), n_steps=3, **SMALL)
    model.learn(100, lambda *_: model.num_timesteps < 22)
    model.learn(8, reset_num_timesteps=False)
    model.learn(8)
    assert model.replay_buffer.size() == 19
    samples = model.replay_buffer.sample(500)
    episodes, steps = (samples.next_observations - samples.observations).unbind(-1)
    assert not episodes.any() and set(steps.tolist()) == {1, 2, 3}
    assert_close(samples.discounts.flatten(), 0.99**steps)


def test_priorities_with_several_environments_and_wrap_around():
    model = DQN(
        "MlpPolicy",
        make_vec_env(Clock, 2),
        buffer_size=6,
        prioritized=True,
        prioritized_alpha=1,
        train_freq=1,
    )
    buffer = model.learn(6).replay_buffer

    def shares():
        rows, envs = buffer.draw(20_000).first
        return np.bincount(2 * rows + envs, minlength=6) / 20_000

    draw = buffer.draw(200)
    buffer.update_priorities(draw, torch.from_numpy(1 + 2 * draw.first[0] + draw.first[1]))
    assert shares() == pytest.approx(np.arange(1, 7) / 21, abs=0.012)
    model.learn(2, reset_num_timesteps=False)
    assert shares() == pytest.approx(np.array([6, 6, 3, 4, 5, 6]) / 30, abs=0.012)


def test_training_writes_td_errors_back_and_anneals_beta(monkeypatch):
    model, betas = DQN("MlpPolicy", Toy(), 0.0, gamma=0.0, prioritized=True, gradient_steps=10, **SMALL), []
    buffer, draw = model.replay_buffer, model.replay_buffer.draw
    monkeypatch.setattr(buffer, "draw", lambda n, beta: draw(n, betas.append(beta) or beta))
    model.learn(24)
    values = model.q_net(torch.from_numpy(buffer.observations[:12, 0])).gather(
        1, torch.from_numpy(buffer.actions[:12, 0])
    )
    expected = (values.detach().numpy() - buffer.rewards[:12]).flatten()
    np.testing.assert_allclose(buffer.priorities.state_dict()["errors"][:12], abs(expected), atol=1e-6)
    assert betas[::10] == pytest.approx([0.7, 0.8, 0.9, 1.0])


@pytest.mark.parametrize("sampling", ["prioritized", "balanced"])
def test_sampling_skips_the_row_that_memory_optimization_overwrites(sampling):
    lean = {"optimize_memory_usage": True, "replay_buffer_kwargs": {"handle_timeout_termination": False}}
    model = DQN("MlpPolicy", Clock(99), **lean, **{**SMALL, "buffer_size": 5, sampling: True}).learn(12)
    samples = model.replay_buffer.sample(200)
    assert (samples.next_observations[:, 1] == samples.observations[:, 1] + 1).all()


def test_noisy_layers_replace_epsilon_and_learn():
    model, observation = DQN("MlpPolicy", Toy(), 1e-2, noisy=True, **SMALL), np.zeros(3)
    assert {int(model.predict(observation)[0]) for _ in range(40)} == {0, 1}
    assert len({int(model.predict(observation, deterministic=True)[0]) for _ in range(40)}) == 1
    before = snapshot(model.q_net)
    assert model.learn(20).exploration_rate == 0
    assert all(not torch.equal(x, before[name]) for name, x in model.q_net.named_parameters())
    assert (
        DQN("MlpPolicy", Toy(), noisy=True, exploration_final_eps=0.05, **SMALL).learn(20).exploration_rate
        == 0.05
    )


def test_exponential_decay():
    model = DQN("MlpPolicy", Toy(), exploration_decay="exponential", exploration_final_eps=0.01, **SMALL)
    assert model.exploration_schedule(0.95) == pytest.approx(0.1)


@pytest.mark.parametrize("algorithm", [*FAMILY, partial(FAMILY[2], act="safe", safety_threshold=-1)])
@pytest.mark.parametrize("candidate_key", [None, "candidates"])
def test_a_masked_action_is_never_taken(algorithm, candidate_key):
    keys = {"action_mask_key": "action_mask", "candidate_key": candidate_key}
    model = algorithm(
        "MultiInputPolicy", make_vec_env(Recommender, 2), exploration_final_eps=0.5, **keys, **SMALL
    )
    buffer = model.learn(96).replay_buffer
    assert np.take_along_axis(buffer.observations["action_mask"], buffer.actions, -1)[:48].all()
    observation, _ = Recommender().reset(seed=0)
    observation["action_mask"][:] = 0
    with pytest.raises(ValueError, match="no valid action"):
        model.predict(observation)


def test_a_rescaled_mask_is_refused():
    space = spaces.Dict(state=spaces.Box(-1, 1, (2,)), mask=spaces.Box(0, 1, (2,)))
    model = DQN(
        "MultiInputPolicy", VecNormalize(make_vec_env(partial(Toy, space))), action_mask_key="mask", **SMALL
    )
    with pytest.raises(ValueError, match="norm_obs_keys"):
        model.learn(4)


def test_withheld_rewards_are_not_swallowed_silently():
    with pytest.raises(ValueError, match="GPBoundedDQN"):
        DQN("MlpPolicy", gym.make("rl_plugins/HazardGrid-v0", observe_probability=0), **SMALL).learn(4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prioritized_alpha": 0.5}, "prioritized=True"),
        ({"prioritized": True, "replay_buffer_class": CustomBuffer}, "replay_buffer_class"),
        ({"balanced": True, "replay_buffer_class": CustomBuffer}, "replay_buffer_class"),
        ({"balanced": True, "prioritized": True}, "choose one"),
        ({"action_mask_key": "mask"}, "Dict observation"),
        ({"candidate_key": "items"}, "action_mask_key"),
        ({"policy_kwargs": {"noisy": True}}, "not policy_kwargs"),
        ({"loss_function": "huber"}, "smooth_l1"),
        ({"exploration_decay": "cosine"}, "exponential"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        DQN("MlpPolicy", Toy(), **SMALL, **settings)


def test_a_live_model_takes_a_new_gamma_or_buffer():
    model = DQN("MlpPolicy", Toy(), n_steps=2, prioritized=True, **SMALL)
    model.replay_buffer = stable_baselines3.DQN("MlpPolicy", Toy(), **SMALL).learn(40).replay_buffer
    model.learn(12)
    model.gamma = 0.5
    model.train(1)
    assert set(model.replay_buffer.sample(99).discounts.flatten().tolist()) == {0.5, 0.25}
    assert model.replay_buffer.priorities is not None and model.replay_buffer.size() == 52
