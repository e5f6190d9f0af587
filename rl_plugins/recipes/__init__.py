"""Each algorithm's settings and training procedure. TorchRL runs a recipe directly, and an SB3 class holds one."""

from rl_plugins.recipes.base.recipe import Recipe
from rl_plugins.recipes.base.settings import Linear
from rl_plugins.recipes.dqn import DQN
from rl_plugins.recipes.option_dqn import OptionDQN
from rl_plugins.recipes.sac import SAC

__all__ = ["DQN", "SAC", "Linear", "OptionDQN", "Recipe"]
