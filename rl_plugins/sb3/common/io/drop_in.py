"""Files that pass between SB3's classes and ours, in both directions."""

import inspect
from collections.abc import Callable
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer

from rl_plugins._migrations.models import upgrade_settings
from rl_plugins._util.formats import FORMAT_VERSION
from rl_plugins._util.plain import plain_scalars
from rl_plugins.sb3.common.buffers.replay_buffers import (
    IndexedDictReplayBuffer,
    IndexedNStepReplayBuffer,
    IndexedReplayBuffer,
)
from rl_plugins.sb3.common.env import spaces as tidy
from rl_plugins.sb3.common.io import files

_ALIAS = "_policy_alias"


def load(
    kind: Any, sb3_load: Callable[..., Any], path: Any, has_env: bool, objects: Any, given: dict[str, Any]
) -> Any:
    """A model of the class ``kind``, by ``sb3_load(file, custom_objects, **given)``.

    Settings are unpickled here, so that moved classes are found. SB3 gets them all as ``custom_objects``.
    """
    if not isinstance(objects, dict | None):
        raise ValueError("custom_objects must be a dict or None.")
    with files.reading(path, "zip", files.MODEL) as file:
        saved, given = files.saved_settings(file, kind._name), plain_scalars(given)
        files.check_names(kind, given, saved)
        # The schedule is built anew from learning_rate. SB3 checks policy_kwargs against the saved ones.
        replaced = {"lr_schedule": None} | plain_scalars(objects or {})
        replaced |= {name: value for name, value in given.items() if name != "policy_kwargs"}
        settings = {
            name: replaced[name] if name in replaced else files.unpickled(file, name, value)
            for name, value in saved.items()
        }
        upgrade_settings(kind._name, settings)
        settings["format_version"] = FORMAT_VERSION
        if "policy_kwargs" in given:  # SB3 compares with its own additions, which it makes to a copy here
            used = settings["policy_kwargs"]
            added = {name: used[name] for name in kind._added_policy_kwargs if name in used}
            given["policy_kwargs"] = added | (given["policy_kwargs"] or {})
        # SB3 trains on scalar and integer Boxes as they are. The same networks serve the tidy forms.
        actions = settings.get("action_space")
        if has_env and isinstance(actions, spaces.Box) and "action_space" not in replaced:
            settings["action_space"] = tidy.tidy_action_space(actions, kind._rescales_actions)
        new = {name: value for name, value in settings.items() if name not in saved}
        removed = dict.fromkeys(saved.keys() - settings.keys())
        with tidy.keeping_observations(settings.get("observation_space") if has_env else None):
            model = sb3_load(file, settings | removed, **new | given)
    for name in removed:
        vars(model).pop(name, None)
    return model


def for_saving(model: Any) -> Any:
    """``model`` or, if SB3's own policy would act the same, a view of it that names that class instead."""
    alias = next((name for name, kind in model.policy_aliases.items() if kind is model.policy_class), None)
    stock = _stock_policies(model).get(alias)
    if stock is None or _uses_additions(model, stock):
        return model
    view = object.__new__(type(model))
    vars(view).update(vars(model), policy_class=stock, **{_ALIAS: alias})
    return view


def restore_policy_class(model: Any) -> None:
    """Undo ``for_saving`` in a model that is being loaded, unless the user chose another class."""
    alias = vars(model).pop(_ALIAS, None)
    if alias is not None and model.policy_class is _stock_policies(model).get(alias):
        model.policy_class = model.policy_aliases[alias]


def _stock_policies(model: Any) -> dict[Any, Any]:
    stock: Any = next(x for x in type(model).__mro__ if _is_from("stable_baselines3", x))
    return stock.policy_aliases


def _uses_additions(model: Any, stock: type) -> bool:
    return (
        model._original_spaces is not None
        or model._masks_from_env
        or model.action_mask_key is not None
        or not model.policy_kwargs.keys() <= inspect.signature(stock).parameters.keys()
        or any(_is_from("rl_plugins", type(x)) for x in model.policy.modules() if x is not model.policy)
    )


def _is_from(package: str, kind: type) -> bool:
    return kind.__module__.partition(".")[0] == package


def buffer_for_saving(buffer: Any) -> Any:
    """``buffer`` or, if one of SB3's would sample the same, one of those on the same arrays."""
    if type(buffer) not in (IndexedReplayBuffer, IndexedNStepReplayBuffer, IndexedDictReplayBuffer):
        return buffer
    is_dict, has_window = isinstance(buffer, DictReplayBuffer), buffer.n_steps > 1
    if (
        (is_dict and has_window)
        or buffer.priorities is not None
        or buffer.balance is not None
        or set(buffer.columns) != {"reward_observed"}
    ):
        return buffer
    kind: Any = DictReplayBuffer if is_dict else NStepReplayBuffer if has_window else ReplayBuffer
    stock = kind.__new__(kind)
    vars(stock).update(buffer.__getstate__())
    return stock
