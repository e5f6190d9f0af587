"""The settings of older SB3 models."""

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


def unnamed_algorithm(settings: Set[str]) -> str | None:
    """Which of this package's own algorithms has such settings, for a file that does not name its class."""
    return next((name for name, marks in _MARKS.items() if marks <= settings), None)


def upgrade_settings(algorithm: str, settings: dict[str, Any]) -> None:
    """Add, change and remove a model's unpickled attributes, before the model is built from them."""
    state = settings.setdefault("_recipe_state", {})
    if "_running_loss" in settings:
        state["running_loss"] = settings.pop("_running_loss")
    if len(options := settings.pop("_last_options", ())):
        settings["_last_state"] = (options,)
    if algorithm == "GPBoundedDQN":  # such a GP read the whole list of candidates, and an index into it
        settings.setdefault("_reads_candidates", False)
