"""Traced acting and updates change the speed and nothing else."""

import numpy as np
import pytest
import torch
from stable_baselines3.common.torch_layers import FlattenExtractor
from torch.testing import assert_close

from rl_plugins import sb3
from tests.sb3.test_contract import algorithm, make, tensors  # noqa: F401


def records(model):
    """How many graphs the model acts with, and updates with."""
    return [len(getattr(model._actor.traced, "graphs", ())), model.learner.n_graphs]


def train_with_a_change(model):
    model.learn(48)
    model.gamma, model.max_grad_norm = 0.5, 0.01
    return model.learn(40, reset_num_timesteps=False)


def test_a_traced_run_has_the_same_bits(algorithm, monkeypatch):  # noqa: F811
    monkeypatch.delattr("rl_plugins.learner.graph.internals.compile_graph")
    monkeypatch.delattr("torch.jit.trace")
    settings = {"learning_rate": lambda left: 1e-2 * (1 + left)}
    plain, traced = (train_with_a_change(make(algorithm, compile=x, **settings)) for x in (False, "trace"))
    assert records(plain) == [0, 0] and all(records(traced))
    assert_close(tensors(traced), tensors(plain), atol=0, rtol=0)


def test_running_ahead_as_on_a_gpu_changes_nothing(algorithm, monkeypatch):  # noqa: F811
    plain = make(algorithm).learn(48)
    monkeypatch.setattr("rl_plugins.sb3.common.algorithm.Algorithm._can_run_ahead", lambda self: True)
    ahead = make(algorithm).learn(48)
    assert_close(tensors(ahead), tensors(plain))
    assert ahead._running_loss == pytest.approx(plain._running_loss)


@pytest.mark.parametrize("compile", [False, "trace", True])
def test_a_users_own_module_acts_as_python_at_every_step(compile, trace_only):
    class Counting(FlattenExtractor):
        calls = 0

        def forward(self, observation):
            Counting.calls += not self.training
            return super().forward(observation)

    settings = {"compile": compile, "policy_kwargs": {"features_extractor_class": Counting}}
    model = make(sb3.A2C, **settings).learn(80)
    assert records(model) == [0, bool(compile)] and Counting.calls >= 40


def test_an_extractor_that_works_in_place_leaves_the_stored_observations_alone(algorithm):  # noqa: F811
    class Scaling(FlattenExtractor):
        def forward(self, observation):
            return super().forward(observation.mul_(100) if len(observation) == 2 else observation)

    model = make(algorithm, policy_kwargs={"features_extractor_class": Scaling})
    seen = []
    model.learn(24, lambda *_: seen.append(np.abs(model._last_obs).max()) is None)
    assert max(seen) <= 1


def test_a_users_own_predict_chooses_the_actions(trace_only):
    class Stubborn(sb3.DQN):
        def predict(self, *args, **kwargs):
            actions, state = super().predict(*args, **kwargs)
            return 0 * actions + 1, state

    model = Stubborn("MlpPolicy", "CartPole-v1", buffer_size=40, learning_starts=0, compile=True).learn(40)
    assert model.replay_buffer.actions.all()


def test_compiled_acting_follows_the_weights(trace_only):
    greedy = {"exploration_initial_eps": 0, "exploration_final_eps": 0, "learning_starts": 0}
    model = sb3.DQN("MlpPolicy", "CartPole-v1", 0.0, 24, **greedy, device="cpu", compile=True)
    for action in (0, 1, 0):
        model.q_net.q_net[-1].bias.data = 100 * torch.eye(2)[action]
        model.learn(8, reset_num_timesteps=False)
    assert model.replay_buffer.actions.ravel().tolist() == [0] * 8 + [1] * 8 + [0] * 8
    assert records(model)[0] == 1
