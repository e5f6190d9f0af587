"""Constraints as people write them in settings and flags."""

from typing import Any

from rl_plugins.recipes.constraints import Budget, Limit, constraints_of
from rl_plugins.zoo.errors import UsageError

Constraint = Limit | Budget
KINDS: dict[str, type[Constraint]] = {"Limit": Limit, "Budget": Budget}
_EXAMPLE = "\"[Limit('cost', 0), Budget('energy', 25)]\""


def bound_of(constraint: Constraint) -> float:
    return constraint.limit if isinstance(constraint, Limit) else constraint.budget


def as_call(constraint: Constraint) -> str:
    """The text that ``parsed`` reads back, such as ``Limit('cost', 0.0)``."""
    return f"{type(constraint).__name__}({constraint.key!r}, {bound_of(constraint)!r})"


def in_order(constraints: Any) -> list[Constraint]:
    """Limits come first. The order in which they were written does not make another run."""
    return sorted(constraints, key=lambda x: (isinstance(x, Budget), x.key, bound_of(x)))


def parsed(given: Any) -> list[Constraint]:
    """From one constraint or a list. Each is an object, Python text, or a mapping of its arguments."""
    try:
        found = _flattened(_evaluated(given))
    except (SyntaxError, NameError, AttributeError, TypeError, ValueError, ArithmeticError) as error:
        cause = error.msg if isinstance(error, SyntaxError) else str(error).rstrip(".")
        raise UsageError(
            f"Cannot read the constraints {given!r}: {cause}. Write them as in {_EXAMPLE}, with these quotes."
        ) from error
    return in_order(found)


def _evaluated(given: Any) -> Any:
    if isinstance(given, list | tuple):
        if not (given and all(isinstance(x, str) for x in given)):
            return [_evaluated(x) for x in given]
        given = ", ".join(given)  # YAML splits an unquoted [Limit('cost', 0)] at every comma
    return eval(given, dict(KINDS)) if isinstance(given, str) else given


def _flattened(given: Any) -> list[Constraint]:
    if given is None:
        return []
    if isinstance(given, Constraint):
        return [given]
    if isinstance(given, dict) and given.keys() in ({"key", "limit"}, {"key", "budget"}):
        return [Limit(**given) if "limit" in given else Budget(**given)]
    if isinstance(given, list | tuple):
        return [constraint for part in given for constraint in _flattened(part)]
    raise TypeError(f"{given!r} is neither a Limit nor a Budget")


def checked_for(algorithm: Any, given: Any) -> list[Constraint] | None:
    """The ``constraints`` setting of one of this package's algorithms."""
    if not (constraints := parsed(given)):
        return None
    if not algorithm.recipe_class.takes_constraints:
        raise UsageError(f"{algorithm.__name__} takes no constraints.")
    try:
        algorithm.recipe_class.Settings(constraints=constraints)
    except ValueError as error:
        raise UsageError(str(error)) from error
    return constraints


def kept_by(model: Any) -> list[Constraint]:
    """A model's constraints. GPBoundedDQN holds its ``Limit`` as ``cost_key`` and ``cost_limit``."""
    if (key := getattr(model, "cost_key", None)) is not None:
        return [Limit(key, model.cost_limit), *constraints_of(model)]
    return list(constraints_of(model))
