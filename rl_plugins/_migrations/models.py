"""The settings of older SB3 models."""

import warnings
from collections.abc import Set
from typing import Any

# The first match holds.
_MARKS = {
    "PEARL": {"context_size", "tasks_per_update"},
    "GPBoundedDQN": {"gp_inputs", "mask_probability"},
    "BootstrappedDQN": {"n_members", "prior_scale", "mask_probability"},
    "ProximalOptionCritic": {"n_options", "termination_margin", "n_epochs"},
    "OptionCritic": {"n_options", "termination_margin"},
}
_TAKE_CONSTRAINTS = (
    "DQN",
    "BootstrappedDQN",
    "GPBoundedDQN",
    "OptionDQN",
    "SAC",
    "PPO",
    "ProximalOptionCritic",
)
_VIOLATION_COUNTS = ("violations", "pending_updates", "violating_envs", "violating_episodes")


def unnamed_algorithm(settings: Set[str]) -> str | None:
    """Which of this package's own algorithms has such settings, for a file that does not name its class."""
    return next((name for name, marks in _MARKS.items() if marks <= settings), None)


def upgrade_settings(algorithm: str, settings: dict[str, Any]) -> None:
    """Add, change and remove a model's unpickled attributes, before the model is built from them."""
    state = settings.setdefault("_recipe_state", {})
    if algorithm in _TAKE_CONSTRAINTS:
        settings.setdefault("constraints", None)
    if algorithm == "OptionDQN":
        settings.update({"discover": None, "goal_updates_per_step": 0.25} | settings)
    if algorithm == "PEARL":
        settings.setdefault("warmup_repeat", 0.0)
    if "_running_loss" in settings:
        state["running_loss"] = settings.pop("_running_loss")
    if (tuner := settings.pop("_tuner", None)) is not None:
        state["tuner"] = dict(vars(tuner))
    if len(options := settings.pop("_last_options", ())):
        settings["_last_state"] = (options,)
    if algorithm == "GPBoundedDQN":
        _upgrade_gp_bounded(settings)


def _upgrade_gp_bounded(settings: dict[str, Any]) -> None:
    settings.pop("_extremes", None)
    settings.pop("_head_training", None)
    if (log := settings.pop("_safety_log", None)) is not None:
        settings["_recipe_state"].update(
            violations=log.violations,
            pending_updates=settings.pop("_owed_updates"),
            violating_envs=sorted(log.spoilt),
            violating_episodes=list(log.episodes),
            safe_set_sizes=list(log.set_sizes),
        )
    if settings.pop("_normalized_observations", False):
        settings["_normalizes_observations"] = True
    # A file that does not say has a GP over the whole list of candidates, and an index into it.
    if not settings.setdefault("_reads_candidates", False) and settings.get("candidate_key") is not None:
        warnings.warn(
            "This file's GP sees the whole list of candidates and not the chosen one, so its bounds say "
            "little. Build a new model, and give it this one's replay buffer.",
            stacklevel=2,
        )


def upgraded_gp_parameters(model: Any, parameters: dict[str, Any]) -> dict[str, Any]:
    """An older GPBoundedDQN trained its head and counted violations itself. Its shield saved no steps."""
    counts = {
        name: model._recipe_state.pop(name) for name in _VIOLATION_COUNTS if name in model._recipe_state
    }
    model._recipe_state.pop("alarms", None)
    if "_constraints" in parameters or "safety_critic" not in parameters or model.cost_key is None:
        return parameters
    parameters, state = dict(parameters), model._constraints.shielding.state_dict()
    for name in ("target", "optimizer"):
        if name in state and f"_head_training.{name}" in parameters:
            state[name] = parameters.pop(f"_head_training.{name}")
    return parameters | {"_constraints": {"safety": state | {"log": state["log"] | counts}}}
