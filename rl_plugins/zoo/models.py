"""A run's saved models, each with the ``VecNormalize`` statistics of the moment when it was saved."""

import inspect
import pickle
from copy import deepcopy
from pathlib import Path
from typing import Any

import rl_zoo3
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize

from rl_plugins._migrations import runs as older
from rl_plugins._util.files import atomic_write
from rl_plugins.sb3.common.algorithm import Algorithm
from rl_plugins.zoo.algorithms import ALGORITHMS, ALL_ALGORITHMS
from rl_plugins.zoo.errors import UsageError

BEST, BUFFER = "best_model.zip", "replay_buffer.pkl"
_NORMALIZER_SETTINGS = inspect.signature(VecNormalize).parameters.keys() - {"venv", "training"}
# Playing needs no schedule, whose pickle may be of another Python, and no buffer.
_NO_SCHEDULES = {"learning_rate": 0.0, "clip_range": 0.0, "lr_schedule": lambda _: 0.0}
_NO_BUFFER: dict[str, Any] = {"buffer_size": 1, "optimize_memory_usage": False}
_NO_BUFFER |= {"replay_buffer_class": None, "replay_buffer_kwargs": {}}


def save_model(model: BaseAlgorithm, path: Path) -> None:
    """This package's models hold their statistics. Those of RL Zoo's other algorithms go beside them."""
    if not isinstance(model, Algorithm):
        save_normalizer(model, _own_statistics(path))
    with atomic_write(path) as file:
        model.save(file)  # type: ignore[arg-type]


def save_normalizer(model: BaseAlgorithm, path: Path) -> None:
    if (normalizer := model.get_vec_normalize_env()) is not None:
        with atomic_write(path) as file:
            pickle.dump(normalizer, file)


def load_for_playing(algo: str, path: Path, **kwargs: Any) -> Any:
    objects = _NO_SCHEDULES | (deepcopy(_NO_BUFFER) if algo in rl_zoo3.ALGOS else {})
    return ALL_ALGORITHMS[algo].load(path, custom_objects=objects, **kwargs)


def saved_normalizer(algo: str, path: Path, env_name: str) -> VecNormalize | None:
    """The one that the model at ``path`` was trained under, if any."""
    if (
        algo in ALGORITHMS
        and (held := load_for_playing(algo, path, device="cpu").get_normalizer()) is not None
    ):
        return held
    own = _own_statistics(path)
    try:
        file = own if own.exists() else older.statistics_file(path, env_name)
    except LookupError as error:
        raise UsageError(
            f"{error} With those it may act differently. Use the final model or, to accept that, copy "
            f"that file to {own}."
        ) from error
    return None if file is None else pickle.loads(file.read_bytes())


def with_statistics(env: VecEnv, saved: VecNormalize) -> VecEnv:
    """``env`` with the statistics of ``saved``, under a ``VecNormalize`` like that if it has none."""
    state = vars(saved)
    if (own := unwrap_vec_normalize(env)) is None:
        env = own = VecNormalize(env, **{name: state[name] for name in _NORMALIZER_SETTINGS if name in state})
    vars(own).update({name: deepcopy(state[name]) for name in ("obs_rms", "ret_rms") if name in state})
    return env


def files_beside(model: Path, env_name: str) -> list[Path]:
    """What a run that starts from ``model`` may read with it."""
    names = [BUFFER, _own_statistics(model).name, "vecnormalize.pkl", f"{env_name}/vecnormalize.pkl"]
    return [model.parent / name for name in names if (model.parent / name).is_file()]


def _own_statistics(model: Path) -> Path:
    return model.with_name(f"{model.name.removesuffix('.zip')}_vecnormalize.pkl")
