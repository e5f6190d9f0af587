"""Losses, as TorchRL ``LossModule``s."""

from rl_plugins.objectives.actor_critic.a2c import A2CLoss
from rl_plugins.objectives.actor_critic.discrete_sac import DiscreteSACLoss
from rl_plugins.objectives.actor_critic.ppo import ClipPPOLoss
from rl_plugins.objectives.actor_critic.sac import SACLoss
from rl_plugins.objectives.actor_critic.xqc import XQCLoss
from rl_plugins.objectives.meta.pearl import PEARLLoss
from rl_plugins.objectives.meta.varibad import VariBADLoss
from rl_plugins.objectives.options.goal import GoalDQNLoss
from rl_plugins.objectives.options.laplacian import LaplacianLoss
from rl_plugins.objectives.options.option_critic import OptionCriticLoss
from rl_plugins.objectives.options.option_dqn import OptionDQNLoss
from rl_plugins.objectives.options.proximal_option_critic import ProximalOptionCriticLoss
from rl_plugins.objectives.safety import SafetyLoss
from rl_plugins.objectives.values.dqn import DQNLoss
from rl_plugins.objectives.values.ensemble_dqn import EnsembleDQNLoss

__all__ = [
    "A2CLoss",
    "ClipPPOLoss",
    "DQNLoss",
    "DiscreteSACLoss",
    "EnsembleDQNLoss",
    "GoalDQNLoss",
    "LaplacianLoss",
    "OptionCriticLoss",
    "OptionDQNLoss",
    "PEARLLoss",
    "ProximalOptionCriticLoss",
    "SACLoss",
    "SafetyLoss",
    "VariBADLoss",
    "XQCLoss",
]
