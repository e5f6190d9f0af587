"""Traced acting and updates change the speed and nothing else."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor
from torch.testing import assert_close

from rl_plugins import sb3
from rl_plugins.recipes.base.recipe import Recipe, Updating
from rl_plugins.sb3.common.env.stepping import VecTrueSteps
from tests.sb3.test_contract import algorithm, make, tensors  # noqa: F401
from tests.support import Toy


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
    monkeypatch.setattr(Recipe, "updating", lambda self, reads_results=False: Updating(self, reads_results))
    ahead = make(algorithm).learn(48)
    assert_close(tensors(ahead), tensors(plain))
    assert ahead.recipe.state.running_loss == pytest.approx(plain.recipe.state.running_loss)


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


@pytest.mark.parametrize("kind", [sb3.PPO, sb3.DQN])
@pytest.mark.parametrize(("editor", "first_changed"), [("callback", 11), ("subclass", 11), ("env", 16)])
def test_a_layer_that_is_swapped_within_a_rollout_acts(kind, editor, first_changed):
    """At once or, if nothing but the environment could have swapped it, from the next rollout on."""

    def choose(action):
        layer = torch.nn.Linear(64, 2)
        layer.bias.data = 1000 * torch.eye(2)[action]
        if kind is sb3.PPO:
            model.policy.action_net = layer
        else:
            model.q_net.q_net[-1] = layer

    def edit_if_due(*_):
        if len(actions) == 11:
            choose(1)
        return True

    class Task(Toy):
        def step(self, action):
            actions.append(int(action))
            if editor == "env":
                edit_if_due()
            return super().step(action)

    class Subclass(kind):
        def _update_info_buffer(self, *args):
            edit_if_due()

    greedy = {"exploration_initial_eps": 0, "exploration_final_eps": 0, "learning_starts": 0, "train_freq": 8}
    settings = {"n_steps": 8, "batch_size": 8} if kind is sb3.PPO else greedy
    model = (Subclass if editor == "subclass" else kind)("MlpPolicy", Task(), compile="trace", **settings)
    model.train, actions = lambda **_: None, []
    choose(0)
    model.learn(24, edit_if_due if editor == "callback" else None)
    assert actions == [0] * first_changed + [1] * (24 - first_changed)


@pytest.mark.parametrize("name", ["CartPole-v1", "Blackjack-v1", "rl_plugins/Recommender-v0"])
@pytest.mark.parametrize("wrap", [lambda env: env, VecMonitor])
def test_stepping_gives_what_a_dummy_vec_env_gives(name, wrap):
    theirs, ours = (DummyVecEnv([partial(gym.make, name, max_episode_steps=9)] * 2) for _ in range(2))
    theirs.seed(0), ours.seed(0)
    stepped = VecTrueSteps(wrap(ours))
    np.testing.assert_equal(stepped.reset(), theirs.reset())
    all_actions = np.random.randint(2, size=(30, 2))
    found = [stepped.step(actions) for actions in all_actions]
    for step, actions in zip(found, all_actions, strict=True):
        for info in step[3]:
            info.pop("episode", None)
        np.testing.assert_equal(step, theirs.step(actions))
    np.testing.assert_equal([ours.buf_rews, ours.buf_dones], [theirs.buf_rews, theirs.buf_dones])


def test_compiled_acting_follows_the_weights(trace_only):
    greedy = {"exploration_initial_eps": 0, "exploration_final_eps": 0, "learning_starts": 0}
    model = sb3.DQN("MlpPolicy", "CartPole-v1", 0.0, 24, **greedy, device="cpu", compile=True)
    for action in (0, 1, 0):
        model.q_net.q_net[-1].bias.data = 100 * torch.eye(2)[action]
        model.learn(8, reset_num_timesteps=False)
    assert model.replay_buffer.actions.ravel().tolist() == [0] * 8 + [1] * 8 + [0] * 8
    assert records(model)[0] == 1
