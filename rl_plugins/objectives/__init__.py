"""Losses, as TorchRL ``LossModule``s."""

from rl_plugins.objectives.a2c import A2CLoss
from rl_plugins.objectives.dqn import DQNLoss
from rl_plugins.objectives.ensemble_dqn import EnsembleDQNLoss
from rl_plugins.objectives.option_critic import OptionCriticLoss
from rl_plugins.objectives.ppo import ClipPPOLoss
from rl_plugins.objectives.proximal_option_critic import ProximalOptionCriticLoss

__all__ = [
    "A2CLoss",
    "ClipPPOLoss",
    "DQNLoss",
    "EnsembleDQNLoss",
    "OptionCriticLoss",
    "ProximalOptionCriticLoss",
]
