"""Batches, networks and environments that several test modules use."""

from unittest.mock import patch

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDict
from torch import nn

from rl_plugins.modules.units import ColumnScale, RewardScale


def transitions(shape=(6,), n_actions=2, ended=0.2):
    terminated = torch.rand(*shape, 1) < ended
    following = {
        "observation": torch.randn(*shape, 3),
        "reward": torch.randn(*shape, 1),
        "terminated": terminated,
        "done": terminated | (torch.rand(*shape, 1) < ended),
    }
    return TensorDict(
        observation=torch.randn(*shape, 3),
        action=torch.randint(n_actions, shape),
        next=following,
        batch_size=shape,
    )


def option_transitions(shape=(6,)):
    return transitions(shape).update(
        {
            "option": torch.randint(2, shape),
            "previous_option": torch.randint(2, shape),
            "option_switched": torch.rand(shape) < 0.5,
            "option_epsilon": torch.full(shape, 0.3),
            "is_init": torch.rand(*shape, 1) < 0.2,
        }
    )


def advised(batch, n_given=1):
    """``batch``, with what some given options would do."""
    for part in (batch, batch["next"]):
        shape = (*batch.shape, n_given)
        part["given_policy"] = torch.rand(*shape, 2).softmax(-1)
        part["given_termination"], part["given_initiation"] = torch.rand(shape), torch.rand(shape) < 0.5
    return batch


def scored(batch):
    """``batch`` as an actor and a critic left it, some updates ago."""
    old = {
        "action_log_prob": -0.4 - 0.6 * torch.rand(batch.shape),
        "state_value": torch.randn(*batch.shape, 1),
    }
    return batch.update(old)


def ensemble_transitions(shape=(6,), n_heads=3):
    return transitions(shape).set("bootstrap_mask", torch.rand(*shape, n_heads) < 0.7)


def tabular_steps(state, action, reward, next_state, terminated=None, done=None, **others):
    """A batch for ``Table`` networks, from lists."""
    terminated = terminated or [False] * len(state)
    following = {
        "observation": torch.tensor(next_state),
        "reward": torch.tensor(reward, dtype=torch.float32).reshape(len(state), -1),
        "terminated": torch.tensor(terminated).unsqueeze(-1),
        "done": torch.tensor(done or terminated).unsqueeze(-1),
    }
    entries = {"observation": state, "action": action, **others}
    return TensorDict(
        {**{key: torch.tensor(x) for key, x in entries.items()}, "next": following}, [len(state)]
    )


class Table(nn.Module):
    """Looks each of its outputs up by state, so that a test can set the numbers."""

    def __init__(self, **tables):
        super().__init__()
        self.names = list(tables)
        for name, table in tables.items():
            setattr(self, name, nn.Parameter(torch.tensor(table, dtype=torch.float32)))

    def forward(self, state):
        outputs = tuple(getattr(self, name)[state] for name in self.names)
        return outputs if len(outputs) > 1 else outputs[0]


def reached(value, module):
    """The names of the parameters that get a non-zero gradient from ``value``."""
    named = {name: x for name, x in module.named_parameters() if x.requires_grad}
    gradients = torch.autograd.grad(value, list(named.values()), retain_graph=True, materialize_grads=True)
    return {name for name, gradient in zip(named, gradients, strict=True) if gradient.any()}


def snapshot(module):
    return {name: x.clone() for name, x in module.state_dict().items() if isinstance(x, torch.Tensor)}


def with_other_rounding(module):
    """Moves every layer's output by a rounding error, as another processor's kernels would."""
    generator = torch.Generator().manual_seed(0)

    def nudge(_layer, _inputs, output):
        return output + 1e-7 * torch.randn(output.shape, generator=generator)

    for layer in module.modules():
        if isinstance(layer, nn.Linear):
            layer.register_forward_hook(nudge)


def logged(model):
    """What an SB3 model would write to its logs now."""
    with patch.object(model.logger, "dump"), patch.object(model, "_custom_logger", True):
        model.dump_logs()
    return dict(model.logger.name_to_value)


def unscaled(agent):
    """Keeps a model's or a recipe's networks to the environment's units, for tests of worked numbers."""
    networks = agent.networks if hasattr(agent, "networks") else agent.policy
    for part in networks.modules():
        if isinstance(part, ColumnScale | RewardScale):
            part.load_state_dict({})  # as for weights that were saved without it
    return agent


class Toy(gym.Env):
    """Random observations. Action 1 pays 1. Episodes end by timeout and by termination, in turn."""

    def __init__(self, space=None, action_space=None, length=7):
        self.observation_space = space or spaces.Box(-1, 1, (3,))
        self.action_space = action_space or spaces.Discrete(2)
        self.length, self.t, self.episode = length, 0, 0

    def observe(self):
        return self.observation_space.sample()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.t, self.episode = 0, self.episode + 1
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        ended, odd = self.t == self.length, self.episode % 2 == 1
        return self.observe(), float(np.all(np.asarray(action) >= 1)), ended and not odd, ended and odd, {}


class Clock(Toy):
    """The observation is (episode, step), so a false transition shows."""

    def __init__(self, length=7):
        super().__init__(spaces.Box(0, 1e6, (2,)), length=length)

    def observe(self):
        return np.array([self.episode, self.t], np.float32)


class Cue(gym.Env):
    """Pays for repeating, at the third step, what it showed at the first."""

    observation_space, action_space = spaces.Box(-1, 1, (2,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.cue = 0, self.np_random.integers(2)
        return np.float32([2 * self.cue - 1, 0]), {}

    def step(self, action):
        self.t += 1
        return np.float32([0, self.t == 2]), float(self.t == 3 and action == self.cue), self.t == 3, False, {}
