"""Option-Critic for Stable-Baselines3."""

from rl_plugins.sb3.option_critic.algorithm import OptionCritic
from rl_plugins.sb3.option_critic.policies import CnnPolicy, MlpPolicy, MultiInputPolicy
from rl_plugins.sb3.option_critic.proximal import ProximalOptionCritic

__all__ = ["CnnPolicy", "MlpPolicy", "MultiInputPolicy", "OptionCritic", "ProximalOptionCritic"]
