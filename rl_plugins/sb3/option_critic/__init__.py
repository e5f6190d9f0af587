"""Option-Critic for Stable-Baselines3."""

from rl_plugins.sb3.option_critic.algorithm import OptionCritic
from rl_plugins.sb3.option_critic.policies import CnnPolicy, MlpPolicy, MultiInputPolicy
from rl_plugins.sb3.option_critic.proximal import ProximalOptionCritic
from rl_plugins.sb3.option_critic.recurrent import CnnLstmPolicy, MlpLstmPolicy, MultiInputLstmPolicy

__all__ = [
    "CnnLstmPolicy",
    "CnnPolicy",
    "MlpLstmPolicy",
    "MlpPolicy",
    "MultiInputLstmPolicy",
    "MultiInputPolicy",
    "OptionCritic",
    "ProximalOptionCritic",
]
