"""Undoing ``VecNormalize``, for options and for the GP."""

import numpy as np
import pytest
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from rl_plugins import sb3
from rl_plugins.sb3.common.io.statistics import normalization_statistics, unnormalized


def frozen_normalizer():
    env = VecNormalize(make_vec_env("MountainCar-v0"), training=False, clip_obs=2.0, epsilon=0)
    env.obs_rms.mean[:], env.obs_rms.var[:] = [1, -1], [0.01, 9]
    return env


def test_clipped_values_are_named_by_their_side_unless_they_are_the_latest():
    env = frozen_normalizer()
    statistics, latest = normalization_statistics(env, env.observation_space), env.reset()
    found, lost = unnormalized({None: np.float32([[2, 1 / 3], [0.5, -2]])}, statistics, env)
    np.testing.assert_allclose(found[None], [[1.2, 0], [1.05, -7]])  # and so the 0 is exact
    assert lost[None].tolist() == [[1, 0], [0, -1]]
    found, lost = unnormalized({None: latest}, statistics, env)
    assert latest[0, 0] == -2 and not lost and np.array_equal(found[None], env.get_original_obs())


def test_the_gp_judges_the_true_observation_or_none(tmp_path):
    def watched(model):
        def action_bounds(observation, *_):
            judged.append(observation.numpy().copy())
            return torch.zeros(len(observation), 3), torch.ones(len(observation), 3)

        model.reward_model.action_bounds = action_bounds
        return model

    judged, env, other = [], frozen_normalizer(), frozen_normalizer()  # every position is clipped
    model = watched(sb3.GPBoundedDQN("MlpPolicy", env, safety_threshold=-2.0, seed=0)).learn(1)
    np.testing.assert_array_equal(judged[0], model.replay_buffer.observations[0])
    model.save(tmp_path / "model")
    for each in (model, watched(sb3.GPBoundedDQN.load(tmp_path / "model"))):
        each.predict(np.float32([1, 1]))
        np.testing.assert_allclose(judged[-1], [[1.1, 2]], rtol=1e-6)
        for query in (each.predict, each.reward_bounds):
            with pytest.raises(ValueError, match="has clipped"):
                query(other.reset())
        with each.masks_from(other):
            each.predict(other.reset())
        np.testing.assert_array_equal(judged[-1], other.get_original_obs())
    evaluate_policy(model, other, 1)
    assert max(observation[0, 0] for observation in judged[-200:]) < 0.6  # clipping would give 0.8
