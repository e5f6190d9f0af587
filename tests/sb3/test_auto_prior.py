"""``prior_scale="auto"``, members that share a network, and slates of any size."""

from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.testing import assert_close

from rl_plugins.modules import EnsembleQNetwork
from rl_plugins.sb3 import DQN, BootstrappedDQN, GPBoundedDQN
from tests.support import Toy

SMALL = {"buffer_size": 400, "learning_starts": 32, "batch_size": 8, "seed": 0, "device": "cpu"}
OBSERVATIONS = np.random.default_rng(0).uniform(-0.2, 0.2, (6, 4)).astype(np.float32)
SLATES = {"candidate_key": "candidates", "action_mask_key": "action_mask"}


def cartpole(observations=1.0, rewards=1.0):
    space = spaces.Box(-np.inf, np.inf, (4,))
    env = gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda x: x * observations, space)
    return gym.wrappers.TransformReward(env, lambda x: x * rewards)


def trained(env=None, steps=100, **settings):
    return BootstrappedDQN("MlpPolicy", env or cartpole(), **{"n_members": 4, **SMALL, **settings}).learn(
        steps
    )


@pytest.mark.parametrize("settings", [{}, {"index_dim": 2}, {"loss_function": "smooth_l1", "n_steps": 2}])
def test_a_run_is_the_same_in_any_units(settings):
    expected = np.array(trained(**settings).q_mean_std(OBSERVATIONS))
    for observations, rewards in [(2.0**10, 2.0**-10), (2.0**-10, 2.0**10)]:
        model = trained(cartpole(observations, rewards), **settings)
        found = np.array(model.q_mean_std(OBSERVATIONS * observations)) / rewards
        np.testing.assert_allclose(found, expected, rtol=1e-4)


def test_several_bounded_members_follow_the_observed_rewards_alone():
    env = gym.make("rl_plugins/HazardGrid-v0", observe_probability=0.5)
    model = GPBoundedDQN("MlpPolicy", env, n_members=2, **SMALL).learn(34)
    rewards, scales = (
        model.replay_buffer.rewards[:34][model.replay_buffer.reward_observed[:34]],
        model.q_net.scales,
    )
    assert model.prior_scale == "auto" and scales.count + model.replay_buffer.n_unmeasured == 34
    model.recipe.calibrate(only_if_due=False)
    assert (scales.low, scales.high, scales.means[2]) == (rewards.min(), rewards.max(), 0)
    assert GPBoundedDQN("MlpPolicy", env, **SMALL).prior_scale == 0


def test_a_new_model_measures_an_old_buffer(tmp_path):
    trained().save_replay_buffer(tmp_path / "buffer")
    model = trained(steps=0)
    model.load_replay_buffer(tmp_path / "buffer")
    model.train(1, 8)
    assert model.q_net.scales.count == 100
    assert_close(model.q_net_target.scales.state_dict(), model.q_net.scales.state_dict())
    poorer = trained(cartpole(rewards=0.5), 40)
    poorer.load_replay_buffer(tmp_path / "buffer")
    poorer.train(1, 8)
    assert poorer.q_net.scales.high == 1
    model.set_parameters(trained(steps=0).get_parameters())
    model.train(1, 8)
    assert model.q_net.scales.count == 100


def test_optimism_raises_the_members_by_so_many_deviations_and_is_saved(tmp_path):
    plain, raised = (trained(index_dim=2, optimism=x, steps=0) for x in (0, 3))
    raised.save(tmp_path / "model")
    raised.policy.save(tmp_path / "policy")
    mean, std = plain.q_mean_std(OBSERVATIONS)
    for policy in (
        BootstrappedDQN.load(tmp_path / "model").policy,
        type(raised.policy).load(tmp_path / "policy"),
    ):
        found = policy.cpu().q_net(torch.from_numpy(OBSERVATIONS)).detach().mean(-2)
        np.testing.assert_allclose(found, mean + 3 * std, atol=1e-5)


def test_a_policy_with_a_network_of_its_own_needs_no_scales():
    class Policy(BootstrappedDQN.policy_aliases["MlpPolicy"]):
        def make_q_net(self):
            return EnsembleQNetwork(4, 2, self.n_members)

    assert BootstrappedDQN(Policy, cartpole(), **SMALL).learn(40)._n_updates == 2


def test_a_number_given_to_a_live_model_holds_the_units_and_is_saved(tmp_path):
    model = trained()
    model.prior_scale, unit = 2.0, float(model.q_net.scales.unit)
    model.learn(100).save(tmp_path / "model")
    loaded = BootstrappedDQN.load(tmp_path / "model")
    assert (loaded.prior_scale, loaded.q_net.scale, float(loaded.q_net.scales.unit)) == (2.0, 2.0, unit)
    np.testing.assert_array_equal(loaded.q_mean_std(OBSERVATIONS), model.q_mean_std(OBSERVATIONS))
    with pytest.raises(AttributeError, match="auto"):
        model.prior_scale = "auto"


