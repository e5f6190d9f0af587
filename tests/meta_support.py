"""Networks, batches and environments for the tests of SAC and PEARL."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torchrl.modules import MLP, OneHotCategorical, ProbabilisticActor, TanhNormal

from rl_plugins import sb3
from rl_plugins.modules import NormalizedActor, NormalizedCritics, StackedCritics
from tests.support import transitions

ALGORITHMS = sorted(name for name in sb3.__all__ if hasattr(getattr(sb3, name), "learn"))


def continuous_transitions(shape=(6,)):
    return transitions(shape).set("action", torch.rand(*shape, 2) * 2 - 1)


def sac_networks(group=(), latent=0, stacked=True, **bounds):
    """An actor and a critic for 3 observed numbers and 2 actions."""
    state = [(*group, name) for name in ("observation", "task_latent")[: 1 + bool(latent)]]
    parameters, action = [(*group, "loc"), (*group, "scale")], (*group, "action")
    actor = ProbabilisticActor(
        TensorDictModule(_Then(MLP(3 + latent, 4, num_cells=[8]), NormalParamExtractor()), state, parameters),
        dict(zip(("loc", "scale"), parameters, strict=True)),
        [action],
        distribution_class=TanhNormal,
        distribution_kwargs=bounds,
    )
    critic = StackedCritics(5 + latent, hidden=[8]) if stacked else MLP(5 + latent, 1, num_cells=[8])
    return actor, TensorDictModule(critic, [*state, action], [(*group, "state_action_value")])


def xqc_networks(group=(), latent=0):
    state = [(*group, name) for name in ("observation", "task_latent")[: 1 + bool(latent)]]
    parameters, action = [(*group, "loc"), (*group, "scale")], (*group, "action")
    actor = ProbabilisticActor(
        TensorDictModule(NormalizedActor(3 + latent, 2, hidden=[8]), state, parameters),
        dict(zip(("loc", "scale"), parameters, strict=True)),
        [action],
        distribution_class=TanhNormal,
    )
    critics = NormalizedCritics(5 + latent, n_atoms=11, hidden=[8])
    return actor, TensorDictModule(critics, [*state, action], [(*group, "state_action_logits")])


def discrete_sac_networks(group=(), latent=0, stacked=True):
    state = [(*group, name) for name in ("observation", "task_latent")[: 1 + bool(latent)]]
    logits = TensorDictModule(MLP(3 + latent, 2, num_cells=[8]), state, [(*group, "logits")])
    actor = ProbabilisticActor(
        logits, {"logits": (*group, "logits")}, [(*group, "action")], distribution_class=OneHotCategorical
    )
    critic = StackedCritics(3 + latent, 2, hidden=[8]) if stacked else MLP(3 + latent, 2, num_cells=[8])
    return actor, TensorDictModule(critic, state, [(*group, "action_value")])


class _Then(torch.nn.Sequential):
    def forward(self, *inputs):
        return self[1](self[0](*inputs))


class Echo(gym.Env):
    """Shows (task, episode, step) and pays the task, so that a transition in the wrong place shows."""

    def __init__(self, action_space=None, length=lambda task: 4):
        self.observation_space = spaces.Box(-1e6, 1e6, (3,))
        self.action_space = action_space or spaces.Box(-1, 1, (1,))
        self.length, self.task, self.episode, self.t, self.actions = length, None, 0, 0, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.task = (options or {}).get("task", self.task)
        self.episode, self.t = self.episode + 1, 0
        return self.observe(), {}

    def observe(self):
        return np.array([self.task, self.episode, self.t], np.float32)

    def step(self, action):
        assert self.action_space.contains(action)
        self.actions.append(action)
        self.t += 1
        ended, odd = self.t == self.length(self.task), self.task % 2 == 1
        return self.observe(), float(self.task), ended and odd, ended and not odd, {"dense": -1.0}


class Sign(gym.Env):
    """The task is 1 or -1, as is the best action. Only the reward, or only the next state, shows which."""

    def __init__(self, discrete=False, by_dynamics=False):
        self.observation_space = spaces.Box(-1, 1, (1,))
        self.action_space = spaces.Discrete(2) if discrete else spaces.Box(-1, 1, (1,))
        self.discrete, self.by_dynamics, self.task = discrete, by_dynamics, 1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.task, self.t, self.state = (options or {}).get("task", self.task), 0, 0.0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        effect = self.task * (2.0 * action - 1 if self.discrete else float(action[0]))
        reward, self.state = (self.state, effect) if self.by_dynamics else (effect, 0.0)
        self.t += 1
        return np.array([self.state], np.float32), reward, False, self.t == 5, {}
