from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from torch.testing import assert_close

from rl_plugins.envs import HazardGrid
from rl_plugins.sb3 import BootstrappedDQN, GPBoundedDQN
from tests.support import Toy, unscaled

SMALL = {"buffer_size": 400, "learning_starts": 0, "batch_size": 8, "seed": 0, "device": "cpu"}
OBSERVATIONS = np.random.default_rng(0).uniform(-1, 1, (60, 3)).astype(np.float32)


def q_values(model):
    return model.q_net(torch.from_numpy(OBSERVATIONS)).detach()


def test_training_follows_one_member_per_episode_and_environment(monkeypatch):
    model = BootstrappedDQN(
        "MlpPolicy", DummyVecEnv([partial(Toy, length=3), partial(Toy, length=4)]), 0.0, **SMALL
    )
    members, predict = [], model.predict

    def recording(*args, **kwargs):
        actions, state = predict(*args, **kwargs)
        members.append(state[0])
        return actions, state

    monkeypatch.setattr(model, "predict", recording)
    buffer = unscaled(model).learn(96).replay_buffer
    members = np.array(members)
    changed = members[1:] != members[:-1]
    assert changed.any(0).all() and not (changed & (buffer.dones[:47] == 0)).any()
    preferred = model.q_net(torch.from_numpy(buffer.observations[:48])).argmax(-1).numpy()
    assert np.array_equal(np.take_along_axis(preferred, members[..., None], -1), buffer.actions[:48])


def test_acting_rules():
    model = BootstrappedDQN("MlpPolicy", Toy(), n_members=5, **SMALL)
    values = q_values(model)
    expected = {
        ("member", 0): values.argmax(-1).mode(1).values,
        ("mean", 0): values.mean(1).argmax(-1),
        ("vote", 0): values.argmax(-1).mode(1).values,
        ("mean", -3): (values.mean(1) - 3 * values.std(1, correction=0)).argmax(-1),
    }
    assert len({tuple(actions.tolist()) for actions in expected.values()}) == 3
    for (model.act, model.kappa), actions in expected.items():
        assert model.predict(OBSERVATIONS, deterministic=True)[0].tolist() == actions.tolist()


def test_masks_and_priorities_survive_with_the_buffer(tmp_path):
    make = partial(BootstrappedDQN, "MlpPolicy", Toy(), prioritized=True, mask_probability=0.25, **SMALL)
    model, loaded, other = make().learn(100), make(), make(n_members=3)
    model.save_replay_buffer(tmp_path / "buffer")
    loaded.load_replay_buffer(tmp_path / "buffer")
    masks = loaded.replay_buffer.bootstrap_masks
    assert np.array_equal(masks, model.replay_buffer.bootstrap_masks)
    assert masks[:100].mean() == pytest.approx(0.25, abs=0.03)
    np.testing.assert_equal(*(x.replay_buffer.priorities.state_dict() for x in (model, loaded)))
    with pytest.raises(ValueError, match="20 members, not 3"):
        other.load_replay_buffer(tmp_path / "buffer")
    assert other.replay_buffer.size() == 0


class NanWhenWithheld(gym.Wrapper):
    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward if info["reward_observed"] else np.nan, terminated, truncated, info


