"""Each algorithm's settings and training procedure. TorchRL runs a recipe, and an SB3 class holds one."""

from rl_plugins.recipes.a2c import A2C
from rl_plugins.recipes.base.recipe import Recipe
from rl_plugins.recipes.base.settings import Linear, Range, setting
from rl_plugins.recipes.bootstrapped_dqn import DEEP_EXPLORATION, BootstrappedDQN
from rl_plugins.recipes.constraints import Budget, Limit
from rl_plugins.recipes.dqn import DQN
from rl_plugins.recipes.gp_bounded_dqn import GPBoundedDQN
from rl_plugins.recipes.option_critic import OptionCritic
from rl_plugins.recipes.option_dqn import OptionDQN
from rl_plugins.recipes.pearl import PEARL
from rl_plugins.recipes.ppo import PPO
from rl_plugins.recipes.proximal_option_critic import ProximalOptionCritic
from rl_plugins.recipes.sac import SAC
from rl_plugins.recipes.shielded_env import ShieldedEnv
from rl_plugins.recipes.varibad import VariBAD
from rl_plugins.recipes.xqc import XQC

__all__ = [
    "A2C",
    "DEEP_EXPLORATION",
    "DQN",
    "PEARL",
    "PPO",
    "SAC",
    "XQC",
    "BootstrappedDQN",
    "Budget",
    "GPBoundedDQN",
    "Limit",
    "Linear",
    "OptionCritic",
    "OptionDQN",
    "ProximalOptionCritic",
    "Range",
    "Recipe",
    "ShieldedEnv",
    "VariBAD",
    "setting",
]
