"""``VecNormalize``'s statistics travel with the weights."""

import io
import pickle
from copy import deepcopy

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3
import torch
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from rl_plugins import sb3
from tests.sb3.runs import counters, each, tiny


def normalized(algorithm, **settings):
    return VecNormalize(counters(algorithm), **settings)


def saved(model):
    model.save(file := io.BytesIO())
    return io.BytesIO(file.getvalue())


def moments(normalizer):
    parts = (normalizer.obs_rms, normalizer.ret_rms)
    return [np.asarray(x).tolist() for part in parts for x in (part.mean, part.var, part.count)]


@each([sb3.A2C, sb3.SAC, sb3.PEARL])
def test_a_file_restores_its_statistics_or_refuses_a_raw_environment(algorithm):
    model = tiny(algorithm, env := normalized(algorithm, clip_obs=3.0)).learn(24)
    alone = algorithm.load(saved(model)).get_normalizer()
    assert moments(deepcopy(alone)) == moments(env) and not hasattr(alone, "missing")
    resumed = algorithm.load(saved(algorithm.load(saved(model))), fresh := normalized(algorithm))
    assert moments(fresh) == moments(env) and fresh.clip_obs == 3
    resumed.learn(8, reset_num_timesteps=False)
    assert moments(algorithm.load(saved(resumed)).get_normalizer()) == moments(fresh) != moments(env)
    for attempt in (
        lambda raw: algorithm.load(saved(model), raw),
        model.set_env,
        lambda raw: evaluate_policy(model, raw),
    ):
        with pytest.raises(ValueError, match="trained on normalized observations"):
            attempt(counters(algorithm))
    assert model.get_env() is env


def test_a_checkpoint_exports_plays_and_restores_with_the_statistics_of_its_own_time(tmp_path):
    class Noting(CheckpointCallback):
        def _on_step(self):
            if self.n_calls == 6:
                self.then = deepcopy(self.training_env)
            return super()._on_step()

    model = tiny(sb3.SAC, env := normalized(sb3.SAC)).learn(60, callback := Noting(6, tmp_path))
    then, last, path = callback.then, moments(env), tmp_path / "rl_model_12_steps.zip"
    early, raw = sb3.SAC.load(path), np.float32([[3, 2, 1]])
    expected = early.predict(then.normalize_obs(raw), deterministic=True)[0]
    assert abs(expected - early.predict(env.normalize_obs(raw), deterministic=True)[0]) > 1e-3
    np.testing.assert_allclose(early.export()(torch.tensor(raw), (), torch.ones(1))[0], expected, atol=1e-6)
    with pytest.raises(ValueError, match="statistics differ"):
        early.export(env)

    seen, other = [], normalized(sb3.SAC, training=False)
    early.policy.predict = lambda x, *_: (
        seen.append(x == then.normalize_obs(other.old_obs)) or (x[:, :1] * 0, None)
    )
    evaluate_policy(early, other, 2)
    assert len(seen) == 5 and np.all(seen)

    sb3.SAC.load(path, env)  # the model that trains there keeps its own
    assert moments(env) == moments(then) and moments(sb3.SAC.load(saved(model)).get_normalizer()) == last
    model.learn(0, reset_num_timesteps=False)
    assert moments(env) == last
    model.set_parameters(path)
    assert moments(env) == moments(model.get_normalizer()) == moments(then)


def test_dict_statistics_survive_pickling_and_shared_moments_stay_shared():
    def make():
        space = gym.spaces.Dict(x=gym.spaces.Box(-9, 9, (4,)), k=gym.spaces.Discrete(2))
        return gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda x: {"x": x, "k": 1}, space)

    env, other = (VecNormalize(make_vec_env(make), norm_obs_keys=["x"]) for _ in range(2))
    other.obs_rms = env.obs_rms
    model = sb3.A2C("MultiInputPolicy", env, device="cpu").learn(10)
    sb3.A2C.load(saved(model), env)
    assert other.obs_rms is env.obs_rms
    seen = {"x": np.ones(4, np.float32), "k": 1}
    found = pickle.loads(pickle.dumps(sb3.A2C.load(saved(model)))).get_normalizer().normalize_obs(seen)
    assert found["x"].tolist() == env.normalize_obs(seen)["x"].tolist() and found["k"] == 1


def test_weights_that_read_raw_observations_refuse_normalized_ones():
    model = tiny(sb3.A2C, normalized(sb3.A2C, norm_obs=False)).learn(16)
    assert sb3.A2C.load(saved(model), counters(sb3.A2C)).learn(8).num_timesteps == 8
    with pytest.raises(ValueError, match="trained on raw observations"):
        sb3.A2C.load(saved(model), normalized(sb3.A2C))
    with pytest.raises(ValueError, match="trained on raw observations"):
        tiny(sb3.A2C, normalized(sb3.A2C)).set_parameters(saved(model))


def test_a_file_of_sb3s_needs_its_statistics():
    theirs = stable_baselines3.A2C("MlpPolicy", env := normalized(sb3.A2C), device="cpu").learn(10)
    with pytest.raises(ValueError, match="does not say"):
        sb3.A2C.load(saved(theirs)).export()
    with pytest.raises(ValueError, match="trained under VecNormalize"):
        sb3.A2C.load(saved(theirs), counters(sb3.A2C))
    with pytest.raises(ValueError, match="this VecNormalize is new"):
        sb3.A2C.load(saved(theirs), normalized(sb3.A2C)).learn(10)
    assert moments(sb3.A2C.load(saved(sb3.A2C.load(saved(theirs), env))).get_normalizer()) == moments(env)
