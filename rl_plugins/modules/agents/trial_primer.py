"""Carrying a belief under TorchRL, and saving where each environment stands in its tasks."""

import os
from collections.abc import Sequence
from typing import Any
from uuid import uuid4
from weakref import WeakValueDictionary

import torch
from tensordict import NestedKey, TensorDictBase

from rl_plugins._migrations.state_dicts import upgrade_trial_primer
from rl_plugins.modules.agents.adapter import StatePrimer
from rl_plugins.modules.agents.protocol import Agent, State

_PLACE = "trial_place"
_LINKS: "WeakValueDictionary[str, PolicyLink]" = WeakValueDictionary()


class PolicyLink:
    """Says which copy of a policy acted last. All its copies in a process, and their primers, share one link.

    A collector makes the primer first. It may then copy the policy to another device, and send weight updates
    to that copy alone.
    """

    def __init__(self, name: str | None = None, home: int | None = None) -> None:
        self.name, self.home = name or uuid4().hex, home or os.getpid()
        self.acting: Any = None
        _LINKS[self.name] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _link_named, (self.name, self.home)


def _link_named(name: str, home: int) -> PolicyLink:
    return _LINKS.get(name) or PolicyLink(name, home)


class TrialPrimer(StatePrimer):
    """Adds each transition to the belief, by the encoder of the policy that has just acted.

    A collector's ``state_dict`` gets each ``TaskCycle``'s place, and the belief.
    A new collector that loads it starts that episode again. One that has stepped already finishes its
    episodes first, and then starts new trials on the saved tasks.
    """

    def __init__(self, policy: Any, keys: Sequence[NestedKey], agent: Agent) -> None:
        super().__init__(agent, keys)
        # Not a submodule, or the environment would set the networks' device and mode.
        self.__dict__["policy"] = policy

    def acting_policy(self) -> Any:
        """The copy of the policy that acted last or, before any has, the one that made this primer."""
        return self.policy if (acting := self.policy.link.acting) is None else acting

    def observe(self, state: State, transition: TensorDictBase) -> State:
        """The state after a step."""
        return self.acting_policy().agent.observe(state, transition)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        upgrade_trial_primer(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def get_extra_state(self) -> dict[str, Any]:
        if self.container is None or not hasattr(env := self.container.base_env, "get_wrapper_attr"):
            return {}
        if not all(_each(env.has_wrapper_attr(_PLACE))):
            return {}
        beliefs = [self._latest[key] for key in self.state_keys if key in self._latest]
        places = torch.tensor(_each(env.get_wrapper_attr(_PLACE)))
        return {"places": places} | {f"state_{i}": part.clone() for i, part in enumerate(beliefs)}

    def set_extra_state(self, state: Any) -> None:
        if "places" not in state:
            return
        env, unplayed, places = self.container, self.__dict__.get("_unplayed"), state["places"].tolist()
        if unplayed is None:
            places = [(start, index, 0) for start, index, _ in places]
        env.base_env.set_wrapper_attr(_PLACE, places)
        if unplayed is not None:
            saved = {key: state.get(f"state_{i}") for i, key in enumerate(self.state_keys)}
            self._latest = {key: part for key, part in saved.items() if part is not None}
            # A collector resets when it is built and not when it loads, so what it holds is out of date.
            unplayed.update(env.reset())
            self.__dict__["_unplayed"] = unplayed

    def _reset(self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> TensorDictBase:
        found = super()._reset(tensordict, tensordict_reset)
        self.__dict__.setdefault("_unplayed", found)
        return found

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        is_first_step = self.__dict__.get("_unplayed") is not None and "task" in tensordict
        if is_first_step and not torch.equal(tensordict["task"], next_tensordict["task"]):
            raise RuntimeError("The task changed within an episode. After loading, call collector.reset().")
        if (link := self.policy.link).acting is None and link.home != os.getpid():
            raise RuntimeError(
                "The policy acts in another process, so its encoder's updates would never reach this primer. "
                "Append make_tensordict_primer() to the ParallelEnv itself, not to each of its environments."
            )
        self.__dict__.update(_unplayed=None, observer=self)
        return super()._step(tensordict, next_tensordict)


def _each(answer: Any) -> list[Any]:
    """A batch of environments answers with a list."""
    return answer if isinstance(answer, list) else [answer]
