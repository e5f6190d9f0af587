"""The base of every class: it trains, logs and saves a model that acts."""

import json
import os
import time
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.utils import update_learning_rate
from stable_baselines3.common.vec_env import VecNormalize

from rl_plugins._migrations.models import upgrade_settings
from rl_plugins.learner.gradients import members
from rl_plugins.recipes.base.recipe import in_group
from rl_plugins.recipes.parts.constraints import require_shield_for
from rl_plugins.recording import flush_recordings
from rl_plugins.sb3.common.acting_model import ActingModel
from rl_plugins.sb3.common.interruption import Interruption
from rl_plugins.sb3.common.io import drop_in, files
from rl_plugins.sb3.common.io.export import ExportedPolicy, exported
from rl_plugins.sb3.common.io.saved_statistics import (
    require_same_normalization,
)


class Algorithm(ActingModel):
    """Runs ``recipe_class`` under SB3. The recipe's settings are the model's arguments and attributes.

    Weights, targets included, belong to the policy. The agent and the loss only refer to them, and are built
    anew when they change.
    """

    # Training

    @contextmanager
    def _interruptible(self) -> Iterator[None]:
        """Around ``learn``: however it ends, the model can be saved and resumed."""
        self._interruption, self._is_mid_step = Interruption(), False
        try:
            with self._interruption.deferred():
                yield
        finally:
            self._expect(is_alone=False)
            if self._is_mid_step:
                self._last_obs = None  # the next learn() resets the environments
            flush_recordings()

    @contextmanager
    def _timed(self, activity: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self._seconds[activity] += time.perf_counter() - start

    def _update(self, *arguments: Any) -> Any:
        """The recipe's ``update``, at the scheduled learning rate."""
        start, recipe = time.perf_counter(), self.recipe
        self._update_learning_rate(recipe.networks.optimizer)
        try:
            return recipe.update(*arguments)
        finally:
            self._seconds["optimizing"] += time.perf_counter() - start

    def _update_learning_rate(self, optimizers: Any) -> None:
        """The recipe sets the rates of its own optimizers. Any others get the scheduled one, as in SB3."""
        rate = self.recipe.set_learning_rates(self.lr_schedule(self._current_progress_remaining))
        self.logger.record("train/learning_rate", rate)
        if optimizers is not (own := self.recipe.networks.optimizer):
            for optimizer in optimizers if isinstance(optimizers, list) else [optimizers]:
                if optimizer not in members(own):
                    update_learning_rate(optimizer, rate)

    # Logs

    def _record_diagnostics(self) -> None:
        """Runs only when logs are written."""
        figures, logger = self.recipe.logs() | in_group("time", self._seconds), self.logger
        if "train/loss" in figures:
            figures["train/loss"] = logger.name_to_value.get(
                "train/loss", figures["train/loss"]
            )  # SB3's holds
            logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        for name, value in figures.items():
            logger.record(name, value)

    def dump_logs(self, *args: Any, **kwargs: Any) -> None:
        if self.logger.output_formats or self._custom_logger:  # else nobody can see them
            self._record_diagnostics()
        super().dump_logs(*args, **kwargs)

    # Saving

    def save(
        self, path: Any, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
    ) -> None:
        """As in SB3. If this fails or is cut short, a file that was at ``path`` is still whole."""
        self._note_statistics()
        with files.replacing(path, "zip") as file:
            super(Algorithm, drop_in.for_saving(self)).save(file, exclude, include)

    def _note_statistics(self) -> None:
        self._statistics = self._normalization.state(self.env)
        if self._statistics:
            self._normalizes_observations = any(layer["observations"] for layer in self._statistics)

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: torch.device | str = "auto"
    ) -> None:
        """As in SB3. The weights of a file come with its ``VecNormalize`` statistics."""
        if isinstance(load_path_or_dict, dict):
            return self._set_parameters(load_path_or_dict, exact_match, device)
        with files.reading(load_path_or_dict, "zip", files.MODEL) as file:
            with zipfile.ZipFile(file) as archive:
                saved = json.loads(archive.read("data"))
            normalized = saved.get("_normalizes_observations")
            if self.env is not None:
                require_same_normalization(normalized, bool(saved.get("_n_updates")), self.env)
            self._set_parameters(load_from_zip_file(file, False, device=device)[1], exact_match, device)
        if saved.get("_statistics"):
            self._statistics, self._normalizes_observations = saved["_statistics"], normalized
            vars(self).pop("_normalization", None)
            self._restore_normalization(self.env)

    def _set_parameters(self, parameters: Any, exact_match: bool, device: torch.device | str) -> None:
        """Weights that learned without constraints can go behind new ones."""
        parameters = dict(parameters)
        require_shield_for(saved := parameters.pop("_constraints", None), self._constraints)
        if self._constraints is not None:
            parameters["_constraints"] = saved or {}
        super().set_parameters(parameters, exact_match, device)

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        names, variables = super()._get_torch_save_params()
        return names + ["_constraints"] * (self._constraints is not None), variables

    def export(self, vec_normalize: VecNormalize | str | os.PathLike[str] | None = None) -> ExportedPolicy:
        """The deterministic policy as a module of its own, with any normalization of observations inside.

        ``vec_normalize``, or the path of a saved one, is needed only for a file that holds no statistics.
        """
        return exported(self, vec_normalize)

    @classmethod
    def load(
        cls,
        path: Any,
        env: Any = None,
        device: torch.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Self:
        """As in SB3: ``kwargs`` replace saved settings. The file holds pickles, so it must be trusted."""
        inherited = super().load

        def sb3_load(file: Any, objects: dict[str, Any], /, **settings: Any) -> Any:
            try:
                return inherited(file, env, device, objects, print_system_info, force_reset, **settings)
            except (
                KeyError
            ) as error:  # SB3 answers any ValueError by looking for one optimizer, which SAC lacks
                if error.args == ("policy.optimizer",) and isinstance(error.__context__, ValueError):
                    raise error.__context__ from None
                raise

        return drop_in.load(cls, sb3_load, path, env is not None, custom_objects, kwargs)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_constraints", *self._all_unsaved()]

    @classmethod
    def _all_unsaved(cls) -> set[str]:
        """Each class lists its own, so that one base cannot hide another's."""
        return {name for base in cls.__mro__ for name in vars(base).get("_unsaved", ())}

    def __getstate__(self) -> dict[str, Any]:
        self._note_statistics()
        unsaved = self._all_unsaved()
        return {name: value for name, value in vars(self).items() if name not in unsaved}

    def __setstate__(self, state: dict[str, Any]) -> None:
        upgrade_settings(self._name, state)  # an older option holds a whole model
        vars(self).update(state)
