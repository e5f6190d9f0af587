"""What a user asks of an agent beside reward: a limit on each step's cost, or a budget for an episode's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from rl_plugins.recipes.base.settings import Range, setting


def _check(constraint: Any, name: str) -> None:
    kind, key, bound = type(constraint).__name__, constraint.key, getattr(constraint, name)
    if not isinstance(key, str) or not key:
        raise TypeError(f"A {kind}'s first argument is a key of info, such as 'cost'; got {key!r}.")
    if not isinstance(bound, Real) or not math.isfinite(bound):
        raise ValueError(f"The {name} on {key!r} must be a finite number, got {bound!r}.")
    object.__setattr__(constraint, name, float(bound))


@dataclass(frozen=True)
class Limit:
    """Keep ``info[key]`` at or below ``limit`` at every step. A shield replaces actions that would not."""

    key: str
    limit: float = 0.0

    def __post_init__(self) -> None:
        _check(self, "limit")


@dataclass(frozen=True)
class Budget:
    """Keep the sum of ``info[key]`` over an episode at or below ``budget``, on average."""

    key: str
    budget: float

    def __post_init__(self) -> None:
        _check(self, "budget")


def _is_list_of_constraints(given: Any) -> bool:
    if not isinstance(given, list | tuple) or not all(isinstance(x, Limit | Budget) for x in given):
        return False
    return len({(type(x), x.key) for x in given}) == len(given)


CONSTRAINTS = Range("a list of Limit and Budget, with at most one of each for a key", _is_list_of_constraints)


@dataclass(kw_only=True)
class ConstraintSettings:
    """What every algorithm that takes constraints has.

    Attributes:
        constraints: any number of ``Limit`` and ``Budget``.
    """

    constraints: Sequence[Limit | Budget] | None = setting(None, CONSTRAINTS, fixed=True)


def constraints_of(settings: Any, kind: Any = object) -> Sequence[Limit | Budget]:
    """Those of any algorithm's settings, or those of one ``kind``."""
    return [x for x in getattr(settings, "constraints", None) or () if isinstance(x, kind)]
