"""CONTRIBUTING's "Adding an algorithm", followed for a toy: one agent, one loss, and both front ends."""

from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from torch import nn
from torchrl.envs import GymWrapper, InitTracker

from rl_plugins._util.batch import as_tensordict
from rl_plugins.data.transitions import Column
from rl_plugins.modules import Agent, AgentModule, Decision
from rl_plugins.objectives import DQNLoss
from rl_plugins.objectives._networks import LiveNetwork
from rl_plugins.recipes.base.settings import WEIGHT
from rl_plugins.sb3.common.off_policy import OffPolicy
from rl_plugins.sb3.common.policy import AgentPolicy
from rl_plugins.sb3.common.settings import setting

# Step t pays t + 1, so this is what an episode has earned before each of its steps.
EARNED = [0, 1, 3, 6]


class Stairs(gym.Env):
    observation_space = spaces.Box(0, 4, (1,))
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        return np.full(1, self.time, np.float32), float(self.time), self.time == len(EARNED), False, {}


@dataclass(unsafe_hash=True)
class TallyAgent(Agent):
    """Adds up its episode's rewards, and moves the greedy action on by that many."""

    network: nn.Module
    column_keys = ("earned",)

    def state_layout(self):
        return {"tally": ((), torch.float32)}

    def act(self, observation, state, is_first, deterministic=False, mask=None):
        tally, values = torch.where(is_first, 0, state[0]), self.network(observation)
        return Decision((values.argmax(-1) + tally.long()) % values.shape[-1], (tally,), {"earned": tally})

    def observe(self, state, transition):
        return (state[0] + transition["next", "reward"].squeeze(-1),)


class TallyLoss(DQNLoss):
    """DQN, with a bonus for what the episode had earned."""

    def __init__(self, network):
        super().__init__(network)
        self._register_coefficients(bonus=0.0)

    def forward(self, tensordict):
        earned = self._read_scalar(tensordict, "earned", tensordict.shape).unsqueeze(-1)
        reward = tensordict["next", "reward"] + self.bonus * earned
        return super().forward(tensordict.copy().set(("next", "reward"), reward))


class TallyPolicy(AgentPolicy):
    def __init__(self, observation_space, action_space, lr_schedule):
        super().__init__(observation_space, action_space)
        self.network, self.target = (nn.Linear(1, int(action_space.n)) for _ in range(2))
        self.target.load_state_dict(self.network.state_dict())
        self.optimizer = torch.optim.Adam(self.network.parameters(), lr_schedule(1))

    @property
    def agent(self):
        return TallyAgent(self.network)


class Tally(OffPolicy):
    _name = "Tally"
    _action_spaces = (spaces.Discrete,)
    bonus = setting(WEIGHT)

    def __init__(
        self, policy, env, learning_rate=0.1, bonus=0.5, compile=False, _init_setup_model=True, **rest
    ):
        self.bonus, self.max_grad_norm = bonus, None
        small = {"buffer_size": 100, "learning_starts": 0, "batch_size": 16, "train_freq": 2}
        own = {"support_multi_env": True, "sde_support": False, "max_grad_value": None, "compile": compile}
        super().__init__(policy, env, learning_rate, **small, **own, **rest)
        if _init_setup_model:
            self._setup_model()

    def _sample_action(self, learning_starts, action_noise=None, n_envs=1):
        actions = self._agent_actions()
        return actions, actions

    def _acting_module(self):
        return self.policy.network

    def _buffer_settings(self):
        return ("earned",)

    def _declare_columns(self, buffer):
        buffer.declare(earnings=Column("earned", np.float32))

    def _loss_parts(self):
        return {"network": self.policy.network, "target": self.policy.target}

    @staticmethod
    def _build_loss(network, target):
        return TallyLoss(LiveNetwork(network, ["observation"], ["action_value"], target))

    def _loss_coefficients(self):
        return {**super()._loss_coefficients(), "bonus": self.bonus}

    def _target_timetable(self):
        return self.tau, 1


def make(n_envs=2, **settings):
    return Tally(TallyPolicy, make_vec_env(Stairs, n_envs), device="cpu", **settings)


@pytest.mark.filterwarnings("error:Running")
@pytest.mark.parametrize("compile", [False, "trace"])
def test_the_state_is_carried_and_reset_and_the_column_reaches_the_loss(compile):
    model = make(compile=compile)
    before = model.policy.network.weight.clone()
    model.learn(12).learn(12, reset_num_timesteps=False)  # the first call ends within an episode
    assert model.replay_buffer.earnings[:12].T.tolist() == [EARNED * 3] * 2
    batch = as_tensordict(model.recipe.last_batch)
    assert batch["earned"].tolist() == [EARNED[int(time)] for time in batch["observation"]]
    assert not torch.equal(model.policy.network.weight, before)
    assert model.learner.n_graphs == bool(compile)


def test_the_same_agent_acts_the_same_in_learn_in_predict_and_in_torchrl():
    model = make(1, learning_rate=0.0).learn(8)
    learned = model.replay_buffer.actions[:8].ravel().tolist()

    env, state, predicted = Stairs(), None, []
    for _ in range(2):
        observation = env.reset()[0]
        for time in range(len(EARNED)):
            action, state = model.predict(observation, state, np.array([time == 0]))
            following, reward, *_ = env.step(action)
            state, observation = model.observe(state, observation, action, reward, following), following
            predicted.append(int(action))

    env = GymWrapper(Stairs(), categorical_action_encoding=True)
    policy = AgentModule(model.policy.agent, env.action_spec)
    env = env.append_transform(InitTracker()).append_transform(policy.make_tensordict_primer())
    rollout = env.rollout(8, policy, break_when_any_done=False)
    assert rollout["earned"].tolist() == EARNED * 2
    assert rollout["action"].tolist() == predicted == learned


def test_its_setting_is_checked_followed_and_saved_and_so_is_its_column(tmp_path):
    model = make().learn(8)
    with pytest.raises(ValueError, match="bonus must be"):
        model.bonus = -1
    model.bonus = 2.0
    assert model.learner.loss.bonus == 2
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")

    loaded = Tally.load(tmp_path / "model", make_vec_env(Stairs, 2), "cpu")
    loaded.load_replay_buffer(tmp_path / "buffer")
    loaded.learn(8, reset_num_timesteps=False)
    assert loaded.learner.loss.bonus == 2
    assert loaded.replay_buffer.earnings[:8, 0].tolist() == EARNED * 2
