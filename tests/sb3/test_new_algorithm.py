"""CONTRIBUTING's "Adding an algorithm", followed for a toy: an agent, a loss and a recipe, in both hosts."""

from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from torch import nn
from torchrl.envs import GymWrapper, SerialEnv

from rl_plugins._util.batch import as_tensordict
from rl_plugins.data.transitions import Column
from rl_plugins.modules import Agent, Decision
from rl_plugins.objectives import DQNLoss
from rl_plugins.objectives.base.networks import LiveNetwork
from rl_plugins.recipes.base.networks import Networks, target_of
from rl_plugins.recipes.base.off_policy import OffPolicyRecipe, OffPolicySettings
from rl_plugins.recipes.base.settings import WEIGHT, Schedule, setting
from rl_plugins.sb3.common.off_policy import OffPolicy
from rl_plugins.sb3.common.policy import AgentPolicy
from rl_plugins.sb3.common.settings import takes_settings
from tests.recipes.parity import assert_same_training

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


class TallyNetworks(nn.Module):
    """The weights and the optimizer, which both hosts build in the same way."""

    def build(self, action_space):
        self.network = nn.Linear(1, int(action_space.n))
        self.network_target = target_of(self.network)
        self.optimizer = torch.optim.Adam(self.network.parameters())
        return self

    @property
    def agent(self):
        return TallyAgent(self.network)


class DefaultNetworks(TallyNetworks, Networks):
    """Under TorchRL."""


@dataclass(kw_only=True)
class TallySettings(OffPolicySettings):
    learning_rate: Schedule = 0.1
    buffer_size: int = 100
    learning_starts: int = 0
    batch_size: int = 16
    train_freq: int = 2
    n_steps: int = 1
    bonus: float = setting(0.5, WEIGHT)


class TallyRecipe(OffPolicyRecipe):
    Settings = TallySettings
    action_spaces = (spaces.Discrete,)

    def build_networks(self):
        return DefaultNetworks().build(self.problem.action_space)

    def column_settings(self):
        return ("earned",)

    def declare_columns(self, buffer):
        buffer.declare(earnings=Column("earned", np.float32))

    def loss_parts(self):
        return {"network": self.networks.network, "target": self.networks.network_target}

    def make_loss(self, network, target):
        return TallyLoss(LiveNetwork(network, ["observation"], ["action_value"], target))

    def loss_coefficients(self):
        return super().loss_coefficients() | {"bonus": self.settings.bonus}

    def target_schedule(self):
        return self.settings.tau, self.settings.target_update_interval


class TallyPolicy(TallyNetworks, AgentPolicy):
    """Under SB3."""

    def __init__(self, observation_space, action_space, lr_schedule):
        super().__init__(observation_space, action_space)
        self.build(action_space)


class Tally(OffPolicy):
    recipe_class = TallyRecipe
    _name = "Tally"

    @takes_settings(TallySettings)
    def __init__(self, policy, env, _init_setup_model=True, **settings):
        super().__init__(policy, env, support_multi_env=True, sde_support=False, **settings)
        if _init_setup_model:
            self._setup_model()

    def _sample_action(self, learning_starts, action_noise=None, n_envs=1):
        actions = self._agent_actions()
        return actions, actions

    def _acting_module(self):
        """Acting is compiled only on modules that are known to keep no state in Python."""
        return self.policy.network


def make(n_envs=2, **settings):
    return Tally(TallyPolicy, make_vec_env(Stairs, n_envs), device="cpu", **settings)


def make_recipe(n_envs=2, **settings):
    env = SerialEnv(n_envs, lambda: GymWrapper(Stairs(), categorical_action_encoding=True))
    return TallyRecipe(env, **settings)


def test_it_trains_to_the_same_weights_in_both_hosts():
    model, recipe = make(), make_recipe()
    assert_same_training(
        model, recipe, lambda: zip(model.policy.parameters(), recipe.networks.parameters(), strict=True), 24
    )


@pytest.mark.filterwarnings("error:Running")
@pytest.mark.parametrize("compile", [False, "trace"])
def test_the_state_is_carried_and_reset_and_the_column_reaches_the_loss(compile):
    model = make(compile=compile)
    model.learn(12).learn(12, reset_num_timesteps=False)  # the first call ends within an episode
    assert model.replay_buffer.earnings[:12].T.tolist() == [EARNED * 3] * 2
    batch = as_tensordict(model.recipe.last_batch)
    assert batch["earned"].tolist() == [EARNED[int(time)] for time in batch["observation"]]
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

    recipe = make_recipe(1, learning_rate=0.0)
    recipe.networks.load_state_dict(model.policy.state_dict())
    recipe.trainer(total_frames=8, progress_bar=False).train()
    assert recipe.replay.earnings[:8].ravel().tolist() == EARNED * 2
    assert recipe.buffer[:]["action"].flatten().tolist() == predicted == learned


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
