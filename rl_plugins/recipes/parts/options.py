"""What the recipes that act through options share: given options, names and logs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces
from torch import Tensor, nn

from rl_plugins._util.observations import count_observations
from rl_plugins._util.spaces import action_sizes
from rl_plugins.functional.options import Advice
from rl_plugins.modules import Agent, Option, RewardScale
from rl_plugins.modules.options.given import OptionSet
from rl_plugins.recipes.base.settings import setting

# From one of a recipe's networks to a frozen copy that takes the environment's own observations.
Freeze = Callable[[nn.Module], nn.Module]


@dataclass(kw_only=True)
class GivenOptionSettings:
    """The setting of every algorithm that takes options.

    Attributes:
        options: a list of ``Option`` to choose from. They are never trained. ``add_options`` gives more.
    """

    options: Sequence[Option] = setting((), fixed=True)


class OptionNetworks(nn.Module):
    """Networks that act through options. Given ones are no submodules, so that nothing trains them."""

    action_space: Any
    options: tuple[Option, ...] = ()
    reward_units: RewardScale  # its typical reward is the unit of the values
    forced: Tensor | None = None  # the option that must run, whatever the values say

    @property
    def n_states(self) -> int:
        """How many values the first part of the agent's state can take."""
        raise NotImplementedError

    def hold(self, options: Sequence[Option]) -> None:
        """Replace the given options."""
        space = self.option_action_space()
        sizes = None if isinstance(space, spaces.Box) else action_sizes(space)
        self.given = OptionSet(options, spaces.flatdim(space), sizes, getattr(space, "start", 0))
        self.options = self.given.options

    def option_action_space(self) -> spaces.Space:
        """The space in which given options name their actions."""
        return self.action_space

    def option_observation(self, observation: Any, is_raw: bool) -> Any:
        """``observation`` as given options expect it. ``is_raw`` says that nothing has normalized it."""
        return observation

    def advice(self, observation: Any, is_raw: bool = False) -> Advice:
        """What the given options would do at a batch of observations."""
        shape, device = (count_observations(observation),), next(self.parameters()).device
        return self.given(self.option_observation(observation, is_raw), shape, device)

    def advice_for(self, observation: Any, raw_observation: Any) -> Advice:
        """``advice`` at ``raw_observation`` or, if that is None, at ``observation``."""
        return self.advice(observation) if raw_observation is None else self.advice(raw_observation, True)

    @property
    def agent(self) -> Agent:
        return self.agent_on(None)

    def agent_on(self, raw_observation: Any) -> Any:
        """The agent, whose given options read ``raw_observation`` if there is one."""
        raise NotImplementedError


def names_of(options: Sequence[Option]) -> list[str]:
    return [option.name or f"given {i}" for i, option in enumerate(options)]


def option_index(names: Sequence[str], option: Any) -> np.ndarray:
    """``option`` is one of ``names``, an index or a list of indices."""
    if isinstance(option, Option):
        raise ValueError("Add this Option to the model with add_options(), and then pass its name or index.")
    if isinstance(option, str) and option not in names:
        raise ValueError(f"No option is named {option!r}; there are {names}.")
    index = np.asarray(names.index(option) if isinstance(option, str) else option)
    if index.dtype.kind not in "iu" or index.ndim > 1 or ((index < 0) | (index >= len(names))).any():
        raise ValueError(f"An option is a name, or an index below {len(names)}; got {option!r}.")
    return index.astype(np.int64)


def use_logs(n_options: int, options: np.ndarray, n_starts: int) -> dict[str, float]:
    """Each option's share of some steps, and the mean number of steps between two choices."""
    shares = {f"options/use_{i}": float((options == i).mean()) for i in range(n_options)}
    return shares | {"options/mean_duration": options.size / max(n_starts, 1)}
