"""The algorithms, with Stable-Baselines3's interface."""

from rl_plugins.sb3.dqn import DQN, BootstrappedDQN, GPBoundedDQN
from rl_plugins.sb3.option_critic import OptionCritic

__all__ = ["DQN", "BootstrappedDQN", "GPBoundedDQN", "OptionCritic"]
