"""The algorithms, with Stable-Baselines3's interface."""

from rl_plugins.sb3.actor_critic import A2C, PPO
from rl_plugins.sb3.dqn import DQN, BootstrappedDQN, GPBoundedDQN
from rl_plugins.sb3.option_critic import OptionCritic, ProximalOptionCritic

__all__ = ["A2C", "DQN", "PPO", "BootstrappedDQN", "GPBoundedDQN", "OptionCritic", "ProximalOptionCritic"]
