"""A recipe's settings as the arguments and the attributes of an SB3 model."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

from rl_plugins.recipes.base.settings import Range, Rule, Settings

Constructor = TypeVar("Constructor", bound=Callable[..., None])


class Setting:
    """Checks each assignment. A model's method ``_change_<name>``, if it has one, hears of a new value first.

    It has no ``__get__``, so reading is as fast as for any attribute, and SB3 saves it as one.
    """

    def __init__(self, rule: Rule, name: str = "") -> None:
        self.rule, self.name = rule, name

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __set__(self, model: Any, value: Any) -> None:
        value, own = self.checked(value), vars(model)
        if "policy" in own and own.get(self.name, value) != value:
            self.rule.refuse_change(self.name, own[self.name], type(model).__name__)
            if (change := getattr(model, f"_change_{self.name}", None)) is not None:
                change(value)
        own[self.name] = value

    def checked(self, value: Any) -> Any:
        return self.rule.checked(self.name.lstrip("_"), value)


def setting(allowed: Range | None = None, *, fixed: bool = False) -> Any:
    """Declare a setting that only SB3 has."""
    return Setting(Rule(allowed, fixed))


def check_settings(model: Any) -> None:
    """For those that ``load`` has put in place without assigning them."""
    own = vars(model)
    for name, value in own.items():
        if isinstance(declared := getattr(type(model), name, None), Setting):
            own[name] = declared.checked(value)


def takes_settings(settings: type[Settings]) -> Callable[[Constructor], Constructor]:
    """For a constructor with ``**settings``: a setting that is left out gets its recipe's default.

    That holds for the arguments that the constructor names too, so a subclass's recipe can change their
    defaults. The constructor's signature lists all of ``settings``.
    """

    def decorate(constructor: Constructor) -> Constructor:
        *named, others = (signature := inspect.signature(constructor)).parameters.values()
        names = [parameter.name for parameter in named]

        @wraps(constructor)
        def with_defaults(self: Any, *args: Any, **kwargs: Any) -> None:
            given, defaults = names[1 : 1 + len(args)], self.recipe_class.Settings.defaults()
            constructor(self, *args, **{k: x for k, x in defaults.items() if k not in given} | kwargs)

        added = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
            for name, default in settings.defaults().items()
            if name not in names
        ]
        with_defaults.__signature__ = signature.replace(parameters=[*named, *added, others])  # type: ignore[attr-defined]
        return with_defaults  # type: ignore[return-value]

    return decorate


def arguments(variables: dict[str, Any]) -> dict[str, Any]:
    """A constructor's ``locals()``, as the keywords for its base's."""
    named = {
        name: value for name, value in variables.items() if name not in ("self", "settings", "__class__")
    }
    return named | variables["settings"]
