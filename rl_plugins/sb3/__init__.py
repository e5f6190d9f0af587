"""The algorithms, with Stable-Baselines3's interface."""

from rl_plugins.modules import Option
from rl_plugins.recipes import DEEP_EXPLORATION, Budget, Limit
from rl_plugins.recipes.export import ExportedObserver, ExportedPolicy
from rl_plugins.sb3.actor_critic import A2C, PPO
from rl_plugins.sb3.common.extractors import SmallCNN
from rl_plugins.sb3.dqn import DQN, BootstrappedDQN, GPBoundedDQN
from rl_plugins.sb3.meta.evaluation import AdaptationCallback, evaluate_adaptation
from rl_plugins.sb3.option_critic import OptionCritic, ProximalOptionCritic
from rl_plugins.sb3.option_dqn import OptionDQN
from rl_plugins.sb3.options.from_model import option_from
from rl_plugins.sb3.pearl import PEARL
from rl_plugins.sb3.recorder import VecRecorder
from rl_plugins.sb3.sac import SAC
from rl_plugins.sb3.varibad import VariBAD
from rl_plugins.sb3.xqc import XQC

__all__ = [
    "A2C",
    "DEEP_EXPLORATION",
    "DQN",
    "PEARL",
    "PPO",
    "SAC",
    "XQC",
    "AdaptationCallback",
    "BootstrappedDQN",
    "Budget",
    "ExportedObserver",
    "ExportedPolicy",
    "GPBoundedDQN",
    "Limit",
    "Option",
    "OptionCritic",
    "OptionDQN",
    "ProximalOptionCritic",
    "SmallCNN",
    "VariBAD",
    "VecRecorder",
    "evaluate_adaptation",
    "option_from",
]
