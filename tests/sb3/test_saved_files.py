"""Files saved in each released format keep opening, whole."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common.policies import ActorCriticPolicy

from rl_plugins import sb3
from rl_plugins.sb3._base import FORMAT_VERSION

SAVED = Path(__file__).parent / "saved"
MODELS = sorted(SAVED.glob("*/*.zip"))


def test_the_current_format_has_a_file_for_every_class():
    assert {path.stem for path in SAVED.glob(f"format_{FORMAT_VERSION}/*.zip")} == set(sb3.__all__)


@pytest.mark.parametrize("path", MODELS, ids=lambda path: f"{path.parent.name}-{path.stem}")
@pytest.mark.filterwarnings("error:Could not deserialize")
def test_it_opens_gives_the_same_outputs_and_trains_on(path):
    env = gym.make("rl_plugins/HazardGrid-v0")
    model, expected = getattr(sb3, path.stem).load(path, env, "cpu"), np.load(path.with_suffix(".npz"))
    observations = torch.from_numpy(env.unwrapped.observations)
    networks = dict(model.policy.named_children())
    if isinstance(model.policy, ActorCriticPolicy):  # its children are layers, not whole networks
        networks = {
            "values": model.policy.predict_values,
            "logits": lambda x: model.policy.get_distribution(x).distribution.logits,
        }
    for name, network in networks.items():
        output = network(observations)
        values = output[0] if isinstance(output, tuple) else output
        np.testing.assert_allclose(values.detach(), expected[name], atol=1e-5)
    if "reward_bounds" in expected:
        np.testing.assert_allclose(
            model.reward_bounds(observations.numpy()), expected["reward_bounds"], atol=1e-5
        )
    if "rewards" in expected:
        model.load_replay_buffer(path.with_suffix(".pkl"))
        np.testing.assert_array_equal(model.replay_buffer.rewards, expected["rewards"])
        np.testing.assert_array_equal(
            model.replay_buffer.priorities.state_dict()["errors"], expected["errors"]
        )
    assert model.policy.optimizer.state
    assert model.learn(16, reset_num_timesteps=False).learner.n_updates > 0
