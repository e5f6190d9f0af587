"""DQN, SAC and XQC train to the same weights in both hosts."""

from functools import partial

import gymnasium as gym
import pytest
import torch
from stable_baselines3.common.env_util import make_vec_env
from torchrl.envs import GymWrapper, SerialEnv

from rl_plugins import recipes, sb3
from tests.recipes.parity import assert_same_training, tensors

SMALL = {"learning_starts": 8, "batch_size": 8, "buffer_size": 50, "learning_rate": 3e-3}


def short(name):
    return gym.make(name, max_episode_steps=6)


def both(name, env, policy="MlpPolicy", **settings):
    settings = {"policy_kwargs": {"net_arch": [4]}, "seed": 0, **settings}
    model = getattr(sb3, name)(policy, make_vec_env(partial(short, env), 2), device="cpu", **settings)
    envs = SerialEnv(2, lambda: GymWrapper(short(env), categorical_action_encoding=True))
    return model, getattr(recipes, name)(envs, **settings)


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("CartPole-v1", {"balanced": True, "tau": 0.5, "gradient_steps": -1}),
        ("CartPole-v1", {"double": True, "dueling": True, "noisy": True, "prioritized": True, "n_steps": 3}),
        ("rl_plugins/Recommender-v0", {"action_mask_key": "action_mask", "candidate_key": "candidates"}),
    ],
)
def test_dqn(env, settings):
    policy = "MultiInputPolicy" if "candidate_key" in settings else "MlpPolicy"
    model, recipe = both("DQN", env, policy, target_update_interval=10, **SMALL, **settings)
    assert_same_training(
        model, recipe, lambda: zip(tensors(model.policy), tensors(recipe.networks), strict=True), 80
    )


def test_xqc():
    model, recipe = both("XQC", "rl_plugins/HeatedTank-v0", "MultiInputPolicy", n_steps=2, **SMALL)
    assert_same_training(
        model, recipe, lambda: zip(tensors(model.policy), tensors(recipe.networks), strict=True), 40
    )


def test_sac():
    settings = {"n_steps": 2, "critic_learning_rate": recipes.Linear(1e-2, 0), "ent_coef": "auto_0.5"}
    model, recipe = both("SAC", "Pendulum-v1", **SMALL, **settings)

    def pairs():
        """SB3 has a layer each for the mean and for σ, and a network for each critic."""
        ours, actor = recipe.networks, model.actor
        *hidden, weight, bias = tensors(ours.actor)
        yield from zip(tensors(actor.latent_pi), hidden, strict=True)
        for i, layer in enumerate((actor.mu, actor.log_std)):
            yield from ((layer.weight, weight[i]), (layer.bias, bias[i]))
        for name in ("critic", "critic_target"):
            for i, network in enumerate(getattr(model, name).q_networks):
                for theirs, stacked in zip(tensors(network), tensors(getattr(ours, name)), strict=True):
                    yield theirs.T if theirs.ndim == 2 else theirs, stacked[i]
        yield model.log_ent_coef, ours.log_alpha

    assert_same_training(model, recipe, pairs, 40)
    assert torch.equal(
        recipe.buffer[:]["next", "reward"].flatten(), torch.tensor(model.replay_buffer.rewards).flatten()[:40]
    )
