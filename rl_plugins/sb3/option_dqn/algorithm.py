"""Intra-option Q-learning as an SB3 algorithm."""

from typing import Any

from stable_baselines3.common.type_aliases import GymEnv, Schedule
from torch import nn

from rl_plugins import recipes
from rl_plugins.recipes.option_dqn import OptionDQNSettings, chances_in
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

    def _policy_additions(self) -> dict[str, Any]:
        return super()._policy_additions() | {"n_discovered": self.n_discovered, "chances": chances_in(self)}

    def _acting_module(self) -> nn.Module:
        return self.policy

    def _predict(self, *inputs: Any) -> Any:  # type: ignore[override]
        self._agent()  # which gives the policy the present ε
        return super()._predict(*inputs)
