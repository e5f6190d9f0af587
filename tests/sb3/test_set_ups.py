"""Environments as people write them, settings as sweeps give them, and machines unlike this one."""

import shutil
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.torch_layers import NatureCNN
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnvWrapper, VecFrameStack, VecNormalize
from torch.utils._python_dispatch import TorchDispatchMode

from rl_plugins import sb3
from tests.sb3.runs import (
    OFF_POLICY,
    Counter,
    assert_same,
    counters,
    each,
    stored,
    tiny,
    weights,
)
from tests.sb3.test_contract import SETTINGS, brightness, on_four, toy


class Reusing(gym.Wrapper):
    """Returns one array, and one ``info`` that all environments share."""

    def __init__(self, env, info):
        super().__init__(env)
        self.array, self.info = np.zeros(3, np.float32), info

    def reset(self, **kwargs):
        self.array[:] = self.env.reset(**kwargs)[0]
        return self.array, self.info

    def step(self, action):
        self.array[:], *outcome, _ = self.env.step(action)
        return self.array, *outcome, self.info


class OneBuffer(VecEnvWrapper):
    outcome = None

    def reset(self):
        if self.outcome is None:
            self.outcome = [self.venv.reset(), np.zeros(2, np.float32), np.zeros(2, bool)]
        else:
            self.outcome[0][:] = self.venv.reset()
        return self.outcome[0]

    def step_wait(self):
        self.outcome[0][:], self.outcome[1][:], self.outcome[2][:], infos = self.venv.step_wait()
        return *self.outcome, infos


@on_four
def test_reused_arrays_and_infos_give_the_run_of_a_clean_environment(algorithm):
    clean, info = tiny(algorithm).learn(40), {}
    for env in (make_vec_env(lambda: Reusing(Counter(algorithm), info), 2), OneBuffer(counters(algorithm))):
        model = tiny(algorithm, env).learn(40)
        assert_same(weights(model), weights(clean))
        assert [x["r"] for x in model.ep_info_buffer] == [x["r"] for x in clean.ep_info_buffer]
        assert not any("step" in vars(each) for each in env.unwrapped.envs)


def test_in_a_subprocess_a_reused_info_and_a_reused_array_are_mended():
    options = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}}
    env = make_vec_env(lambda: Reusing(Counter(sb3.DQN, length=3), {}), 1, **options)
    model = tiny(sb3.DQN, env).learn(36)
    env.close()
    buffer = model.replay_buffer
    steps = (buffer.next_observations - buffer.observations)[:36, 0, :2]
    assert steps.tolist() == [[0, 1]] * 36 and len(model.ep_info_buffer) == 12


class Doubling(VecEnvWrapper):
    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        observations, rewards, *rest = self.venv.step_wait()
        return observations, 2 * rewards, *rest


@each(OFF_POLICY)
def test_wrappers_outside_vec_normalize_are_stored_or_named(algorithm):
    def wrapped(inner):
        return Doubling(VecFrameStack(inner(counters(algorithm)), 2))

    plain, idle = (
        tiny(algorithm, wrapped(inner)).learn(24)
        for inner in (lambda env: env, partial(VecNormalize, norm_obs=False, norm_reward=False))
    )
    assert_same(stored(idle), stored(plain))
    for what, settings in {"observations": {"norm_reward": False}, "rewards": {"norm_obs": False}}.items():
        with pytest.raises(ValueError, match=f"outside VecNormalize changes the {what}"):
            tiny(algorithm, wrapped(partial(VecNormalize, **settings))).learn(24)


def with_space(algorithm, space, policy, inner=lambda env: env, **settings):
    return tiny(algorithm, inner(make_vec_env(toy(algorithm, space), 2)), policy, **settings)


@on_four
@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(0, 255, (7, 7, 3), np.uint8),
        spaces.Box(0, 1, (10, 10, 4), bool),
        spaces.Dict(image=spaces.Box(0, 255, (5, 20, 3), np.uint8), speed=spaces.Box(-1, 1, (2,))),
    ],
    ids=["MiniGrid", "MinAtar", "Dict"],
)
def test_small_images_get_a_small_cnn(algorithm, space, tmp_path):
    policy = "MultiInputPolicy" if isinstance(space, spaces.Dict) else "CnnPolicy"
    features = {"gp_features": brightness} if algorithm is sb3.GPBoundedDQN else {}
    model = with_space(algorithm, space, policy, partial(VecNormalize, norm_obs=False), **features)
    model.learn(24).save(tmp_path / "model")
    channels = {x.cnn[0].in_channels for x in model.policy.modules() if isinstance(x, sb3.SmallCNN)}
    assert channels == {4 if space.dtype == bool else 3}
    assert_same(weights(algorithm.load(tmp_path / "model")), weights(model))


