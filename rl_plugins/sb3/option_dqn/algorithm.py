"""Intra-option Q-learning as an SB3 algorithm."""

from typing import Any

from stable_baselines3.common.type_aliases import GymEnv, Schedule
from torch import nn

from rl_plugins import recipes
from rl_plugins.modules import Option
from rl_plugins.recipes.option_dqn import OptionDQNSettings, chances_in, has_goals
from rl_plugins.sb3.common.arguments import by_name
from rl_plugins.sb3.common.settings import arguments, takes_settings
from rl_plugins.sb3.dqn import DQN
from rl_plugins.sb3.option_dqn.policies import CnnPolicy, MlpPolicy, MultiInputPolicy
from rl_plugins.sb3.options.algorithm import OptionAlgorithm


class OptionDQN(OptionAlgorithm, DQN):
    """Q-learning over the actions and over given, reused or discovered options (Sutton et al. 1999).

    ``predict`` returns the running option as its state: pass that back in, with ``episode_start``. An index
    past the last option is an action that was chosen for one step.

    Args:
        **settings: the fields of ``recipes.OptionDQN.Settings``, and the other arguments of SB3's ``DQN``.
    """

    recipe_class = recipes.OptionDQN
    policy_aliases = by_name(MlpPolicy, CnnPolicy, MultiInputPolicy)
    n_discovered: int
    discover: str | None
    _name = "OptionDQN"

    @takes_settings(OptionDQNSettings)
    def __init__(
        self,
        policy: Any,
        env: GymEnv | str,
        learning_rate: float | Schedule = OptionDQNSettings.learning_rate,
        **settings: Any,
    ) -> None:
        super().__init__(**arguments(locals()))

    def option_to(self, observation: Any, name: str | None = None) -> Option:
        """With ``discover="goals"``: a frozen option that leads to one observation, and ends there.

        The observation is the environment's own, before any ``VecNormalize``.
        """
        return self.recipe.option_to(observation, name)

    def _policy_additions(self) -> dict[str, Any]:
        own = {"n_discovered": self.n_discovered, "chances": chances_in(self)}
        return super()._policy_additions() | own | ({"has_goals": True} if has_goals(self) else {})

    @property
    def _reads_own_units(self) -> bool:
        return bool(self.options or self.discover)

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        names, variables = super()._get_torch_save_params()
        return names + ["recipe.goal_learning.optimizer"] * has_goals(self), variables

    def _acting_module(self) -> nn.Module:
        return self.policy

    def _predict(self, *inputs: Any) -> Any:  # type: ignore[override]
        self._agent()  # which gives the policy the present ε
        return super()._predict(*inputs)