@pytest.mark.parametrize("n_members", [1, 2])
@pytest.mark.parametrize("additions", [{}, {"double": True}, {"n_steps": 3}, {"prioritized": True}])
def test_each_head_trains_on_its_own_bound(n_members, additions, monkeypatch):
    env = NanWhenWithheld(gym.make("rl_plugins/HazardGrid-v0", observe_probability=0.5))
    model = GPBoundedDQN(
        "MlpPolicy", env, n_members=n_members, beta=1.5, gamma=0.5, **SMALL, **additions
    ).learn(90)
    buffer, batches = model.replay_buffer, []
    observed = ~np.isnan(buffer.rewards[:90, 0])
    assert model.reward_model.gp.n_observations == observed.sum()
    draw, update = buffer.draw(32), model.learner.update
    monkeypatch.setattr(buffer, "draw", lambda *_: draw)
    monkeypatch.setattr(model.learner, "update", lambda batch: update(batches.append(batch) or batch))
    model.train(1, 32)

    inputs = np.c_[buffer.observations[:90, 0], np.eye(4)[buffer.actions[:90, 0, 0]]]
    mean, std = (x.numpy() for x in model.reward_model.gp.predict(torch.from_numpy(inputs)))
    each = np.c_[mean - 1.5 * std, np.where(observed, buffer.rewards[:90, 0], mean), mean + 1.5 * std]
    for rewards, start in zip(batches[0]["next", "reward"], draw.first[0], strict=True):
        end = min(start + model.n_steps, (start // 40 + 1) * 40, 90)
        expected = sum(0.5 ** (row - start) * each[row] for row in range(start, end))
        assert_close(
            rewards, torch.from_numpy(expected.repeat(n_members)).float() / (model.recipe.reward_unit() or 1)
        )
    masks = batches[0]["bootstrap_mask"].view(32, 3, n_members)
    assert torch.equal(masks[:, 0], masks[:, 2]) and masks.all() == (n_members == 1)


def test_bounds_and_the_heads_that_act():
    model = GPBoundedDQN("MlpPolicy", Toy(), n_members=2, **SMALL)
    for parameter in model.q_net.parameters():
        parameter.data.normal_()
    heads = q_values(model).view(60, 3, 2, 2).mean(2).numpy()
    lower, middle, upper = model.q_bounds(OBSERVATIONS)
    np.testing.assert_allclose([lower, middle, upper], [heads.min(1), heads[:, 1], heads.max(1)])
    assert model.q_bounds(OBSERVATIONS[0])[0].shape == (1, 2)
    for head, model.act in enumerate(["pessimistic", "mean", "optimistic"]):
        assert np.array_equal(model.predict(OBSERVATIONS, deterministic=True)[0], heads[:, head].argmax(-1))
    least, greatest = model.action_probability_bounds(OBSERVATIONS)
    np.testing.assert_allclose(least[:, 0], 1 - greatest[:, 1], atol=1e-6)


def test_safe_acting_never_explores_blindly_and_survives_saving(tmp_path):
    settings = {**SMALL, "learning_starts": 200, "gp_kwargs": {"update_interval": 1, "capacity": 16}}
    model = GPBoundedDQN("MlpPolicy", Toy(spaces.Discrete(1)), act="safe", safety_threshold=0.5, **settings)
    model.reward_model.gp.observe(
        torch.tensor([[1, 1, 0], [1, 0, 1]]).repeat(5, 1), torch.tensor([0, 1]).repeat(5)
    )
    assert model.learn(100).replay_buffer.actions[:100].all()
    model.save(tmp_path / "model")
    assert GPBoundedDQN.load(tmp_path / "model").predict(np.zeros(50, int))[0].all()


def test_the_gp_sees_raw_values_under_vec_normalize(tmp_path):
    env = VecNormalize(make_vec_env(partial(HazardGrid, noise=0.0)))
    model = GPBoundedDQN("MlpPolicy", env, **{**SMALL, "learning_starts": 200}).learn(128)
    buffer = model.replay_buffer
    lower, upper = model.reward_bounds(env.normalize_obs(buffer.observations[:128, 0]))
    mean = np.take_along_axis((lower + upper) / 2, buffer.actions[:128, 0], -1)
    np.testing.assert_allclose(mean, buffer.rewards[:128], atol=0.02)
    model.save(tmp_path / "model")
    loaded = GPBoundedDQN.load(tmp_path / "model")
    np.testing.assert_allclose(loaded.reward_bounds(np.zeros(2)), model.reward_bounds(np.zeros(2)))


@pytest.mark.parametrize(
    ("algorithm", "settings", "message"),
    [
        (GPBoundedDQN, {"beta": -1}, "beta must be"),
        (GPBoundedDQN, {"act": "bold"}, "optimistic"),
        (GPBoundedDQN, {"act": "safe"}, "safety_threshold"),
        (GPBoundedDQN, {"act": "mean", "safety_threshold": 0}, "act='safe'"),
        (GPBoundedDQN, {"act": "safe", "safety_threshold": 0, "gp_inputs": "state"}, "state_action"),
        (BootstrappedDQN, {"kappa": 1}, "act='mean'"),
        (BootstrappedDQN, {"n_members": 0}, "n_members"),
        (BootstrappedDQN, {"mask_probability": 0}, "probability"),
        (BootstrappedDQN, {"prior_scale": -1}, "prior_scale"),
    ],
)
def test_bad_settings_are_named(algorithm, settings, message):
    with pytest.raises(ValueError, match=message):
        algorithm("MlpPolicy", Toy(), **SMALL, **settings)


def test_raw_images_need_a_feature_map():
    with pytest.raises(ValueError, match="gp_features"):
        GPBoundedDQN("CnnPolicy", Toy(spaces.Box(0, 255, (36, 36, 1), np.uint8)), **SMALL)


@pytest.mark.parametrize("algorithm", [BootstrappedDQN, GPBoundedDQN])
def test_transitions_added_by_hand_are_trained_on(algorithm):
    model = algorithm("MlpPolicy", Toy(), **SMALL).learn(0)
    for observation in OBSERVATIONS:
        model.replay_buffer.add(
            observation, observation, np.array([0]), np.array([9.0]), np.array([True]), [{}]
        )
    model.train(1, 16)  # which sets the units
    before = q_values(model)
    model.train(5, 16)
    assert (q_values(model) > before)[..., 0].float().mean() > 0.9
    assert algorithm is BootstrappedDQN or model.reward_model.gp.n_observations == 60
