"""Tiny models of every SB3 class, and environments that show a false transition."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from tensordict import TensorDictBase

from rl_plugins import sb3
from tests.sb3.test_contract import META, SETTINGS

OFF_POLICY = [kind for kind in SETTINGS if issubclass(kind, OffPolicyAlgorithm)]


def each(algorithms):
    return pytest.mark.parametrize("algorithm", list(algorithms), ids=lambda kind: kind.__name__)


every_algorithm = each(SETTINGS)


class Counter(gym.Env):
    """Shows (episode, step, noise), and pays by the action. Episodes time out and terminate in turn.

    ``spoil(env, outcome)`` may change what a step returns.
    """

    def __init__(self, algorithm, length=5, spoil=None, action_space=None):
        self.observation_space = spaces.Box(-1e3, 1e3, (3,))
        usual = spaces.Box(-1, 1, (1,)) if algorithm in (sb3.SAC, sb3.XQC) else spaces.Discrete(3)
        self.action_space = usual if action_space is None else action_space
        self.length, self.spoil = length, spoil
        self.episode = self.t = self.steps = 0

    def observe(self):
        return np.array([self.episode, self.t, self.np_random.integers(4)], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.t = self.episode + 1, 0
        return self.observe(), {}

    def step(self, action):
        self.t, self.steps = self.t + 1, self.steps + 1
        ended, odd = self.t == self.length, self.episode % 2 == 1
        reward = float(np.floor(2 * np.sum(action)))
        outcome = [self.observe(), reward, ended and not odd, ended and odd, {}]
        if self.spoil is not None:
            self.spoil(self, outcome)
        return tuple(outcome)


def counters(algorithm, n_envs=2, **kwargs):
    return make_vec_env(lambda: Counter(algorithm, **kwargs), n_envs)


def tiny(algorithm, env=None, policy="MlpPolicy", **kwargs):
    settings = {"seed": 0, "device": "cpu", "policy_kwargs": {"net_arch": [4]}, **SETTINGS[algorithm]}
    if algorithm is sb3.GPBoundedDQN:  # a fit takes longer than the rest of a run
        settings["gp_kwargs"] = {**settings["gp_kwargs"], "fit_interval": None}
    if algorithm is sb3.DQN:  # Huber's gradient would hide a change in a large error
        settings["loss_function"] = "l2"
    return algorithm(policy, counters(algorithm) if env is None else env, **{**settings, **kwargs})


def leaves(value, path=""):
    """Every tensor, array and number within ``value``, by path."""
    if isinstance(value, dict | TensorDictBase):
        return {k: x for key, part in value.items() for k, x in leaves(part, f"{path}/{key}").items()}
    if isinstance(value, torch.Tensor | np.ndarray | int | float):
        return {path: np.array(value.detach().numpy() if isinstance(value, torch.Tensor) else value)}
    return {}


def weights(model):
    """The networks, targets, priors, optimizers, α and GP."""
    state = model.get_parameters()
    state = {name: part["state"] if name.endswith("optimizer") else part for name, part in state.items()}
    return leaves({**state, "log_alpha": getattr(model, "log_ent_coef", None)})


def stored(model):
    """What the replay buffer holds, with priorities, masks and task stores."""
    buffer = model.replay_buffer
    if isinstance(model, META):
        return leaves(buffer.state_dict())
    names = (
        "observations next_observations actions rewards dones timeouts reward_observed bootstrap_masks pos"
    )
    found = {name: getattr(buffer, name) for name in names.split()}
    return leaves({**found, "priorities": buffer.priorities and buffer.priorities.state_dict()})


def assert_same(found, expected, tolerance=0):
    assert found.keys() == expected.keys() and found
    for path, value in expected.items():
        np.testing.assert_allclose(found[path], value, rtol=0, atol=tolerance, err_msg=path)


def assert_only_true_transitions(model):
    """For ``Counter``: within an episode the step counts up, and only the last step of one can terminate."""
    if isinstance(model, META):
        steps = model.replay_buffer.state_dict()["transitions"]["transitions"]
        before, after = steps["observation"], steps["next"]["observation"]
        assert (after - before)[:, :2].tolist() == [[0, 1]] * len(before)
        assert (after[steps["next"]["terminated"].flatten(), 1] == 5).all()
    elif isinstance(model, OffPolicyAlgorithm):
        samples = model.replay_buffer.sample(2000)
        episodes, steps, _ = (samples.next_observations - samples.observations).unbind(-1)
        discounts = model.gamma if samples.discounts is None else samples.discounts.flatten()
        assert not episodes.any() and np.allclose(model.gamma**steps, discounts)
        assert (samples.next_observations[samples.dones.flatten() > 0, 1] == 5).all()
    else:
        buffer = model.rollout_buffer
        seen = buffer.observations
        if seen.ndim == 2:  # SB3 flattens its buffer to train on it
            seen = seen.reshape(buffer.n_envs, -1, 3).swapaxes(0, 1)
        assert ((seen[..., 1] == 0) == buffer.episode_starts).all()
        assert ((np.diff(seen[..., :2], axis=0) == [0, 1]).all(-1) != buffer.episode_starts[1:]).all()
