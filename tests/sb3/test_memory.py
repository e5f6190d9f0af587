"""Recurrent policies."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import configure
from torch.testing import assert_close

from rl_plugins import sb3
from rl_plugins._util.batch import FlatBatch, as_tensordict
from rl_plugins.data.rollouts import sequences
from rl_plugins.modules.memory import Memory
from tests.sb3.runs import assert_same, counters, each, tiny, weights
from tests.support import Cue, Toy

recurrent = each([sb3.PPO, sb3.A2C, sb3.OptionCritic, sb3.ProximalOptionCritic])


def with_memory(algorithm, env=None, policy="MlpLstmPolicy", memory=None, **kwargs):
    policy_kwargs = {"net_arch": [8], "lstm_hidden_size": 8, **(memory or {})}
    return tiny(algorithm, env, policy, policy_kwargs=policy_kwargs, **kwargs)


@recurrent
def test_it_learns_what_only_a_memory_can(algorithm):
    settings = {"batch_size": 96} if hasattr(algorithm, "n_epochs") else {}
    model = with_memory(algorithm, make_vec_env(Cue, 16), learning_rate=0.02, n_steps=6, **settings)
    assert evaluate_policy(model.learn(3500), make_vec_env(Cue, 4), 20)[0] == 1


@pytest.mark.parametrize("n_layers", [1, 2])
def test_the_memory_is_torchs_lstm_restarted_where_a_sequence_breaks(n_layers):
    memory, reference = Memory(3, 4, n_layers, enable_critic_lstm=False), torch.nn.LSTM(3, 4, n_layers)
    for name, parameter in reference.named_parameters():
        parameter.data = getattr(memory.actor.cells[int(name[-1])], name[:-3]).data
    inputs, stored = torch.randn(5, 2, 3, requires_grad=True), torch.randn(5, 2, memory.state_size)
    found = memory(inputs, inputs, stored, (torch.arange(5) != 3).unsqueeze(-1).expand(5, 2))[0]
    for steps in (slice(0, 3), slice(3, 5)):
        start = stored[steps.start].reshape(2, n_layers, 2, 4).permute(2, 1, 0, 3).contiguous()
        assert_close(found[steps], reference(inputs[steps], tuple(start))[0])
    reached = torch.autograd.grad(found[4].sum(), inputs)[0].abs().sum((1, 2)) > 0
    assert reached.tolist() == [False, False, False, True, True]


@pytest.mark.parametrize(
    ("settings", "reached"),
    [
        ({}, {"critic"}),
        ({"enable_critic_lstm": False}, {"projection"}),
        ({"enable_critic_lstm": False, "shared_lstm": True}, set()),
    ],
)
def test_the_critic_never_trains_the_actors_lstm(settings, reached):
    memory, inputs = Memory(3, 4, **settings), torch.randn(2, 3)
    (
        memory(inputs, inputs, torch.ones(2, memory.state_size))[1].sum()
        + torch.zeros((), requires_grad=True)
    ).backward()
    assert {name.split(".")[0] for name, x in memory.named_parameters() if x.grad is not None} == reached


@given(st.integers(1, 12), st.integers(1, 3), st.none() | st.integers(1, 40), st.integers(1, 8))
def test_an_epoch_has_each_step_once_and_joins_only_true_neighbours(n_steps, n_envs, size, length):
    step = torch.arange(n_steps).unsqueeze(-1) + 100 * torch.arange(n_envs)
    rollout = FlatBatch({"step": step, "is_init": step % 5 == 4}, (n_steps, n_envs))
    batches = [batch.leaves for batch in sequences(rollout, size, length)]
    assert sorted(torch.cat([x["step"].flatten() for x in batches]).tolist()) == sorted(
        step.flatten().tolist()
    )
    assert all(x["step"].numel() == size for x in batches[:-1])
    for batch in batches:
        follows = (batch["step"].diff(dim=0) == 1) & ~batch["is_init"][1:]
        assert torch.equal(batch["continues"][1:], follows)


@each([sb3.PPO, sb3.ProximalOptionCritic])
def test_training_finds_the_probabilities_that_acting_had(algorithm):
    model = with_memory(
        algorithm, memory={"sequence_length": 4}, learning_rate=0.0, n_steps=11, batch_size=22
    )
    for parameter in model.policy.parameters():
        parameter.data.normal_()
    batch = as_tensordict(model.learn(44).recipe.last_batch)
    assert batch["continues"].any() and not batch["memory"][batch["is_init"]].any()
    assert model.recipe.last_update.outputs["kl_approx"] < 1e-9
    batch["memory"] = torch.zeros_like(batch["memory"])
    assert model.learner.loss(batch)["kl_approx"] > 1e-5


def test_ppo_values_a_timeout_and_a_rollouts_end_with_the_memory_of_that_episode():
    model = with_memory(sb3.PPO, counters(sb3.PPO, 1), learning_rate=0.0, n_steps=7, batch_size=7, gamma=0.5)
    finals = []
    model.learn(7, lambda local, _: finals.append(local["infos"][0].get("terminal_observation")) or True)
    buffer = model.rollout_buffer

    def value_after(observations):
        state = None
        for observation in observations[:-1]:
            state = model.predict(observation, state)[1]
        return model.policy.predict_values(torch.tensor(observations[-1:]), torch.tensor(state[0])).item()

    seen, paid = buffer.observations[:, 0], 2 * buffer.actions[:, 0, 0]
    assert buffer.rewards[4, 0] == pytest.approx(
        paid[4] + 0.5 * value_after(np.stack([*seen[:5], finals[4]]))
    )
    assert buffer.returns[6, 0] == pytest.approx(
        paid[6] + 0.5 * value_after(np.stack([*seen[5:], *model._last_obs]))
    )


def test_an_options_target_reads_the_final_observation_with_the_memory_of_its_own_episode():
    batch = with_memory(sb3.OptionCritic, n_steps=12).learn(24).recipe.last_batch.leaves
    ended, following = batch["next", "done"][:-1], batch["next", "memory"][:-1]
    assert torch.equal(following[~ended], batch["memory"][1:][~ended])
    assert ended.any() and following[ended].any(-1).all() and not batch["memory"][1:][ended].any()


@recurrent
def test_it_traces_logs_saves_and_resumes(algorithm, tmp_path):
    memory = {"n_lstm_layers": 2, "sequence_length": 2}
    eager = with_memory(algorithm, memory=memory).learn(32)
    traced = with_memory(algorithm, memory=memory, compile="trace")
    traced.set_logger(configure(str(tmp_path), ["csv"]))
    traced.learn(32, log_interval=1)
    assert_same(weights(traced), weights(eager), 1e-5)
    assert traced.learner.n_graphs == 1
    eager.save(tmp_path / "model"), eager.policy.save(tmp_path / "policy")
    loaded = algorithm.load(tmp_path / "model", eager.get_env(), force_reset=False)
    assert np.array_equal(loaded._last_state[-1], eager._last_state[-1])
    state = eager.predict(np.ones((2, 3)), deterministic=True)[1]
    expected = eager.predict(np.ones((2, 3)), state, [True, False], True)[1][-1]
    assert np.array_equal(expected[0], state[-1][0]) and not np.allclose(expected[1], state[-1][1])
    for other in (loaded, type(eager.policy).load(tmp_path / "policy")):
        assert np.array_equal(other.predict(np.ones((2, 3)), state, [True, False], True)[1][-1], expected)
    assert loaded.learn(8, reset_num_timesteps=False).num_timesteps == 40


@each([sb3.PPO, sb3.OptionCritic])
@pytest.mark.parametrize(
    ("policy", "space"),
    [
        ("CnnLstmPolicy", spaces.Box(0, 255, (7, 7, 3), np.uint8)),
        ("MultiInputLstmPolicy", spaces.Dict(cell=spaces.Discrete(4), speed=spaces.Box(-1, 1, (2,)))),
    ],
)
def test_images_and_dicts(algorithm, policy, space):
    model = with_memory(algorithm, make_vec_env(partial(Toy, space), 2), policy)
    before = weights(model)
    after = weights(model.learn(16))
    assert all(
        (after[name] != x).any() for name, x in before.items() if "memory" in name and "target" not in name
    )
    assert model.predict(space.sample())[1][-1].shape == (1, 32)


@pytest.mark.parametrize("settings", [{}, {"use_sde": True}])
def test_continuous_actions(settings):
    model = with_memory(sb3.PPO, make_vec_env("Pendulum-v1", 2), learning_rate=0.0, **settings).learn(16)
    assert model.recipe.last_update.outputs["kl_approx"] < 1e-9


@pytest.mark.parametrize(
    ("memory", "message"),
    [({"shared_lstm": True}, "enable_critic_lstm=False"), ({"lstm_kwargs": {"proj_size": 2}}, "proj_size")],
)
def test_bad_settings_are_named(memory, message):
    with pytest.raises(ValueError, match=message):
        with_memory(sb3.PPO, memory=memory)
