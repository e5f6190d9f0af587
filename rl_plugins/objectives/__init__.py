"""Losses, as TorchRL ``LossModule``s."""

from rl_plugins.objectives.dqn import DQNLoss
from rl_plugins.objectives.ensemble_dqn import EnsembleDQNLoss
from rl_plugins.objectives.option_critic import OptionCriticLoss

__all__ = ["DQNLoss", "EnsembleDQNLoss", "OptionCriticLoss"]
