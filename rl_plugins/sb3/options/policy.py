"""An SB3 policy that acts through options."""

from typing import Any

from gymnasium import spaces
from torch import Tensor

from rl_plugins.modules import OptionReport
from rl_plugins.recipes.parts.options import OptionNetworks
from rl_plugins.sb3.common.policy import AgentPolicy, State, require_indices
from rl_plugins.sb3.options.units import OwnUnits


class OptionPolicy(OptionNetworks, AgentPolicy):
    """Its given options see the environment's own observations and actions, through ``units``."""

    units: OwnUnits

    def option_action_space(self) -> spaces.Space:
        return self.units.action_space

    def option_observation(self, observation: Any, is_raw: bool) -> Any:
        return self.units.of_raw(observation if is_raw else self.units.unnormalized(observation))

    def report(self, observation: Any, state: Any, mask: Tensor | None) -> OptionReport:
        return self.agent_on(None).report(observation, mask)

    def _check_state(self, state: State) -> None:
        require_indices(state[0], self.n_states)
