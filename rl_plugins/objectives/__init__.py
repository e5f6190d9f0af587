"""Losses, as TorchRL ``LossModule``s."""

from rl_plugins.objectives.a2c import A2CLoss as A2CLoss
from rl_plugins.objectives.discrete_sac import DiscreteSACLoss as DiscreteSACLoss
from rl_plugins.objectives.dqn import DQNLoss as DQNLoss
from rl_plugins.objectives.ensemble_dqn import EnsembleDQNLoss as EnsembleDQNLoss
from rl_plugins.objectives.option_critic import OptionCriticLoss as OptionCriticLoss
from rl_plugins.objectives.pearl import PEARLLoss as PEARLLoss
from rl_plugins.objectives.ppo import ClipPPOLoss as ClipPPOLoss
from rl_plugins.objectives.proximal_option_critic import ProximalOptionCriticLoss as ProximalOptionCriticLoss
from rl_plugins.objectives.sac import SACLoss as SACLoss

__all__ = sorted(name for name, value in globals().items() if callable(value))
