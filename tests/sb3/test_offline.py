"""``learn_offline``: what it learns, from which forms of log, and what it refuses."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import VecNormalize
from tensordict import TensorDict
from torchrl.envs import GymEnv

from rl_plugins.sb3 import DQN, SAC, BootstrappedDQN, GPBoundedDQN, VecRecorder
from tests.support import Toy, tabular_steps

CHAIN = (spaces.Discrete(5), spaces.Discrete(2))
SMALL = {"buffer_size": 200, "batch_size": 32, "target_update_interval": 10, "gamma": 0.9, "seed": 0}
TINY = {**SMALL, "learning_rate": 1e-2, "policy_kwargs": {"net_arch": [16]}}
pytestmark = pytest.mark.filterwarnings("error::UserWarning:rl_plugins")


def chain(actions=(0, 1), reward=1.0):
    """Either action moves on, and the fourth step pays."""
    state, action = np.tile(range(4), len(actions)), np.repeat(actions, 4).tolist()
    ended = (state == 3).tolist()
    return tabular_steps(state.tolist(), action, [reward * x for x in ended], (state + 1).tolist(), ended)


def values(model):
    if type(model) is DQN:
        return model.q_net(torch.arange(4)).detach().numpy()
    return model.q_mean_std(np.arange(4))[0]


@pytest.mark.parametrize(
    "make",
    [DQN, partial(BootstrappedDQN, n_members=3, mask_probability=1), GPBoundedDQN],
)
def test_values_look_far_ahead_and_training_goes_on_online(make, tmp_path):
    model = make("MlpPolicy", CHAIN, **TINY | {"learning_rate": lambda left: 1e-2 * left})
    model.learn_offline(chain(), 400, pessimism=0)
    np.testing.assert_allclose(values(model), np.c_[[0.729, 0.81, 0.9, 1]].repeat(2, 1), atol=0.05)
    assert make is not GPBoundedDQN or model.reward_model.gp.n_absorbed == 8
    with pytest.raises(ValueError, match="set_env"):
        model.learn(8)
    model.save(tmp_path / "model")
    assert type(model).load(tmp_path / "model").learn_offline(chain(), 2)._n_updates == 402
    model.set_env(Toy(CHAIN[0]))
    assert model.learn(8).replay_buffer.size() == 16


@pytest.mark.parametrize("reward", [-0.1, -10.0])
def test_pessimism_keeps_to_the_actions_of_the_log(reward):
    make = partial(DQN, "MlpPolicy", CHAIN, compile="trace", **TINY)
    plain, pessimistic = (make().learn_offline(chain([1], reward), 60, pessimism=x) for x in (0, 1))
    assert values(plain)[3].argmax() == 0 and values(pessimistic).argmax(-1).all()
    assert "loss_pessimism" not in pessimistic.learner.loss.out_keys


def test_sac_learns_the_best_action_or_keeps_to_the_log():
    action, seen = torch.linspace(0, 10, 100)[:, None], torch.zeros(100, 1)
    following = {"observation": seen, "reward": 9 + action / 10, "done": torch.ones(100, dtype=torch.bool)}
    log = TensorDict(observation=seen, action=action, next=following, batch_size=[100])
    pair = (spaces.Box(-1, 1, (1,)), spaces.Box(0, 10, (1,)))
    make = partial(SAC, "MlpPolicy", pair, ent_coef=1e-3, **{**TINY, "learning_rate": 3e-2})
    free, held = (make().learn_offline(log, 150, pessimism=x) for x in (0, 1))
    np.testing.assert_allclose(free.replay_buffer.actions[:100, 0], action / 5 - 1, atol=1e-6)
    assert free.predict([0], deterministic=True)[0] > 9
    assert held.predict([0], deterministic=True)[0] == pytest.approx(5, abs=1)
    with pytest.raises(ValueError, match=r"row 50: action 10\.1\d* is outside Box"):
        make().learn_offline(log.set("action", 2 * action), 1)


@pytest.mark.parametrize(
    ("policy", "space"),
    [
        ("MlpPolicy", spaces.Discrete(4, start=3)),
        ("MlpPolicy", spaces.MultiDiscrete([2, 3])),
        ("MlpPolicy", spaces.Box(-1, 1, ())),
        ("CnnPolicy", spaces.Box(0, 255, (36, 36, 1), np.uint8)),
        ("MultiInputPolicy", spaces.Dict({"a.b": spaces.Discrete(4), "c": spaces.Box(-1, 1, (2,))})),
    ],
)
def test_a_recording_is_stored_as_the_environments_steps_are(policy, space, tmp_path):
    env = VecRecorder(make_vec_env(partial(Toy, space), 2, seed=0), tmp_path, 40)
    online = DQN(policy, env, **SMALL).learn(40)
    env.close()
    offline = DQN(policy, make_vec_env(partial(Toy, space), 2), **SMALL).learn_offline(tmp_path, 0)
    assert_same_steps(offline.replay_buffer, online.replay_buffer)


def assert_same_steps(found, expected):
    for name in ("observations", "next_observations", "actions", "rewards"):
        np.testing.assert_equal(getattr(found, name), getattr(expected, name))
    np.testing.assert_equal(found.dones > found.timeouts, expected.dones > expected.timeouts)


def test_a_minari_data_set(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    ends = {"terminations": [False] * 3 + [True], "truncations": [False] * 4}
    episodes = [
        EpisodeBuffer(observations=[2, 3, 4, 5, 6], actions=[action] * 4, rewards=[0, 0, 0, 1.0], **ends)
        for action in (-1, 0)
    ]
    own = {"observation_space": spaces.Discrete(5, start=2), "action_space": spaces.Discrete(2, start=-1)}
    minari.create_dataset_from_buffers("chain-v0", episodes, **own)
    model = DQN("MlpPolicy", tuple(own.values()), **SMALL).learn_offline(minari.load_dataset("chain-v0"), 0)
    expected = DQN("MlpPolicy", CHAIN, **SMALL).learn_offline(chain(), 0)
    assert_same_steps(model.replay_buffer, expected.replay_buffer)


def test_minari_infos_that_only_some_episodes_have_and_observations_of_another_kind(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    step = {"actions": [0], "rewards": [1.0], "terminations": [False], "truncations": [True]}

    def dataset(name, infos, observations=(0, 1), space=CHAIN[0]):
        episodes = [EpisodeBuffer(observations=observations, infos=x, **step) for x in infos]
        own = {"observation_space": space, "action_space": CHAIN[1]}
        return minari.create_dataset_from_buffers(f"{name}-v0", episodes, **own)

    model = GPBoundedDQN("MlpPolicy", CHAIN, **SMALL)
    model.learn_offline(dataset("hidden", [{}, {"reward_observed": np.zeros(2, bool)}], [0, 1]), 0)
    assert model.replay_buffer.reward_observed[:2, 0].tolist() == [True, False]
    with pytest.raises(ValueError, match="episode 0 lack 'action_mask'"):
        model.learn_offline(dataset("masked", [{}, {"action_mask": np.ones((2, 2), bool)}], [0, 1]), 0)
    with pytest.raises(ValueError, match=r"observations have the parts \['x'\]"):
        model.learn_offline(dataset("parts", [{}], {"x": np.arange(2)}, spaces.Dict(x=CHAIN[0])), 0)


def test_the_defaults_carry_a_reward_back_and_keep_to_the_log():
    model = DQN("MlpPolicy", CHAIN, buffer_size=4, seed=0, compile="trace").learn_offline(chain([1]), 300)
    assert values(model)[0, 1] > 0.9 and values(model).argmax(-1).all()


@pytest.mark.parametrize(("kind", "online"), [(DQN, 1e-4), (SAC, 3e-4)])
def test_only_a_learning_rate_that_nobody_chose_is_replaced(kind, online, tmp_path):
    log = chain() if kind is DQN else chain().set("action", torch.zeros(8, 1))
    pair = (CHAIN[0], CHAIN[1] if kind is DQN else spaces.Box(-1, 1, (1,)))
    for given, expected in (({}, 1e-3), ({"learning_rate": online}, online)):
        kind("MlpPolicy", pair, policy_kwargs={"net_arch": [4]}, **SMALL, **given).save(tmp_path / "model")
        model = kind.load(tmp_path / "model").learn_offline(log, 1)
        assert model.learner.optimizer.param_groups[0]["lr"] == expected and model.lr_schedule(1) == online


def test_unobserved_rewards_in_a_loaded_buffer_are_refused(tmp_path):
    log = chain().set(("next", "reward_observed"), torch.arange(8) > 0)
    GPBoundedDQN("MlpPolicy", CHAIN, **SMALL).learn_offline(log, 0).save_replay_buffer(tmp_path / "buffer")
    model = DQN("MlpPolicy", CHAIN, **SMALL)
    model.load_replay_buffer(tmp_path / "buffer")
    with pytest.raises(ValueError, match="replay buffer marks 1 rewards"):
        model.learn_offline(None, 1)
    with pytest.raises(ValueError, match="replay buffer marks 1 rewards"):
        model.learn(1)


def test_logs_with_and_without_masks_are_not_mixed():
    masked = chain().set(("next", "action_mask"), torch.ones(8, 2))
    for first, second in ((masked, chain()), (chain(), masked)):
        model = DQN("MlpPolicy", CHAIN, **SMALL).learn_offline(first, 0)
        with pytest.raises(ValueError, match="action masks"):
            model.learn_offline(second, 0)
        assert model.learn_offline(None, 1).replay_buffer.size() == 8


def test_a_torchrl_rollout_with_one_hot_values():
    log = GymEnv("FrozenLake-v1").rollout(20, break_when_any_done=False)
    buffer = DQN("MlpPolicy", "FrozenLake-v1", **SMALL).learn_offline(log.reshape(2, 10), 0).replay_buffer
    assert buffer.actions[:20].ravel().tolist() == log["action"].long().argmax(-1).tolist()
    assert buffer.observations[:20].ravel().tolist() == log["observation"].long().argmax(-1).tolist()


def test_n_step_returns_stop_where_the_log_jumps():
    buffer = (
        DQN("MlpPolicy", CHAIN, n_steps=3, **SMALL)
        .learn_offline(chain()[[0, 1, 3, 1, 2, 3, 0]], 0)
        .replay_buffer
    )
    draw = buffer.draw(200)
    assert dict(zip(draw.first[0], draw.length, strict=True)) == dict(enumerate([2, 1, 1, 3, 2, 1, 1]))


def test_costs_masks_and_withheld_rewards_come_along():
    log = chain().update({("next", "action_mask"): torch.tensor([[True, False]] * 8)})
    log["next", "reward_observed"], log["next", "reward"][0] = torch.arange(8) > 0, torch.nan
    model = GPBoundedDQN("MlpPolicy", CHAIN, cost_key="risk", **SMALL)
    with pytest.raises(ValueError, match="risk"):
        model.learn_offline(log, 0)
    buffer = model.learn_offline(log.set(("next", "risk"), torch.arange(8.0)), 25).replay_buffer
    assert buffer.costs[:8, 0].tolist() == list(range(8)) and model.reward_model.gp.n_observations == 7
    assert buffer.next_action_masks[:4, 0, 1].tolist() == [False, False, False, True]


def test_a_small_second_log_is_measured():
    model = BootstrappedDQN("MlpPolicy", CHAIN, n_members=2, **SMALL).learn_offline(chain().repeat(20), 0)
    assert model.learn_offline(chain(reward=50.0), 0).q_net.scales.high == 50


def test_a_nested_part_is_not_confused_with_the_action():
    log = chain()
    for part in (log, log["next"]):
        part["observation"] = TensorDict(action=part["observation"], batch_size=[8])
    model = DQN("MultiInputPolicy", (spaces.Dict(action=CHAIN[0]), CHAIN[1]), **SMALL).learn_offline(log, 0)
    assert model.replay_buffer.observations["action"][:4].ravel().tolist() == [0, 1, 2, 3]


def test_vec_normalize_learns_its_statistics_from_the_log(tmp_path):
    env, log = VecNormalize(make_vec_env("CartPole-v1")), GymEnv("CartPole-v1").rollout(8)
    DQN("MlpPolicy", env, **SMALL).learn_offline(log, 0).save(tmp_path / "model")
    with pytest.raises(ValueError, match="VecNormalize"):
        DQN.load(tmp_path / "model").learn_offline(log, 0)
    np.testing.assert_allclose(env.obs_rms.mean, log["observation"].mean(0), atol=1e-4)
    assert env.ret_rms.mean == pytest.approx(np.cumsum(0.99 ** np.arange(len(log))).mean(), rel=1e-3)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        (("next", "reward"), torch.nan, r"Dataset row 5: \('next', 'reward'\) nan is not finite"),
        ("action", 2, r"^Dataset row 5: action 2.0 is outside Discrete\(2\)\.$"),
        ("action", 0.5, "row 5: action 0.5"),
        (("next", "observation"), -1, r"row 5: \('next', 'observation'\) -1"),
        (("next", "terminated"), 2, "row 5: .* neither true nor false"),
        ("observation", None, "no 'observation'"),
        ("action", torch.zeros(8, 3), r"action has the shape \(8, 3\)"),
        ("action", torch.ones(8, 2), "row 0: .* not one-hot"),
        ("action_mask", torch.tensor([[1, 0]] * 8), "row 4: action 1 is forbidden"),
        (("next", "action_mask"), torch.zeros(8, 2), "row 0: .* allows no action"),
        ("action_mask", torch.ones(8, 2), "no such mask under 'next'"),
        (("next", "reward_observed"), torch.arange(8) > 2, "3 rewards as not observed.*GPBoundedDQN"),
        ("n_step_discount", torch.ones(8), "n-step"),
    ],
)
def test_a_malformed_log_is_refused_whole(key, value, message):
    model, log = DQN("MlpPolicy", CHAIN, **SMALL), chain().float().apply(lambda x: x.float())
    if value is None:
        del log[key]
    elif torch.is_tensor(value):
        log[key] = value
    else:
        log[key][5] = value
    with pytest.raises(ValueError, match=message):
        model.learn_offline(log, 1)
    assert model.replay_buffer.size() == 0


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"data": None}, ValueError, "empty"),
        ({"data": TensorDict(action=[0])}, ValueError, "batch_size"),
        ({"data": [1]}, TypeError, "TensorDict"),
        ({"data": "chain-v0"}, FileNotFoundError, "load_dataset"),
        ({"data": chain().repeat(30)}, ValueError, "buffer_size=200"),
        ({"gradient_steps": -1}, ValueError, "gradient_steps"),
        ({"pessimism": -1}, ValueError, "pessimism"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        DQN("MlpPolicy", CHAIN, **SMALL).learn_offline(**{"data": chain(), "gradient_steps": 1, **arguments})


def test_logs_and_progress(tmp_path, capsys):
    model = DQN("MlpPolicy", gym.make("FrozenLake-v1"), **{**SMALL, "target_update_interval": 12})
    model.set_logger(configure(str(tmp_path), ["csv"]))
    model.learn_offline(chain(), 5, log_interval=2, progress_bar=True)
    logs = np.genfromtxt(tmp_path / "progress.csv", delimiter=",", names=True)
    assert logs["trainn_updates"].tolist() == [2, 4, 5] and "5/5" in capsys.readouterr().err
    with pytest.warns(UserWarning, match="learn_offline"):
        model.train(16, 8)
