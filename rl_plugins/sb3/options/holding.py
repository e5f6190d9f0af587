"""Holding given options: a base for policies, and the methods that their algorithms take."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rl_plugins._observations import count_observations
from rl_plugins._util.spaces import action_sizes
from rl_plugins.functional.options import Advice
from rl_plugins.modules import Agent, Option, OptionReport
from rl_plugins.modules.given_options import OptionSet, checked_options
from rl_plugins.sb3.common.algorithm import Algorithm
from rl_plugins.sb3.common.masks import as_mask
from rl_plugins.sb3.common.policy import AgentPolicy, Observation, State, require_indices
from rl_plugins.sb3.common.serving import Served, evaluated_env
from rl_plugins.sb3.options.units import OwnUnits


class OptionPolicy(AgentPolicy):
    """Keeps given options outside its modules, where no optimizer, target or mode can reach their weights."""

    options: tuple[Option, ...] = ()
    units: Any = None
    forced: Tensor | None = None  # within a predict() that names an option
    n_states: int

    def hold(self, options: Sequence[Option], units: OwnUnits | None) -> None:
        self.units = units or OwnUnits(self.observation_space, self.action_space)
        space = self.units.action_space
        sizes = None if isinstance(space, spaces.Box) else action_sizes(space)
        self.given = OptionSet(options, spaces.flatdim(space), sizes, getattr(space, "start", 0))
        self.options = self.given.options

    def advice(self, observation: Any, is_raw: bool = False) -> Advice:
        """What the given options would do. ``is_raw`` says that ``VecNormalize`` has not touched it."""
        own = self.units.of_raw(observation if is_raw else self.units.unnormalized(observation))
        return self.given(own, (count_observations(observation),), self.device)

    @property
    def agent(self) -> Agent:
        return self.agent_on(None)

    def agent_on(self, raw_observation: Any) -> Any:
        """The agent, whose given options read ``raw_observation`` if there is one."""
        raise NotImplementedError

    def _advice_for(self, observation: Any, raw_observation: Any) -> Advice:
        return (
            self.advice(observation) if raw_observation is None else self.advice(raw_observation, is_raw=True)
        )

    def report(self, observation: Any, state: Any, mask: Tensor | None) -> OptionReport:
        return self.agent_on(None).report(observation, mask)

    def _check_state(self, state: State) -> None:
        require_indices(state[0], self.n_states)


def policy_arguments(model: Any) -> dict[str, Any]:
    """What a model passes to its policy, as it is set up."""
    if misplaced := {"options", "units"} & set(model.policy_kwargs):
        raise ValueError(
            f"{type(model).__name__} sets {sorted(misplaced)} itself, not through policy_kwargs."
        )
    model._units = model._units or OwnUnits(model.observation_space, model.action_space)
    vars(model)["options"] = checked_options(model.options)  # load() may have replaced them
    if not model.options:
        return {}
    model._units.follow(model.env)
    return {"options": model.options, "units": model._units}


def give_more(model: Any, options: tuple[Option, ...]) -> None:
    if options:
        model._units = model._units or OwnUnits(model.observation_space, model.action_space)
        if model.env is None and not model.options:
            raise ValueError("A model's first given options need its environment: pass env to load().")
        model._units.follow(model.env)
        model.policy.hold((*model.options, *options), model._units)
        vars(model)["options"] = model.policy.options


def follow_env_spaces(self: Any) -> None:
    Algorithm._follow_env_spaces(self)
    if self.options and self._units is not None:
        self._units.follow(self.env)


def set_parameters(self: Any, *args: Any, **kwargs: Any) -> None:
    try:
        Algorithm.set_parameters(self, *args, **kwargs)
    except RuntimeError as error:
        if "size mismatch" not in str(error):
            raise
        raise RuntimeError(
            f"{error}\nThis model has {len(self.option_names)} options. To give a saved model more, "
            "load it as it is, and call add_options()."
        ) from error


def predict(
    self: Any,
    observation: Observation,
    state: State | None = None,
    episode_start: np.ndarray | None = None,
    deterministic: bool = False,
    action_masks: Any = None,
    *,
    option: int | str | Sequence[int] | None = None,
) -> tuple[np.ndarray, State | None]:
    """The action, and the ``state`` to pass in at the next step, whose first part is the running option.

    Args:
        action_masks: marks the valid actions, as in sb3-contrib.
        option: the index or name of an option to run, or an index for each observation. It must be able to
            start here or, by ``state``, be running and not certain to have ended.
    """
    inputs = (self, observation, state, episode_start, deterministic, action_masks)
    with _acting_in(self, evaluated_env()):
        if option is None:
            return Algorithm.predict(*inputs)
        self.policy.forced = torch.as_tensor(index := option_index(self, option), device=self.device)
        try:
            found: Any = Algorithm.predict(*inputs)
        finally:
            self.policy.forced = None
    if (found[1][0] != index).any():
        raise TypeError(
            "This policy's own agent ran another option. Override agent_on, and pass on `forced`."
        )
    return found


def _acting_in(model: Any, evaluated: Served | None) -> AbstractContextManager[None]:
    """Let given options ask the ``VecNormalize`` that an observation came from."""
    env = model._served_env() if evaluated is None else evaluated.env
    return model.policy.units.acting_in(env) if model.options else nullcontext()


def option_index(model: Any, option: Any) -> np.ndarray:
    names = model.option_names
    if isinstance(option, str) and option not in names:
        raise ValueError(f"No option is named {option!r}; there are {names}.")
    index = np.asarray(names.index(option) if isinstance(option, str) else option)
    if index.dtype.kind not in "iu" or index.ndim > 1 or ((index < 0) | (index >= len(names))).any():
        raise ValueError(f"An option is a name, or an index below {len(names)}; got {option!r}.")
    return index.astype(np.int64)


@torch.no_grad()
def inspect_options(
    self: Any, observations: Observation, state: State | None = None, action_masks: Any = None
) -> OptionReport:
    """Each option's value, termination, policy and initiation, as arrays, in the order of ``option_names``.

    ``observations`` are single or batched, as ``predict`` takes them. A policy with a memory reads ``state``.
    """
    policy = self.policy
    policy.set_training_mode(False)
    tensors, is_batch = policy.obs_to_tensor(self._tidy(observations))
    n, mask = count_observations(tensors), policy.action_mask(tensors)
    if action_masks is not None:
        given = as_mask(action_masks, self.action_space, n).to(self.device)
        mask = given if mask is None else mask & given
    with _acting_in(self, None):
        report = policy.report(tensors, policy._read_state(self._agent(), state, n), mask)
    return OptionReport(*(part.cpu().numpy() if is_batch else part[0].cpu().numpy() for part in report))


def names_of(options: Sequence[Option]) -> list[str]:
    return [option.name or f"given {i}" for i, option in enumerate(options)]


def record_use(model: Any, options: np.ndarray, n_starts: int) -> None:
    """Log each option's share of some steps, and the mean number of steps between two choices."""
    for i in range(len(model.option_names)):
        model.logger.record(f"options/use_{i}", float((options == i).mean()))
    model.logger.record("options/mean_duration", options.size / max(n_starts, 1))
