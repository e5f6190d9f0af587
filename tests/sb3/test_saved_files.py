"""Files saved in each released format keep opening, whole."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common.policies import ActorCriticPolicy

from rl_plugins import sb3

SAVED = Path(__file__).parent / "saved"
MODELS = sorted(SAVED.glob("*/*.zip"))
pytestmark = pytest.mark.filterwarnings("error:Could not deserialize")


def each_file(continuous):
    paths = [path for path in MODELS if (path.stem in ("SAC", "PEARL", "VariBAD")) == continuous]
    return pytest.mark.parametrize("path", paths, ids=lambda path: f"{path.parent.name}-{path.stem}")


def soft_outputs(model):
    """Everything that a saved SAC, PEARL or VariBAD model and its buffer determine."""
    observations = np.linspace(-1, 1, 20, dtype=np.float32).reshape(10, 2)
    inputs, state, buffer = [torch.from_numpy(observations)] * 2, None, model.replay_buffer
    if isinstance(model, sb3.PEARL):
        state = model.adapt(gym.make("rl_plugins/Point-v0"), [0.5, 0.5], sample_latent=False, seed=0)
        inputs.insert(1, torch.from_numpy(state[1]).expand(10, -1))
        stores = buffer.state_dict()
        stored = torch.cat([stores[name]["transitions"]["action"] for name in ("transitions", "context")])
    elif isinstance(model, sb3.VariBAD):
        state = model.adapt(gym.make("rl_plugins/Point-v0"), [0.5, 0.5], seed=0)
        belief = torch.from_numpy(state[0][:, : model.policy.encoder.belief_size])
        inputs.insert(1, model.policy.encoder.summary(belief).expand(10, -1))
        stored = buffer.state_dict()["transitions"]["transitions"]["action"]
    else:
        stored = buffer.actions
    return {
        "actions": model.predict(observations, state, deterministic=True)[0],
        "critic": model.policy.critic(*inputs)[1].detach(),
        "target": model.policy.critic_target(*inputs)[1].detach(),
        "log_alpha": getattr(model.learner.loss, "loss", model.learner.loss).log_alpha.detach(),
        "stored": stored,
    }


@each_file(continuous=True)
def test_a_soft_actor_critic_opens_whole_and_trains_on(path):
    model = getattr(sb3, path.stem).load(path, gym.make("rl_plugins/Point-v0"), "cpu")
    model.load_replay_buffer(path.with_suffix(".pkl"))
    expected = np.load(path.with_suffix(".npz"))
    for name, values in soft_outputs(model).items():
        np.testing.assert_allclose(values, expected[name], atol=1e-4)
    assert model.learner.optimizer.state
    assert model.learn(16, reset_num_timesteps=False).learner.n_updates > 0


@each_file(continuous=False)
def test_it_opens_gives_the_same_outputs_and_trains_on(path):
    env = gym.make("rl_plugins/HazardGrid-v0")
    model, expected = getattr(sb3, path.stem).load(path, env, "cpu"), np.load(path.with_suffix(".npz"))
    observations = torch.from_numpy(env.unwrapped.observations)
    networks = {name: x for name, x in model.policy.named_children() if name != "reward_units"}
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


def test_saved_options_of_every_origin_open_and_say_the_same():
    folder = SAVED / "format_1" / "options"
    model = sb3.OptionCritic.load(folder / "holder.zip", env := gym.make("rl_plugins/HazardGrid-v0"), "cpu")
    model.add_options(sb3.Option.load(folder / "option.pkl"))
    report = model.inspect_options(env.unwrapped.observations)
    for name, expected in np.load(folder / "report.npz").items():
        np.testing.assert_allclose(getattr(report, name), expected, atol=1e-5)
    assert model.learner.loss.termination_margin != 0
    assert model.learn(16, reset_num_timesteps=False).learner.n_updates > 0
