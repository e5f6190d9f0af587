"""PPO and A2C for Stable-Baselines3."""

from rl_plugins.sb3.actor_critic.a2c import A2C
from rl_plugins.sb3.actor_critic.policies import CnnPolicy, MlpPolicy, MultiInputPolicy
from rl_plugins.sb3.actor_critic.ppo import PPO
from rl_plugins.sb3.actor_critic.recurrent import CnnLstmPolicy, MlpLstmPolicy, MultiInputLstmPolicy

__all__ = [
    "A2C",
    "PPO",
    "CnnLstmPolicy",
    "CnnPolicy",
    "MlpLstmPolicy",
    "MlpPolicy",
    "MultiInputLstmPolicy",
    "MultiInputPolicy",
]