def test_weights_from_a_number_keep_their_meaning(tmp_path):
    assert BootstrappedDQN.load(Path(__file__).parent / "saved/format_1/BootstrappedDQN.zip").prior_scale == 5
    old, new = trained(prior_scale=5.0), trained()
    old.save(tmp_path / "model")
    with pytest.warns(UserWarning, match="prior_scale=5"):
        new.set_parameters(tmp_path / "model")
    np.testing.assert_allclose(new.q_mean_std(OBSERVATIONS), old.q_mean_std(OBSERVATIONS), atol=1e-6)
    assert new.learn(40).q_net.scales.unit == 1


@pytest.mark.parametrize("settings", [{}, {"dueling": True, "noisy": True}])
def test_shared_members_have_the_same_weights_however_many_and_are_saved(settings, tmp_path):
    few, many = (trained(index_dim=3, n_members=n, steps=40, **settings) for n in (4, 400))
    assert len(few.policy.parameters_to_vector()) == len(many.policy.parameters_to_vector())
    assert many.q_net(torch.from_numpy(OBSERVATIONS)).shape == (6, 400, 2)
    few.save(tmp_path / "model")
    few.policy.save(tmp_path / "policy")
    expected = few.q_mean_std(OBSERVATIONS)
    np.testing.assert_array_equal(BootstrappedDQN.load(tmp_path / "model").q_mean_std(OBSERVATIONS), expected)
    assert_close(type(few.policy).load(tmp_path / "policy").state_dict(), few.policy.state_dict())


@pytest.mark.parametrize("settings", [{}, {"index_dim": 2}])
def test_a_traced_run_is_the_eager_one(settings):
    eager, traced = (trained(compile=mode, steps=60, **settings) for mode in (False, "trace"))
    np.testing.assert_allclose(*[x.q_mean_std(OBSERVATIONS) for x in (eager, traced)], rtol=1e-3, atol=1e-3)


def test_q_mean_std():
    inputs = torch.from_numpy(OBSERVATIONS)
    model = trained()
    values = model.q_net(inputs).detach().numpy()
    np.testing.assert_allclose(model.q_mean_std(OBSERVATIONS), [values.mean(1), values.std(1)], atol=1e-5)
    assert model.q_mean_std(OBSERVATIONS[0])[1].shape == (1, 2)
    model = GPBoundedDQN("MlpPolicy", cartpole(), n_members=2, **SMALL).learn(40)
    middle = model.q_net(inputs).detach().numpy()[:, 2:4]
    np.testing.assert_allclose(model.q_mean_std(OBSERVATIONS), [middle.mean(1), middle.std(1)], atol=1e-5)


@pytest.mark.parametrize(
    "make",
    [
        DQN,
        partial(BootstrappedDQN, n_members=3, act="mean"),
        partial(GPBoundedDQN, act="safe", safety_threshold=-1e3, gp_kwargs={"capacity": 16}),
    ],
)
def test_a_slate_may_have_any_size(make):
    env = gym.make("rl_plugins/Recommender-v0")
    model = make("MultiInputPolicy", env, **SLATES, **SMALL).learn(40)
    usual, n = env.reset(seed=0)[0], env.action_space.n
    usual["action_mask"] = np.ones(n, np.int8)
    best = int(model.predict(usual, deterministic=True)[0])

    def slate(rows):
        return usual | {key: usual[key][rows] for key in SLATES.values()}

    other = (best + 1) % n
    assert model.predict(slate([other, best]), deterministic=True)[0] == 1
    long = slate([other] * 2 * n + [best])
    assert model.predict(long, deterministic=True)[0] == 2 * n
    model.exploration_rate = 1.0
    assert model.predict(long, action_masks=np.arange(2 * n + 1) == n + 1)[0] == n + 1
    assert model.predict({key: np.stack([x, x]) for key, x in long.items()})[0].shape == (2,)
    with pytest.raises(ValueError, match="each entry of the mask"):
        model.predict(long | {"action_mask": usual["action_mask"]})


@pytest.mark.parametrize(
    ("settings", "finds_it"),
    [
        ({}, True),
        ({"prior_scale": 5.0}, False),
        ({"exploration_initial_eps": 1, "exploration_final_eps": 1}, False),
    ],
)
def test_members_warm_up_on_candidates_and_find_what_random_picks_do_not(settings, finds_it):
    """A subscription takes 8 of 10 in-depth items: about one random session in 3,000."""
    env = gym.make("rl_plugins/Recommender-v0")
    model = BootstrappedDQN("MultiInputPolicy", env, **SLATES, **SMALL | {"learning_starts": 300}, **settings)
    assert any(model.learn(300).ep_success_buffer) == finds_it


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prior_scale": "large"}, "'auto'"),
        ({"index_dim": 0}, "index_dim"),
        ({"optimism": 3}, "needs index_dim"),
        ({"optimism": 3, "index_dim": 2, "prior_scale": 0}, "a prior"),
        ({"index_dim": 2, "policy_kwargs": {"optimism": 3}}, "not policy_kwargs"),
        ({"policy_kwargs": {"index_dim": 2}}, "not policy_kwargs"),
        ({"index_dim": 2, "n_members": 1}, "n_members >= 2"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        BootstrappedDQN("MlpPolicy", Toy(), **SMALL, **settings)
