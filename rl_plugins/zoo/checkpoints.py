"""All that a run needs to go on after a kill, in one file that is replaced whole."""

import io
import pickle
import re
import time
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from rl_plugins._util.files import atomic_write
from rl_plugins.zoo.costs import CostRecorder, Costs
from rl_plugins.zoo.errors import UsageError
from rl_plugins.zoo.models import BUFFER, save_model
from rl_plugins.zoo.runs import CHECKPOINT, LOGS

EVALUATION_LISTS = tuple(f"evaluations_{x}" for x in ("timesteps", "results", "length", "successes"))
_MODEL, _STATE = "model.zip", "state.pkl"
_LEAST_SECONDS_BETWEEN, _MOST_SHARE_OF_TIME, _QUICK_SECONDS = 10.0, 0.02, 1.0


@dataclass
class Checkpoint:
    """What the file holds beside the model and its replay buffer.

    Attributes:
        evaluations: the lists of the evaluation callback, by their names there.
        logs: ``progress.csv`` and the ``Monitor`` files, by name.
        costs: of the steps so far, if the environment reports any.
    """

    steps: int
    normalizer: VecNormalize | None
    evaluations: dict[str, list[Any]]
    logs: dict[str, bytes]
    costs: Costs | None = None

    @staticmethod
    def write(folder: Path, model: Any, evaluation: BaseCallback | None, costs: Costs | None) -> None:
        lists = {name: getattr(evaluation, name) for name in EVALUATION_LISTS if hasattr(evaluation, name)}
        files = [x for x in folder.iterdir() if x.name == LOGS or re.fullmatch(r"\d+\.monitor\.csv", x.name)]
        logs = {path.name: path.read_bytes() for path in files}
        state = Checkpoint(model.num_timesteps, model.get_vec_normalize_env(), lists, logs, costs)
        model.save(saved := io.BytesIO())
        with atomic_write(folder / CHECKPOINT) as file, zipfile.ZipFile(file, "w") as archive:
            archive.writestr(_STATE, pickle.dumps(vars(state)))
            archive.writestr(_MODEL, saved.getvalue())
            if hasattr(model, "save_replay_buffer"):
                # SB3 takes only the standard library's buffered streams.
                with io.BufferedWriter(archive.open(BUFFER, "w", force_zip64=True)) as member:  # type: ignore[type-var]
                    model.save_replay_buffer(member)

    @staticmethod
    def read(folder: Path) -> "Checkpoint | None":
        if not (path := folder / CHECKPOINT).exists():
            return None
        try:
            with zipfile.ZipFile(path) as archive:
                if (member := archive.testzip()) is not None:
                    raise zipfile.BadZipFile(f"{member} fails its checksum")
                return Checkpoint(**pickle.loads(archive.read(_STATE)))
        except (zipfile.BadZipFile, KeyError) as error:
            raise UsageError(f"{path} is damaged: {error}. Remove it to start this run again.") from error

    def restore_episodes(self, folder: Path) -> None:
        """A new ``Monitor`` overwrites its file, so earlier episodes get another that SB3 also reads."""
        for name in self.logs.keys() - {LOGS}:
            with atomic_write(folder / name.replace(".", f".until_{self.steps}.", 1)) as file:
                file.write(self.logs[name])

    def load_model(self, folder: Path, algorithm: type[BaseAlgorithm], env: VecEnv, **kwargs: Any) -> Any:
        with zipfile.ZipFile(folder / CHECKPOINT) as archive:
            model: Any = algorithm.load(io.BytesIO(archive.read(_MODEL)), env, **kwargs)
            if BUFFER in archive.namelist():
                with io.BufferedReader(archive.open(BUFFER)) as member:  # type: ignore[type-var]
                    model.load_replay_buffer(member)
        # With the run's own seed, its first episodes and random numbers would come again.
        model.set_random_seed(int(np.random.default_rng([model.seed, self.steps]).integers(2**31)))
        return model


class Checkpoints(BaseCallback):
    """Writes the checkpoint between rollouts, when every step is stored and learned from.

    Args:
        save_freq: if positive, the calls after which a model is kept for good. A quick checkpoint follows.
    """

    def __init__(
        self, folder: Path, evaluation: BaseCallback | None, recorder: CostRecorder, save_freq: int
    ) -> None:
        super().__init__()
        self.folder, self.evaluation, self.recorder, self.save_freq = folder, evaluation, recorder, save_freq
        self.due = self.seconds_taken = 0.0

    def _on_training_start(self) -> None:
        self.due = time.monotonic() + _LEAST_SECONDS_BETWEEN

    def _on_step(self) -> bool:
        if self.save_freq > 0 and self.n_calls % self.save_freq == 0:
            save_model(self.model, self.folder / f"rl_model_{self.num_timesteps}_steps.zip")
            if self.seconds_taken < _QUICK_SECONDS:
                self.due = 0.0
        return True

    def _on_rollout_start(self) -> None:
        if (start := time.monotonic()) < self.due:
            return
        try:
            Checkpoint.write(self.folder, self.model, self.evaluation, self.recorder.recorded())
        except OSError as error:  # as for a replay buffer that is larger than the disk
            print(f"Training goes on, but the checkpoint of step {self.model.num_timesteps} failed: {error}")
        self.seconds_taken = time.monotonic() - start
        self.due = start + max(_LEAST_SECONDS_BETWEEN, self.seconds_taken / _MOST_SHARE_OF_TIME)
