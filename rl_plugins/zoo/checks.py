"""Checking settings against an algorithm's signature, before RL Zoo acts on them."""

import difflib
import inspect
import re
import types
import typing
from collections.abc import Callable
from typing import Any

from rl_zoo3.utils import linear_schedule
from stable_baselines3.common.base_class import BaseAlgorithm

from rl_plugins.zoo.constraints import checked_for
from rl_plugins.zoo.errors import UsageError
from rl_plugins.zoo.tasks import adapts

# What RL Zoo reads itself, or evaluates before the algorithm sees it.
_ZOO_KEYS: dict[str, Any] = {
    "n_timesteps": int,
    "n_envs": int,
    "frame_stack": int,
    "noise_std": float,
    "env_kwargs": dict,
    "normalize": bool | str | dict,
    **dict.fromkeys(("policy_kwargs", "replay_buffer_kwargs", "monitor_kwargs"), dict | str | None),
    "policy": str | type,
    **dict.fromkeys(("replay_buffer_class", "noise_type"), str | type | None),
    **dict.fromkeys(("env_wrapper", "vec_env_wrapper", "callback"), Any),
}
_ZOO_SCHEDULES = ("learning_rate", "clip_range", "clip_range_vf")
_TASK_KEYS = {"train_tasks": int | list, "test_tasks": int | list, "task_seed": int}
_FLAGS = ("env", "seed", "device", "verbose", "tensorboard_log")
_NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    dict: "a mapping",
    list: "a list",
    type: "a class",
    tuple: "a list",
    Callable: "a schedule such as lin_0.001",
    types.NoneType: "null",
}


def checked(settings: dict[Any, Any], algorithm: type[BaseAlgorithm]) -> dict[str, Any]:
    """``settings``, with each value of the type that its key takes."""
    hints = {**_arguments(algorithm), **_ZOO_KEYS, **(_TASK_KEYS if adapts(algorithm) else {})}
    for key in settings:
        if key in _FLAGS:
            raise UsageError(f"{key!r} is not a setting: use the flag --{key.replace('_', '-')}.")
        if key == "constraints" and key not in hints:
            raise UsageError(f"{algorithm.__name__} takes no constraints.")
        if key not in hints:
            advice = [f" Did you mean {x!r}?" for x in difflib.get_close_matches(str(key).lower(), hints, 1)]
            raise UsageError(f"{algorithm.__name__} has no setting {key!r}.{''.join(advice)}")
    policy, names = settings.get("policy"), list(algorithm.policy_aliases)
    if isinstance(policy, str) and policy not in names and not re.fullmatch(r"\w+(\.\w+)+", policy):
        raise UsageError(f"policy must be one of {names}, or a module.Class; got {policy!r}.")
    if isinstance(nested := settings.get("policy_kwargs"), dict):
        for key, value in nested.items():
            if isinstance(value, str) and str(key).endswith(("_fn", "_class")):
                raise UsageError(
                    f"In a mapping, {key} is only the text {value!r}. To name a class, write Python, as in "
                    "policy_kwargs: dict(activation_fn=nn.Tanh)."
                )
    return {
        key: checked_for(algorithm, value)
        if key == "constraints"
        else _converted(key, value, _kinds(hints[key]))
        for key, value in settings.items()
    }


def _arguments(algorithm: Any) -> dict[str, Any]:
    """The types of the recipe's settings, and of the constructors' other arguments."""
    hints = typing.get_type_hints(algorithm.recipe_class.Settings)
    for constructor in (vars(each)["__init__"] for each in algorithm.__mro__ if "__init__" in vars(each)):
        specification = inspect.getfullargspec(constructor)
        names = [name for name in specification.args[1:] + specification.kwonlyargs if name[0] != "_"]
        hints = {**{name: specification.annotations.get(name, Any) for name in names}, **hints}
        if specification.varkw is None:
            break
    return hints


def _kinds(hint: Any) -> list[Any]:
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    kinds = [typing.get_origin(each) or each for each in (typing.get_args(hint) if is_union else [hint])]
    return [str if kind is typing.Literal else kind for kind in kinds]


def _converted(key: str, given: Any, kinds: list[Any]) -> Any:
    value = given
    if Any in kinds:
        return value
    if isinstance(value, str):
        if re.fullmatch(_NUMBER, value):
            value = float(value)
        elif value == "None":
            value = None
        elif value.lower() in ("true", "false"):
            value = value.lower() == "true"
        elif Callable in kinds and re.fullmatch(f"lin_{_NUMBER}", value):
            return value if key in _ZOO_SCHEDULES else linear_schedule(value.removeprefix("lin_"))
    if type(value) in (int, float):
        if float in kinds:
            return value
        if int in kinds and float(value).is_integer():
            return int(value)
    elif isinstance(value, bool):
        if bool in kinds:
            return value
    # SB3 documents None for max_grad_norm, and a list for train_freq, without annotating either.
    elif (
        isinstance(value, tuple(kinds))
        or (value is None and key == "max_grad_norm")
        or (isinstance(value, list) and tuple in kinds)
    ):
        return value
    expected = " or ".join(_NAMES.get(kind) or f"a {kind.__name__}" for kind in kinds)
    raise UsageError(f"{key} must be {expected}, got {given!r}.")
