"""Bootstrapped DQN for SB3, on the recipe of the same name."""

from typing import Any

from stable_baselines3.common.type_aliases import GymEnv, Schedule

from rl_plugins import recipes
from rl_plugins.recipes.bootstrapped_dqn import BootstrappedDQNSettings as Settings
from rl_plugins.sb3.common.settings import arguments, takes_settings
from rl_plugins.sb3.dqn.ensemble import EnsembleDQN


class BootstrappedDQN(EnsembleDQN):
    """Deep exploration by an ensemble with frozen random priors (Osband et al. 2016, 2018).

    Args:
        **settings: the other fields of ``recipes.BootstrappedDQN.Settings``, such as ``n_members``, and any
            other argument of ``DQN``.
    """

    recipe_class = recipes.BootstrappedDQN
    index_dim: int | None
    optimism: float
    _name = "BootstrappedDQN"
    _policy_settings = (*EnsembleDQN._policy_settings, "index_dim", "optimism")

    @takes_settings(Settings)
    def __init__(
        self,
        policy: Any,
        env: GymEnv | str,
        learning_rate: float | Schedule = Settings.learning_rate,
        **settings: Any,
    ) -> None:
        super().__init__(**arguments(locals()))

    def _policy_additions(self) -> dict[str, Any]:
        shared = {} if self.index_dim is None else {"index_dim": self.index_dim}
        raised = {} if self.optimism == 1 else {"optimism": self.optimism}
        return super()._policy_additions() | shared | raised
