"""The DQN family for Stable-Baselines3."""

from rl_plugins.sb3.dqn.algorithm import DQN
from rl_plugins.sb3.dqn.bootstrapped import BootstrappedDQN
from rl_plugins.sb3.dqn.gp_bounded import GPBoundedDQN
from rl_plugins.sb3.dqn.policies import CnnPolicy, MlpPolicy, MultiInputPolicy

__all__ = ["DQN", "BootstrappedDQN", "CnnPolicy", "GPBoundedDQN", "MlpPolicy", "MultiInputPolicy"]
