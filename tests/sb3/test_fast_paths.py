"""Recorded acting and updates change the speed and nothing else."""

import numpy as np
import pytest
import torch
from stable_baselines3.common.torch_layers import FlattenExtractor
from torch.testing import assert_close

from rl_plugins import sb3
from tests.sb3.test_contract import algorithm, make, tensors  # noqa: F401


@pytest.fixture
def replay_soon(monkeypatch):
    def enable():
        monkeypatch.setattr("rl_plugins.sb3._acting._REPLAY_AFTER", 2)
        monkeypatch.setattr("rl_plugins.learner.learner._REPLAY_AFTER", 2)

    return enable


def records(model):
    """How many graphs the model acts with, and updates with."""
    recorders = (model._acting_recorder, model.learner._step.recorder)
    return [0 if recorder is None else len(recorder.graphs) for recorder in recorders]


def train_with_a_change(model):
    model.learn(48)
    model.gamma, model.max_grad_norm = 0.5, 0.01
    return model.learn(40, reset_num_timesteps=False)


def test_a_replayed_run_has_the_same_bits(algorithm, replay_soon):  # noqa: F811
    settings = {"learning_rate": lambda left: 1e-2 * (1 + left)}
    plain = train_with_a_change(make(algorithm, **settings))
    replay_soon()
    replayed = train_with_a_change(make(algorithm, **settings))
    assert records(plain) == [0, 0] and all(records(replayed))
    assert_close(tensors(replayed), tensors(plain), atol=0, rtol=0)


def test_running_ahead_as_on_a_gpu_changes_nothing(algorithm, monkeypatch):  # noqa: F811
    plain = make(algorithm).learn(48)
    monkeypatch.setattr("rl_plugins.sb3._base.LearnerAlgorithm._can_run_ahead", lambda self: True)
    ahead = make(algorithm).learn(48)
    assert_close(tensors(ahead), tensors(plain))
    assert ahead._running_loss == pytest.approx(plain._running_loss)


@pytest.mark.parametrize("compile", [False, True])
def test_a_users_own_module_runs_at_every_step(compile, replay_soon, trace_only):
    class Counting(FlattenExtractor):
        calls = 0

        def forward(self, observation):
            Counting.calls += not self.training
            return super().forward(observation)

    replay_soon()
    settings = {"compile": compile, "policy_kwargs": {"features_extractor_class": Counting}}
    model = make(sb3.A2C, **settings).learn(80)
    assert records(model) == [0, 0] and Counting.calls >= 40


def noisy(method):
    return lambda *args, **kwargs: method(*args, **kwargs) * np.random.randint(2)


LIVE_CHANGES = {
    "a method of the policy": lambda x: setattr(x.policy, "_predict", noisy(x.policy._predict)),
    "a network's forward": lambda x: setattr(x.q_net, "forward", noisy(x.q_net.forward)),
    "a hook on the loss": lambda x: x.learner.loss.register_forward_pre_hook(lambda *_: np.random.seed(1)),
    "a swapped layer": lambda x: x.q_net.q_net.__setitem__(1, torch.nn.Tanh()),
    "an added layer": lambda x: x.q_net.q_net.append(torch.nn.Softmax(-1)),
}


@pytest.mark.parametrize("change", LIVE_CHANGES)
@pytest.mark.parametrize("after", [0, 24])
def test_a_replay_never_hides_a_change_to_a_live_model(change, after, replay_soon):
    def run():
        plain = dict.fromkeys(("dueling", "noisy", "prioritized"), False)
        model = make(sb3.DQN, train_freq=1, **plain).learn(after)
        LIVE_CHANGES[change](model)
        return tensors(model.learn(24, reset_num_timesteps=False))

    expected = run()
    replay_soon()
    assert_close(run(), expected, atol=0, rtol=0)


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
