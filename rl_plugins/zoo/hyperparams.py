"""A run's settings: a file's entry, then a trial's, then the flags."""

from argparse import Namespace
from contextlib import closing
from typing import Any

import gymnasium
import optuna
from optuna.storages.journal import JournalFileBackend, JournalStorage
from rl_zoo3 import get_wrapper_class
from rl_zoo3.exp_manager import ExperimentManager
from stable_baselines3.common.preprocessing import is_image_space

from rl_plugins.modules.features import is_small_grid
from rl_plugins.zoo.algorithms import ALGORITHMS, CONVERTERS, base_name
from rl_plugins.zoo.checks import checked
from rl_plugins.zoo.errors import UsageError
from rl_plugins.zoo.files import find_entry


def read_settings(arguments: Namespace) -> tuple[dict[str, Any], str]:
    """The settings, and which file's entry they start from. This package's algorithms get checked ones."""
    algo, env_id = arguments.algo, arguments.env
    entry, origin = find_entry(
        base_name(algo), env_id, ExperimentManager.is_atari(env_id), arguments.conf_file
    )
    layers = {origin: entry, "the trial": _trial(arguments), "--hyperparams": arguments.hyperparams or {}}
    settings: dict[str, Any] = {}
    for name, layer in layers.items():
        try:
            settings |= checked(layer, ALGORITHMS[algo]) if algo in ALGORITHMS else layer
        except UsageError as error:
            raise UsageError(f"In {name}: {error}") from error
    if settings.get("constraints") and algo not in ALGORITHMS:
        raise UsageError(f"{algo} is RL Zoo's own algorithm, and takes no constraints.")
    if not (settings.get("constraints") or arguments.trained_agent):  # the same run as without the key
        settings.pop("constraints", None)
    if arguments.n_timesteps > 0:
        settings["n_timesteps"] = arguments.n_timesteps
    if "n_timesteps" not in settings:
        raise UsageError(f"There is no n_timesteps in {origin}. Add it, or pass --n-timesteps.")
    settings["n_timesteps"] = int(settings["n_timesteps"])
    if env_kwargs := settings.pop("env_kwargs", {}) | (arguments.env_kwargs or {}):
        settings["env_kwargs"] = env_kwargs
    if "policy" not in settings:
        settings["policy"] = _policy_for(env_id, settings)
    return dict(sorted(settings.items())), origin


def _trial(arguments: Namespace) -> dict[str, Any]:
    if arguments.trial_id is None:
        return {}
    if not (arguments.storage and arguments.study_name):
        raise UsageError("--trial-id needs --storage and --study-name.")
    storage = arguments.storage
    if storage.endswith(".log"):
        storage = JournalStorage(JournalFileBackend(storage))
    trial = optuna.load_study(storage=storage, study_name=arguments.study_name).trials[arguments.trial_id]
    return CONVERTERS[base_name(arguments.algo)](trial.params)


def _policy_for(env_id: str, settings: dict[str, Any]) -> str:
    with closing(gymnasium.spec(env_id).make(**settings.get("env_kwargs", {}))) as env:
        wrap = get_wrapper_class(settings)
        space = (wrap(env) if wrap else env).observation_space
    if isinstance(space, gymnasium.spaces.Dict | gymnasium.spaces.Tuple):
        return "MultiInputPolicy"
    return "CnnPolicy" if is_image_space(space) or is_small_grid(space) else "MlpPolicy"