@pytest.mark.parametrize(("side", "kind"), [(1, sb3.SmallCNN), (35, sb3.SmallCNN), (36, NatureCNN)])
def test_sb3s_cnn_stays_wherever_it_fits(side, kind):
    space = spaces.Box(0, 255, (1, side, 40), np.uint8)
    model = with_space(sb3.A2C, space, "CnnPolicy")
    assert type(model.policy.features_extractor) is kind and model.predict(space.sample())[0] in (0, 1)


@on_four
def test_any_name_serves_as_a_key(algorithm):
    def run(names):
        space = spaces.Dict([(name, spaces.Box(-1, 1, (1,), seed=i)) for i, name in enumerate(names)])
        model = with_space(algorithm, space, "MultiInputPolicy").learn(24)
        assert model.predict(space.sample())[0].shape == model.action_space.shape
        return list(weights(model).values())

    names = [
        "items",
        "keys",
        "training",
        "next",
        "batch_size",
        "observation",
        "a.b",
        "",
        "é 1",
        "_x",
        "names",
    ]
    for found, expected in zip(run(names), run("abcdefghijk"), strict=True):
        np.testing.assert_array_equal(found, expected)


def test_keys_that_collide_are_named():
    with pytest.raises(ValueError, match="rename one"):
        with_space(
            sb3.PPO, spaces.Dict({"a.b": spaces.Discrete(2), "a_b": spaces.Discrete(2)}), "MultiInputPolicy"
        )


@each([sb3.SAC, sb3.PEARL, sb3.VariBAD, sb3.PPO, sb3.OptionCritic])
def test_bounds_that_are_unbounded_in_practice(algorithm):
    def make(bound):
        return tiny(algorithm, counters(algorithm, action_space=spaces.Box(-bound, bound, (1,))))

    if algorithm in (sb3.PPO, sb3.OptionCritic):  # their Gaussians then keep the environment's units
        assert np.abs(make(3e38).learn(16).rollout_buffer.actions).max() < 10
        return
    with pytest.raises(ValueError, match="unbounded in practice"):
        make(np.finfo(np.float32).max).learn(16)
    assert np.abs(make(1e9).learn(2).predict(np.ones(3))[0]) > 1e3  # a gigawatt is a real bound


def as_numpy(value):
    if isinstance(value, dict):
        return {key: as_numpy(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(as_numpy, value))
    return np.array(value)[()] if isinstance(value, int | float | str) else value


@on_four
def test_numpy_scalars_give_the_same_run_and_a_file_that_loads(algorithm, tmp_path):
    optimizer = {"betas": (0.5, 0.9), "eps": 1e-4, "weight_decay": 0.01, "amsgrad": True}
    nested = {"net_arch": [4, 3], "optimizer_class": torch.optim.Adam, "optimizer_kwargs": optimizer}
    settings = {
        **SETTINGS[algorithm],
        "seed": 1,
        "gamma": 0.9,
        "learning_rate": 1e-3,
        "policy_kwargs": nested,
    }
    expected, model = (tiny(algorithm, **x).learn(n) for x, n in ((settings, 24), as_numpy((settings, 24))))
    assert_same(weights(model), weights(expected))
    model.save(tmp_path / "model")
    loaded = algorithm.load(tmp_path / "model", counters(algorithm), seed=np.int64(2), gamma=np.float32(0.5))
    loaded.learn(np.int64(16), log_interval=np.int64(1)).save(tmp_path / "model")
    assert algorithm.load(tmp_path / "model").gamma == 0.5


class NoDoubles(TorchDispatchMode):
    """Stands in for Apple's MPS."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if operator not in (torch.ops.aten.rand.default, torch.ops.aten.detach.default):  # rows, for NumPy
            assert getattr(result, "dtype", None) != torch.float64, operator
        return result


@each(kind for kind in SETTINGS if kind is not sb3.GPBoundedDQN)
def test_nothing_is_computed_in_float64(algorithm, tmp_path):
    model = tiny(algorithm, VecNormalize(counters(algorithm)))
    model.set_logger(configure(str(tmp_path), ["csv"]))
    with NoDoubles():
        model.learn(32, log_interval=1).predict(np.ones(3, np.float32))
    assert "train/loss" in (tmp_path / "progress.csv").read_text()


def test_a_finished_save_survives_a_refused_rename(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError("in use")

    model, path = tiny(sb3.A2C), tmp_path / "model.zip"
    model.save(path)
    monkeypatch.setattr("pathlib.Path.replace", refuse)
    model.learn(8).save(path)
    assert [sb3.A2C.load(file).num_timesteps for file in tmp_path.iterdir()] == [8]
    monkeypatch.setattr(shutil, "copyfile", refuse)
    with pytest.raises(PermissionError, match="The new file is") as caught:
        model.learn(16).save(path)
    assert sb3.A2C.load(str(caught.value).rpartition(" is ")[2][:-1]).num_timesteps == 16
    assert sb3.A2C.load(path).num_timesteps == 8
