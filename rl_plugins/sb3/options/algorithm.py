"""What SB3's interface adds for a recipe that acts through options."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch

from rl_plugins._util.observations import count_observations
from rl_plugins.modules import Agent, Option, OptionReport
from rl_plugins.modules.options.given import checked_options
from rl_plugins.recipes.parts.options import option_index
from rl_plugins.sb3.common.algorithm import Algorithm
from rl_plugins.sb3.common.env.masks import as_mask
from rl_plugins.sb3.common.env.serving import Served, evaluated_env
from rl_plugins.sb3.common.policy import Observation, State
from rl_plugins.sb3.options.from_model import Normalizer, reading
from rl_plugins.sb3.options.units import OwnUnits


class OptionAlgorithm(Algorithm):
    """Its recipe has ``option_names``, ``option``, ``learned_options`` and ``add_options``."""

    policy: Any
    options: tuple[Option, ...]
    _units: Any = None

    @property
    def option_names(self) -> list[str]:
        """The name of each option, in the order of their indices."""
        return self.recipe.option_names

    def option(self, option: int | str, vec_normalize: Normalizer = None) -> Option:
        """A given option, or a frozen copy of a learned one. ``vec_normalize`` is as for ``export``."""
        return self.recipe.option(option, partial(reading, self, vec_normalize=vec_normalize))

    def learned_options(self, vec_normalize: Normalizer = None) -> list[Option]:
        """Frozen copies of all options that the model has learned itself."""
        return self.recipe.learned_options(partial(reading, self, vec_normalize=vec_normalize))

    def add_options(self, options: Option | Sequence[Option] = (), *args: Any, **kwargs: Any) -> None:
        """Give a trained model more options. It keeps what it knows. The arguments are its recipe's."""
        if checked_options(options):
            if self.env is None and not self.options:
                raise ValueError("Adding options needs the model's environment: pass env to load().")
            self._units.follow(self.env)
            self.policy.units = self._units
        self.recipe.add_options(options, *args, **kwargs)
        self._last_state = None

    def predict(
        self,
        observation: Observation,
        state: State | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: Any = None,
        *,
        option: int | str | Sequence[int] | None = None,
        return_alarm: bool = False,
    ) -> Any:
        """The action, and the ``state`` to pass in at the next step, whose first part is the running option.

        Args:
            action_masks: marks the valid actions, as in sb3-contrib.
            option: the index or name of an option to run, or an index for each observation. It must be able
                to start here or, by ``state``, be running and not certain to have ended.
            return_alarm: an error here, since these algorithms have no shield.
        """
        inputs = (observation, state, episode_start, deterministic, action_masks)
        with self._options_acting_in(evaluated_env()):
            if option is None:
                return super().predict(*inputs, return_alarm=return_alarm)
            self.policy.forced = torch.as_tensor(
                index := option_index(self.option_names, option), device=self.device
            )
            try:
                found: Any = super().predict(*inputs, return_alarm=return_alarm)
            finally:
                self.policy.forced = None
        if (found[1][0] != index).any():
            raise TypeError(
                "This policy's own agent ran another option. Override agent_on, and pass on `forced`."
            )
        return found

    @torch.no_grad()
    def inspect_options(
        self, observations: Observation, state: State | None = None, action_masks: Any = None
    ) -> OptionReport:
        """Each option's value, termination, policy and initiation, as arrays ordered as ``option_names``.

        ``observations`` are single or batched, as in ``predict``. A policy with a memory reads ``state``.
        """
        policy = self.policy
        policy.set_training_mode(False)
        tensors, is_batch = policy.obs_to_tensor(self._tidy(observations))
        n, mask = count_observations(tensors), policy.action_mask(tensors)
        if action_masks is not None:
            given = as_mask(action_masks, self.action_space, n).to(self.device)
            mask = given if mask is None else mask & given
        with self._options_acting_in(None):
            report = policy.report(tensors, policy._read_state(self._agent(), state, n), mask)
        report = report._replace(value=report.value * self.recipe.reward_unit())
        return OptionReport(*(part.cpu().numpy() if is_batch else part[0].cpu().numpy() for part in report))

    def set_parameters(self, *args: Any, **kwargs: Any) -> None:
        try:
            super().set_parameters(*args, **kwargs)
        except RuntimeError as error:
            if "size mismatch" not in str(error):
                raise
            raise RuntimeError(
                f"{error}\nThis model has {len(self.option_names)} options. To give a saved model more, "
                "load it as it is, and call add_options()."
            ) from error

    @property
    def _reads_own_units(self) -> bool:
        """Whether anything needs the environment's own observations."""
        return bool(self.options)

    def _options_acting_in(self, evaluated: Served | None) -> AbstractContextManager[None]:
        """Let given options ask the ``VecNormalize`` that an observation came from."""
        env = self._served_env() if evaluated is None else evaluated.env
        return self.policy.units.acting_in(env) if self._reads_own_units else nullcontext()

    def _policy_arguments(self) -> dict[str, Any]:
        if misplaced := {"options", "units"} & set(self.policy_kwargs):
            raise ValueError(
                f"{type(self).__name__} sets {sorted(misplaced)} itself, not through policy_kwargs."
            )
        self._units = self._units or OwnUnits(self.observation_space, self.action_space)
        vars(self)["options"] = checked_options(self.options)  # load() may have replaced them
        if not self._reads_own_units:
            return super()._policy_arguments()
        self._units.follow(self.env)
        return super()._policy_arguments() | {"options": self.options, "units": self._units}

    def _follow_env_spaces(self) -> None:
        super()._follow_env_spaces()
        if self._reads_own_units and self._units is not None:
            self._units.follow(self.env)

    def _exported_agent(self, raw_observation: Any) -> Agent:
        agent = self._agent()
        return self.policy.agent_on(raw_observation) if self._reads_own_units else agent
