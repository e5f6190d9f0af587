"""Constructors spell out their arguments once, in their signatures. These functions read them there."""

import inspect
from typing import Any

from stable_baselines3.common.policies import BasePolicy


def split_arguments(owner: type, variables: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """From the ``locals()`` of ``owner``'s constructor: its own arguments, and those that its bases take."""
    given = {name: variables[name] for name in _names(owner)}
    inherited = {name for base in owner.__mro__[1:] for name in _names(base)}
    own = {name: given.pop(name) for name in list(given) if name not in inherited}
    return own, given


def take_arguments(owner: type, given: dict[str, Any]) -> dict[str, Any]:
    """Remove from ``given``, and return, what ``owner``'s constructor takes."""
    return {name: given.pop(name) for name in _names(owner) if name in given}


def saved_arguments(owner: type, policy: BasePolicy, **known: Any) -> dict[str, Any]:
    """What ``owner``'s constructor needs to rebuild ``policy``: its attributes, where not ``known``."""
    known["lr_schedule"] = policy._dummy_schedule
    return {name: known[name] if name in known else getattr(policy, name) for name in _names(owner)}


def by_name(*policies: type[BasePolicy]) -> dict[str, type[BasePolicy]]:
    """An algorithm's ``policy_aliases``."""
    return {policy.__name__: policy for policy in policies}


def _names(owner: Any) -> list[str]:
    _, *parameters = inspect.signature(owner.__init__).parameters.values()
    return [x.name for x in parameters if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
