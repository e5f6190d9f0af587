"""Weights that were saved from a released builder's networks load, and give the same outputs."""

import gzip
import io
from functools import partial
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from gymnasium import spaces
from torchrl.envs import GymWrapper

from rl_plugins import builders

SAVED = Path(__file__).parent / "sb3/saved/format_1_c5dacc7/builders.pt.gz"
VECTOR, CHOICE, FORCE = spaces.Box(-1, 1, (3,)), spaces.Discrete(2), spaces.Box(-1, 1, (2,))
CASES = {
    "dqn": (builders.build_dqn, VECTOR, CHOICE),
    "dqn-array": (builders.build_dqn, spaces.Box(-1, 1, (3, 4, 4)), CHOICE),
    "dqn-counts": (builders.build_dqn, spaces.MultiDiscrete([3, 4]), CHOICE),
    "dqn-index": (builders.build_dqn, spaces.Discrete(4), CHOICE),
    "ensemble": (partial(builders.build_ensemble, n_members=2), VECTOR, CHOICE),
    "gp": (builders.build_gp_bounded, VECTOR, CHOICE),
    "ppo": (builders.build_actor_critic, VECTOR, CHOICE),
    "ppo-continuous": (builders.build_actor_critic, VECTOR, FORCE),
    "sac": (builders.build_sac, VECTOR, FORCE),
    "sac-discrete": (builders.build_sac, VECTOR, CHOICE),
    "options": (builders.build_option_critic, VECTOR, CHOICE),
    "options-continuous": (builders.build_option_critic, VECTOR, FORCE),
    "option-dqn": (partial(builders.build_option_dqn, n_discovered=1), VECTOR, CHOICE),
    "pearl": (builders.build_pearl, VECTOR, FORCE),
    "varibad": (builders.build_varibad, VECTOR, FORCE),
}
OUTPUTS = ("loc", "scale", "logits", "action_value", "option_value", "state_value")


class Still(gym.Env):
    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(0)
        return self.observation_space.sample(), {}


def run(name, weights=None):
    """The weights of each network, and the outputs of those that read nothing but the observation."""
    build, *env_spaces = CASES[name]
    env = GymWrapper(Still(*env_spaces), categorical_action_encoding=True)
    parts = [part for part in build(env, hidden=(4,)) if part is not None]
    for part, saved in zip(parts, weights or (), strict=bool(weights)):
        part.load_state_dict(saved)
    parts_weights, data = [part.state_dict() for part in parts], env.reset()
    with torch.no_grad():
        for part in parts:
            if getattr(part, "in_keys", None) == ["observation"]:
                part(data)
    return parts_weights, {key: data[key] for key in OUTPUTS if key in data}


@pytest.mark.parametrize("name", CASES)
def test_released_weights_load(name):
    weights, expected = torch.load(io.BytesIO(gzip.decompress(SAVED.read_bytes())))[name]
    loaded, outputs = run(name, weights)
    torch.testing.assert_close(outputs, expected)
    added = (".centre", ".radius", ".is_tanh")  # the actions' scale, and the flags of a critic's activation
    assert [[key for key in part if not key.endswith(added)] for part in loaded] == [
        list(part) for part in weights
    ]
