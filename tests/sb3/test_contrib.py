"""The calls that users of sb3-contrib's ``MaskablePPO`` and ``RecurrentPPO`` make."""

import inspect

import numpy as np
import pytest
import torch
from sb3_contrib import MaskablePPO, RecurrentPPO
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.env_util import make_vec_env

from rl_plugins.sb3 import PPO
from tests.sb3.test_masks import Strict

SMALL = {"n_steps": 8, "batch_size": 8, "n_epochs": 1, "seed": 0, "device": "cpu"}


def test_a_saved_maskable_ppo_opens_scores_the_same_and_trains_on(tmp_path):
    theirs = MaskablePPO("MlpPolicy", Strict(), **SMALL).learn(8)
    theirs.save(tmp_path / "model")
    ours = PPO.load(tmp_path / "model", Strict(), "cpu")
    seen, actions = torch.eye(4)[:2], torch.tensor([1, 3])
    masks = np.array([[1, 1, 0, 0], [0, 1, 1, 1]], bool)
    for found, expected in zip(
        *(x.policy.evaluate_actions(seen, actions, masks) for x in (ours, theirs)), strict=True
    ):
        torch.testing.assert_close(found, expected)
    found, expected = (
        x.policy.get_distribution(seen, action_masks=masks).distribution for x in (ours, theirs)
    )
    torch.testing.assert_close(found.probs, expected.probs)
    assert ours.policy(seen, action_masks=torch.eye(4)[2:])[0].tolist() == [2, 3]
    assert ours.policy.predict(seen.numpy(), action_masks=np.eye(4)[2:])[0].tolist() == [2, 3]
    callback = MaskableEvalCallback(make_vec_env(Strict), eval_freq=8, verbose=0)
    assert ours.learn(8, callback, reset_num_timesteps=False).num_timesteps == 16
    assert callback.last_mean_reward > 0


def test_learn_takes_use_masking():
    model = PPO(MaskableActorCriticPolicy, Strict(), use_masking=False, **SMALL)
    assert model.learn(16, use_masking=True).num_timesteps == 16
    with pytest.raises(AssertionError, match="illegal"):
        model.learn(64, use_masking=False)
    model = PPO("MlpPolicy", "CartPole-v1", **SMALL)
    with pytest.raises(ValueError, match="has neither action_masks"):
        model.learn(8, use_masking=True)
    assert model.learn(8).num_timesteps == 8


def test_recurrent_policies_and_files_are_refused_by_name(tmp_path):
    RecurrentPPO("MlpLstmPolicy", "CartPole-v1", policy_kwargs={"lstm_hidden_size": 2}).save(
        tmp_path / "model"
    )
    with pytest.raises(TypeError, match="sb3-contrib"):
        PPO.load(tmp_path / "model")
    with pytest.raises(TypeError, match="sb3-contrib"):
        PPO(RecurrentActorCriticPolicy, "CartPole-v1")


def test_a_recurrent_policy_takes_the_state_of_predict():
    model = PPO("MlpLstmPolicy", "CartPole-v1", policy_kwargs={"lstm_hidden_size": 4}, **SMALL)
    policy, seen = model.policy, torch.ones(2, 4)
    state = model.predict(seen.numpy())[1]
    going_on, starting = policy.predict_values(seen, torch.tensor(state[0])), policy.predict_values(seen)
    assert going_on[0] != starting[0]
    assert policy.predict_values(seen, state, [0, 1]).tolist() == [going_on[0].tolist(), starting[1].tolist()]
    action, following = model.predict(seen.numpy(), state, np.array([0, 1]), deterministic=True)
    distribution, found = policy.get_distribution(seen, state, torch.tensor([0.0, 1.0]))
    np.testing.assert_allclose(found[0].detach(), following[0], atol=1e-6)
    assert distribution.mode().tolist() == action.tolist()


@pytest.mark.parametrize(
    ("kind", "differing"), [(MaskablePPO, {}), (RecurrentPPO, {"n_steps": 128, "batch_size": 128})]
)
def test_the_manual_lists_the_defaults_that_differ(kind, differing):
    ours, theirs = (inspect.signature(x).parameters for x in (PPO, kind))
    assert {name: x.default for name, x in theirs.items() if x.default != ours[name].default} == differing
