"""An algorithm's settings: a dataclass of fields with a default and a range, checked at each assignment."""

import dataclasses
import math
import operator
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from rl_plugins._util.plain import plain_scalars
from rl_plugins.functional import anneal
from rl_plugins.learner.graph.cache import Mode, checked_mode

# A number, or a function of the share of training that remains, which falls from 1 to 0.
Schedule = float | Callable[[float], float]


@dataclass(frozen=True)
class Linear:
    """A schedule that goes from ``start`` to ``end`` over the first ``fraction`` of training."""

    start: float
    end: float
    fraction: float = 1.0

    def __call__(self, remaining: float) -> float:
        return anneal(self.start, self.end, (1 - remaining) / self.fraction if self.fraction else 1.0)


class Default(float):
    """A default that another setting or offline training may replace. The user's own number stays."""


def value_at(schedule: Schedule, remaining: float) -> float:
    return float(schedule(remaining) if callable(schedule) else schedule)


class Range(NamedTuple):
    """The values that a setting may have. An error says "gamma must be <description>"."""

    description: str
    holds: Callable[[Any], bool]


COUNT = Range("a whole number, at least 1", lambda x: operator.index(x) >= 1)
WHOLE = Range("a whole number", lambda x: operator.index(x) == x)
WHOLE_FROM_0 = Range("a whole number, at least 0", lambda x: operator.index(x) >= 0)
FROM_0 = Range("at least 0", lambda x: x >= 0)
FROM_1 = Range("at least 1", lambda x: x >= 1)
UNIT = Range("in [0, 1]", lambda x: 0 <= x <= 1)
SHARE = Range("in (0, 1]", lambda x: 0 < x <= 1)
POSITIVE = Range("positive", lambda x: x > 0)
WEIGHT = Range("finite and at least 0", lambda x: 0 <= x < math.inf)
SCALE = Range("finite and positive", lambda x: 0 < x < math.inf)
FINITE = Range("finite", math.isfinite)
FINITE_OR_TEXT = Range("finite", lambda x: isinstance(x, str) or math.isfinite(x))
NUMBER = Range("a number", lambda x: not math.isnan(x))
FREQUENCY = Range(
    "at least 1, or a tuple like (1, 'episode')", lambda x: (x[0] if isinstance(x, tuple) else x) >= 1
)


def one_of(*choices: Any) -> Range:
    return Range(f"one of {choices}", choices.__contains__)


DISTANCE = one_of("smooth_l1", "l2", "l1")


def require(name: str, value: Any, allowed: Range) -> None:
    with suppress(TypeError):
        if allowed.holds(value):
            return
    raise ValueError(f"{name} must be {allowed.description}, got {value!r}.")


class Rule(NamedTuple):
    """What a setting may be. A ``fixed`` one shapes networks or buffers, and cannot change afterwards."""

    allowed: Range | None = None
    fixed: bool = False

    def checked(self, name: str, value: Any) -> Any:
        """Schedules, and settings left at None, are not judged."""
        value = plain_scalars(value)
        if not (self.allowed is None or value is None or callable(value)):
            require(name, value, self.allowed)
        return value

    def refuse_change(self, name: str, old: Any, owner: str) -> None:
        if self.fixed:
            raise AttributeError(
                f"{name} cannot change on a live {owner}, which was built around {old!r}. Build a new model."
            )


def setting(default: Any, allowed: Range | None = None, *, fixed: bool = False) -> Any:
    """A field of ``Settings``. A subclass that changes only the default keeps the range."""
    return dataclasses.field(default=default, metadata={"rule": Rule(allowed, fixed)})


@dataclass(kw_only=True)
class Settings:
    """What every algorithm has.

    Attributes:
        learning_rate: a number, or a schedule: a function of the share of training that remains.
        gamma: the discount.
        max_grad_norm: the largest norm of the gradient, or None.
        max_grad_value: the largest entry of the gradient, or None.
        compile: True runs updates as compiled graphs, and ``"trace"`` as traced ones. ``"background"`` trains
            eagerly while it compiles. Under SB3, this covers acting too.
    """

    learning_rate: Schedule = setting(3e-4, WEIGHT)
    gamma: float = setting(0.99, UNIT)
    max_grad_norm: float | None = setting(None, POSITIVE)
    max_grad_value: float | None = setting(None, POSITIVE)
    compile: Mode = False

    def __post_init__(self) -> None:
        """A subclass derives defaults from other settings here, and refuses those that would do nothing."""
        checked_mode(self.compile)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in (rules := self.rules()):
            raise AttributeError(f"There is no setting {name!r}.")
        value = rules[name].checked(name, value)
        if vars(self).get("_is_live") and getattr(self, name) != value:
            rules[name].refuse_change(name, getattr(self, name), "recipe")
        vars(self)[name] = value

    @classmethod
    @cache
    def rules(cls) -> dict[str, Rule]:
        """Each setting's rule, by name."""
        rules = {field.name: Rule() for field in dataclasses.fields(cls)}
        for base in reversed(cls.__mro__[:-1]):
            rules |= {x.name: x.metadata["rule"] for x in dataclasses.fields(base) if "rule" in x.metadata}
        return rules

    @classmethod
    @cache
    def defaults(cls) -> dict[str, Any]:
        """Each setting's default, by name."""
        return {field.name: field.default for field in dataclasses.fields(cls)}

    def make_live(self) -> None:
        """From now on, fixed settings refuse a new value."""
        vars(self)["_is_live"] = True


@dataclass(kw_only=True)
class MaskSettings:
    """What every algorithm with discrete actions has.

    Attributes:
        action_mask_key: the part of a Dict observation that marks the valid actions.
        use_masking: whether to obey the environment's own action masks, if it has any.
    """

    action_mask_key: str | None = setting(None, fixed=True)
    use_masking: bool = True
