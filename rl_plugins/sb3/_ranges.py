"""The range of each numeric hyperparameter, which has one meaning in every class that has it."""

import inspect
import math
import operator
from collections.abc import Callable
from typing import Any

_RANGES: list[tuple[str, Callable[[Any], bool], str]] = [
    (
        "a whole number, at least 1",
        lambda x: operator.index(x) >= 1,
        "batch_size buffer_size n_epochs n_options n_members latent_dim tasks_per_update context_size "
        "context_buffer_size",
    ),
    ("a whole number", lambda x: operator.index(x) == x, "n_steps gradient_steps"),
    ("a whole number, at least 0", lambda x: operator.index(x) >= 0, "stats_window_size"),
    ("at least 1", lambda x: x >= 1, "target_update_interval prior_episodes"),
    ("at least 0", lambda x: x >= 0, "target_kl clip_range clip_range_vf posterior_episodes rl_episodes"),
    (
        "in [0, 1]",
        lambda x: 0 <= x <= 1,
        "gamma gae_lambda prioritized_beta exploration_eps",
    ),
    ("in (0, 1]", lambda x: 0 < x <= 1, "tau mask_probability"),
    ("positive", lambda x: x > 0, "max_grad_norm max_grad_value"),
    (
        "finite and at least 0",
        lambda x: 0 <= x < math.inf,
        "learning_rate critic_learning_rate encoder_learning_rate ent_coef_learning_rate vf_coef kl_coef "
        "prior_scale prioritized_alpha termination_margin deliberation_cost mean_penalty log_std_penalty "
        "pre_tanh_penalty reward_scale",
    ),
    ("finite and positive", lambda x: 0 < x < math.inf, "prioritized_eps"),
    ("finite", math.isfinite, "ent_coef target_entropy kappa"),
    ("a number", lambda x: not math.isnan(x), "learning_starts safety_threshold"),
]
_MAY_BE_TEXT = ("ent_coef", "target_entropy")


def check_ranges(model: Any) -> None:
    """Raise for the first setting out of range. Schedules, and settings left at None, are not judged."""
    settings = {name: getattr(model, name, None) for name in _arguments(type(model))}
    settings["stats_window_size"] = model._stats_window_size
    for description, holds, names in _RANGES:
        for name in names.split():
            value = settings.get(name)
            if value is None or callable(value) or (name in _MAY_BE_TEXT and isinstance(value, str)):
                continue
            if not _satisfies(holds, value):
                raise ValueError(f"{name} must be {description}, got {value!r}.")
    if (given := settings.get("train_freq")) is not None:
        frequency = given[0] if isinstance(given, tuple) else given
        if not _satisfies(lambda x: x >= 1, frequency):
            raise ValueError(f"train_freq must be at least 1, or a tuple like (1, 'episode'); got {given!r}.")


def _arguments(algorithm: type) -> set[str]:
    """Those of our own classes: a user's subclass may give one of these names another meaning."""
    ours = [kind for kind in algorithm.__mro__ if kind.__module__.startswith("rl_plugins.")]
    return {name for kind in ours for name in inspect.signature(kind).parameters}


def _satisfies(holds: Callable[[Any], bool], value: Any) -> bool:
    try:
        return holds(value)
    except TypeError:
        return False
