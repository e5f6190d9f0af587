"""Saving and loading models."""

import difflib
import inspect
import json
import warnings
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from gymnasium import spaces
from stable_baselines3.common.save_util import json_to_data

from rl_plugins.sb3._checks import CheckedAlgorithm
from rl_plugins.sb3._files import (
    FORMAT_VERSION,
    MODEL,
    check_format,
    name_of,
    reading,
    replacing,
    saved_settings,
)
from rl_plugins.sb3._translation import keeping_observations

__all__ = ["FORMAT_VERSION", "SavedAlgorithm"]

Self = TypeVar("Self", bound="SavedAlgorithm")

# SB3's files do not name their algorithm, so it is told by its settings. The first match holds.
_MARKS = {
    "PEARL": {"context_size", "tasks_per_update"},
    "GPBoundedDQN": {"gp_inputs", "mask_probability"},
    "BootstrappedDQN": {"n_members", "prior_scale", "mask_probability"},
    "ProximalOptionCritic": {"n_options", "termination_margin", "n_epochs"},
    "OptionCritic": {"n_options", "termination_margin"},
    "DQN": {"exploration_final_eps", "tau"},
    "SAC": {"target_entropy", "tau"},
    "TD3": {"policy_delay", "target_noise_clip"},
    "PPO": {"gae_lambda", "n_epochs"},
    "A2C": {"gae_lambda", "normalize_advantage"},
}


class SavedAlgorithm(CheckedAlgorithm):
    """Files are replaced atomically, carry a format version, and are checked before they are opened."""

    format_version: int

    def save(
        self, path: Any, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
    ) -> None:
        """As in SB3. If this fails or is cut short, a file that was at ``path`` is still whole."""
        with replacing(path, "zip") as file:
            super().save(file, exclude, include)

    @classmethod
    def load(
        cls: type[Self],
        path: Any,
        env: Any = None,
        device: torch.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Self:
        """As in SB3: ``kwargs`` replace saved settings. The file holds pickles, so it must be trusted."""
        with reading(path, "zip", MODEL) as file:
            settings = saved_settings(file)
            check_format(file, settings.get("format_version", 1))
            cls._check_algorithm(name_of(file), settings)
            cls._check_names(kwargs, settings)
            entries = {name: settings.get(name) for name in ("observation_space", "action_space")}
            saved = {} if env is None else json_to_data(json.dumps(entries), custom_objects)
            # SB3 trains on scalar and integer Boxes as they are. The same networks serve the tidy forms.
            if isinstance(actions := saved.get("action_space"), spaces.Box):
                custom_objects = {"action_space": cls._tidy_action_space(actions), **(custom_objects or {})}
            with keeping_observations(saved.get("observation_space")):
                return super().load(
                    file, env, device, custom_objects, print_system_info, force_reset, **kwargs
                )

    @classmethod
    def _check_algorithm(cls, file_name: str, settings: dict[str, Any]) -> None:
        saved = next((name for name, marks in _MARKS.items() if marks <= settings.keys()), None)
        ours = (kind.__name__ for kind in cls.__mro__ if kind.__module__.startswith("rl_plugins."))
        expected = next((name for name in ours if name in _MARKS), None)
        if saved and expected and saved != expected:
            raise ValueError(f"{file_name} holds a model of {saved}, not of {expected}: use {saved}.load().")

    @classmethod
    def _check_names(cls, given: Iterable[str], settings: dict[str, Any]) -> None:
        """SB3 makes an attribute of any keyword, so a misspelt one would change nothing."""
        arguments = (inspect.signature(kind.__init__).parameters for kind in cls.__mro__)  # type: ignore[misc]
        known = {"replay_buffer", *settings}.union(dir(cls), *arguments)
        for name in sorted(set(given) - known):
            if meant := difflib.get_close_matches(name, known, 1, 0.85):
                raise TypeError(f"{cls.__name__} has no setting {name!r}. Did you mean {meant[0]!r}?")
            warnings.warn(
                f"{cls.__name__} has no setting {name!r}: it only becomes an attribute.", stacklevel=3
            )
