"""Finding a run's model, and playing it in the environment that it was trained in."""

import re
from argparse import Namespace
from collections.abc import Generator
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from rl_zoo3 import create_test_env
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.utils import EnvironmentName
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecEnv,
    VecFrameStack,
    unwrap_vec_normalize,
)

from rl_plugins._migrations import runs as older
from rl_plugins.sb3.common.algorithm import Algorithm
from rl_plugins.sb3.common.env.normalization import with_finals
from rl_plugins.zoo.errors import UsageError
from rl_plugins.zoo.flags import require_env
from rl_plugins.zoo.models import BEST, load_for_playing, saved_normalizer, with_statistics
from rl_plugins.zoo.plans import thaw
from rl_plugins.zoo.runs import FROZEN, final_model, is_finished, numbered_runs
from rl_plugins.zoo.six_values import taking_six_values
from rl_plugins.zoo.tasks import adapted_state, adapts

_NEEDED = (
    *("env_kwargs", "env_wrapper", "vec_env_wrapper", "frame_stack", "normalize"),
    *("train_tasks", "test_tasks", "task_seed"),
)


@dataclass
class Trained:
    model: Any
    env: VecEnv
    settings: dict[str, Any]
    folder: Path

    def play(self, deterministic: bool, seed: int) -> Generator[Any, None, None]:
        """Yields None after the reset, and then the infos of each step, without end."""
        model, env, is_ours = self.model, self.env, isinstance(self.model, Algorithm)
        state = adapted_state(model, env, self.settings, seed) if adapts(type(model)) else None
        with model.masks_from(env) if is_ours else nullcontext():
            observation, starts = env.reset(), np.ones(env.num_envs, bool)
            yield None
            while True:
                action, state = model.predict(observation, state, starts, deterministic)
                following, rewards, starts, infos = env.step(action)
                if adapts(type(model)):
                    state = model.observe(state, observation, action, rewards, with_finals(following, infos))
                observation = following
                yield infos


def open_trained(
    given: Namespace, seed: int, device: str, env_kwargs: dict[str, Any], **kwargs: Any
) -> Trained:
    """The model that the flags name. ``kwargs`` are for RL Zoo's ``create_test_env``."""
    require_env(given.env, given.gym_packages)
    name, path = EnvironmentName(given.env), _find_model(given)
    print(f"Loading {path}")
    folder = path.parent
    settings = thaw(folder)[1] if (folder / FROZEN).exists() else older.settings_of(folder, name, _NEEDED)
    normalizer = saved_normalizer(given.algo, path, name)
    if normalizer is None and settings.get("normalize"):
        raise UsageError(
            f"{path} was trained under VecNormalize, but its statistics are missing from {folder}."
        )
    usual_class = SubprocVecEnv if kwargs.get("n_envs", 1) > 1 else DummyVecEnv
    try:
        env = create_test_env(
            given.env,
            seed=seed,
            hyperparams=dict(settings),
            env_kwargs=settings.get("env_kwargs", {}) | env_kwargs,
            vec_env_cls=taking_six_values(ExperimentManager.default_vec_env_cls or usual_class),
            **kwargs,
        )
    except TypeError as error:
        if "render_mode" not in str(error):
            raise
        advice = ": pass --no-render" if kwargs.get("should_render") else ""
        raise UsageError(f"The environment takes no render_mode{advice}.") from error
    if normalizer is not None:
        env = with_statistics(env, normalizer)
    if (wrapper := unwrap_vec_normalize(env)) is not None:
        wrapper.training = wrapper.norm_reward = False
    if settings.get("frame_stack"):
        env = VecFrameStack(env, settings["frame_stack"])
    # An older file takes its statistics from the environment. But SB3 refuses one with other spaces, which
    # other arguments may give.
    fitting = None if env_kwargs and normalizer is None else env
    model = load_for_playing(given.algo, path, env=fitting, device=device, seed=seed)
    return Trained(model, env, settings, folder)


def _find_model(given: Namespace) -> Path:
    logs = Path(given.folder)
    runs = numbered_runs(logs, given.algo, given.env)
    if given.exp_id < 0 or not (runs or given.exp_id):  # RL Zoo's layout for a run with no number
        folders = [logs / given.algo]
    else:
        folders = [folder for number, folder in runs if given.exp_id in (0, number)]
    folders = [folder for folder in folders if folder.is_dir()]
    if given.load_checkpoint is None and not given.load_last_checkpoint:
        candidates = [folder for folder in folders if is_finished(folder)][-1:] or folders
    else:
        candidates = folders
    for folder in reversed(candidates):
        if (path := _model_in(folder, given)).is_file():
            if folder != folders[-1]:
                print(f"{folders[-1]} is later, but is unfinished or lacks that model. --exp-id picks a run.")
            return path
    missing = _model_in(candidates[-1], given) if candidates else f"such run in {logs / given.algo}"
    raise UsageError(f"There is no {missing}. Train first, or check --folder, --algo, --env and --exp-id.")


def _model_in(folder: Path, given: Namespace) -> Path:
    steps = given.load_checkpoint
    if given.load_last_checkpoint:
        matches = (re.fullmatch(r"rl_model_(\d+)_steps\.zip", path.name) for path in folder.iterdir())
        steps = max((int(match[1]) for match in matches if match), default="*")
    if steps is not None:
        return folder / f"rl_model_{steps}_steps.zip"
    return folder / BEST if given.load_best else final_model(folder, EnvironmentName(given.env))
