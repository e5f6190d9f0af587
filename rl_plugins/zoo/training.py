"""Training one run in its folder, from its checkpoint if it has one."""

import csv
import importlib
import time
from argparse import Namespace
from collections import OrderedDict
from contextlib import ExitStack, suppress
from pathlib import Path
from pprint import pprint
from typing import Any

import torch
import yaml
from rl_zoo3.utils import EnvironmentName
from stable_baselines3.common.callbacks import BaseCallback, ProgressBarCallback
from stable_baselines3.common.logger import CSVOutputFormat
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecEnv

from rl_plugins._util.files import atomic_write, write_text
from rl_plugins.zoo.algorithms import ALGORITHMS
from rl_plugins.zoo.checkpoints import EVALUATION_LISTS, Checkpoint, Checkpoints
from rl_plugins.zoo.costs import CostRecorder
from rl_plugins.zoo.flags import require_env
from rl_plugins.zoo.identity import Describer
from rl_plugins.zoo.manager import Manager
from rl_plugins.zoo.models import BEST, BUFFER, save_model, save_normalizer, saved_normalizer
from rl_plugins.zoo.plans import check_sources, thaw
from rl_plugins.zoo.runs import CHECKPOINT, LOGS, UNFINISHED, Record

_BEST_SCORE = "best_score.txt"
_SECONDS_BETWEEN_NOTES = 1.0


def train(folder: Path, tensorboard_log: str | None = None) -> None:
    """Finish the run in ``folder``. ``tensorboard_log`` replaces the flag of that name."""
    record = Record.read(folder)
    check_sources(record)
    arguments, settings = thaw(folder)
    arguments.tensorboard_log = tensorboard_log or arguments.tensorboard_log
    set_up_process(arguments)
    print(f"{record.label}, in {folder}")
    pprint(settings)
    for leftover in folder.glob(".*.partial"):  # of a kill while writing
        leftover.unlink()
    with ExitStack() as cleanup:
        _Run(folder, arguments, settings, cleanup).finish(f"{record.algo}_seed{record.seed}_{record.digest}")


def set_up_process(arguments: Namespace) -> None:
    require_env(arguments.env, arguments.gym_packages)
    set_random_seed(arguments.seed)
    if arguments.num_threads > 0:
        torch.set_num_threads(arguments.num_threads)


class _Run(Manager):
    def __init__(
        self, folder: Path, arguments: Namespace, settings: dict[str, Any], cleanup: ExitStack
    ) -> None:
        _write_zoo_files(folder, arguments, settings)
        super().__init__(arguments, settings)
        self.folder, self.save_path, self.cleanup = folder, str(folder), cleanup
        self.checkpoint = Checkpoint.read(folder)
        self.recorder = CostRecorder(
            arguments.cost_keys or (), self.checkpoint.costs if self.checkpoint else None
        )
        if self.checkpoint is not None:
            print(f"Going on from step {self.checkpoint.steps}")
            self.checkpoint.restore_episodes(folder)
            self.saved_normalizer = self.checkpoint.normalizer
        elif arguments.trained_agent:
            self.saved_normalizer = saved_normalizer(self.algo, Path(arguments.trained_agent), self.env_name)

    def finish(self, name: str) -> None:
        """``name`` keeps the run's TensorBoard logs apart from those of runs beside it."""
        if self.args.track:
            self.cleanup.enter_context(_tracking(self.args, self.settings, name))
        evaluation = self._scoring() if self.args.eval_freq > 0 else None
        model = self._model(self._closed_at_the_end(self.create_envs(self.n_training_envs)))
        done = self.checkpoint.steps if self.checkpoint else 0
        options = self.learn_arguments(model) | {"tb_log_name": name, "reset_num_timesteps": not done}
        if self.args.log_interval != -1:
            options["log_interval"] = max(self.args.log_interval, 0) or None
        try:
            model.learn(self.n_timesteps - done, self._callbacks(evaluation, done), **options)
        except KeyboardInterrupt:
            self._save(model)
            raise
        if evaluation is not None:
            _evaluate_last(evaluation)
        if self.algo in ALGORITHMS:  # so that counts, as of violations, are complete
            model.dump_logs()
        model.logger.close()
        if (costs := self.recorder.recorded()) is not None:
            costs.write(self.folder)
        self._save(model)
        (self.folder / UNFINISHED).unlink()
        (self.folder / CHECKPOINT).unlink(missing_ok=True)

    def _closed_at_the_end(self, env: VecEnv) -> VecEnv:
        def close() -> None:
            with suppress(EOFError, BrokenPipeError):  # Ctrl-C also ends a SubprocVecEnv's workers
                env.close()

        self.cleanup.callback(close)
        return env

    def _scoring(self) -> Any:
        keeper = _KeepBest(self.folder)
        evaluation = self.evaluation(
            self.args.eval_freq, log_path=self.save_path, callback_on_new_best=keeper
        )
        self._closed_at_the_end(evaluation.eval_env)
        if (self.folder / _BEST_SCORE).exists():
            evaluation.best_mean_reward = float((self.folder / _BEST_SCORE).read_text())
        if self.checkpoint is not None:
            vars(evaluation).update(self.checkpoint.evaluations)
        return evaluation

    def _model(self, env: VecEnv) -> Any:
        own = {"tensorboard_log": self.tensorboard_log, "verbose": self.verbose, "device": self.device}
        if self.checkpoint is not None:
            return self.checkpoint.load_model(self.folder, self.algorithm, env, **own)
        settings = self.model_arguments(env) | own | {"seed": self.seed}
        if not self.args.trained_agent:
            return self.algorithm(env=env, **settings)
        settings = {key: x for key, x in settings.items() if key not in ("policy", "policy_kwargs")}
        model: Any = self.algorithm.load(self.args.trained_agent, env, **settings)
        if (buffer := Path(self.args.trained_agent).with_name(BUFFER)).exists():
            model.load_replay_buffer(buffer, self.args.truncate_last_trajectory)
        return model

    def _callbacks(self, evaluation: BaseCallback | None, done: int) -> list[BaseCallback]:
        save_freq = self.calls_in(self.args.save_freq) if self.args.save_freq > 0 else 0
        logs = _LogsOnDisk(self.folder, self.checkpoint.logs.get(LOGS, b"") if self.checkpoint else b"")
        bar = ProgressBarCallback() if self.args.progress else None
        own = [
            bar,
            self.recorder,
            evaluation,
            logs,
            Checkpoints(self.folder, evaluation, self.recorder, save_freq),
        ]
        callbacks = [*self.callbacks, *(callback for callback in own if callback is not None)]
        for callback in callbacks:
            callback.n_calls = done // self.n_training_envs
        return callbacks

    def _save(self, model: Any) -> None:
        print(f"Saving to {self.folder}")
        save_normalizer(model, self.folder / self.env_name / "vecnormalize.pkl")  # for RL Zoo's own scripts
        if self.args.save_replay_buffer and hasattr(model, "save_replay_buffer"):
            with atomic_write(self.folder / BUFFER) as file:
                model.save_replay_buffer(file)
        save_model(model, self.folder / f"{self.env_name}.zip")


class _KeepBest(BaseCallback):
    """The score is on disk too, because the best model may be newer than the checkpoint."""

    parent: Any

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder

    def _on_step(self) -> bool:
        save_model(self.model, self.folder / BEST)
        write_text(self.folder / _BEST_SCORE, repr(self.parent.best_mean_reward))
        return True


class _LogsOnDisk(BaseCallback):
    """The training logs for ``report``, after any ``earlier`` ones, and the step for the progress display."""

    def __init__(self, folder: Path, earlier: bytes) -> None:
        super().__init__()
        self.folder, self.earlier, self.due = folder, earlier.decode().splitlines(), 0.0

    def _on_training_start(self) -> None:
        writer = CSVOutputFormat(str(self.folder / LOGS))
        writer.keys = next(csv.reader(self.earlier), [])
        writer.file.writelines(f"{line}\n" for line in self.earlier)
        writer.file.flush()
        self.logger.output_formats.append(writer)

    def _on_step(self) -> bool:
        if time.monotonic() > self.due:
            write_text(self.folder / UNFINISHED, str(self.num_timesteps))
            self.due = time.monotonic() + _SECONDS_BETWEEN_NOTES
        return True


def _evaluate_last(evaluation: Any) -> None:
    """An evaluation at the last step came before the last update, so this one replaces it."""
    if evaluation.evaluations_timesteps[-1:] == [evaluation.model.num_timesteps]:
        for name in EVALUATION_LISTS:
            del getattr(evaluation, name, [])[-1:]
    evaluation.eval_freq = 1
    evaluation.on_step()


def _write_zoo_files(folder: Path, arguments: Namespace, settings: dict[str, Any]) -> None:
    """For people and for RL Zoo's own scripts. An object that YAML cannot name is only described."""
    flags = vars(arguments) | {"env_kwargs": settings.get("env_kwargs")}
    folder = folder / EnvironmentName(arguments.env)
    for name, entries in {"config.yml": settings, "args.yml": flags}.items():
        write_text(folder / name, yaml.dump(OrderedDict(sorted(entries.items())), Dumper=_Dumper))
    write_text(folder / "command.txt", arguments.command)


class _Dumper(yaml.Dumper):
    def represent_data(self, data: Any) -> yaml.Node:
        if not (data is None or type(data) in (OrderedDict, dict, list, tuple, str, int, float, bool)):
            text = str(Describer().plain(data))
            data = data if isinstance(data, type) and "#" not in text else text
        return super().represent_data(data)


def _tracking(arguments: Namespace, settings: dict[str, Any], name: str) -> Any:
    return importlib.import_module("wandb").init(
        name=f"{arguments.env}_{name}",
        project=arguments.wandb_project_name,
        entity=arguments.wandb_entity,
        group=arguments.wandb_group,
        tags=arguments.wandb_tags,
        config=vars(arguments) | {"saved_hyperparams": settings},
        sync_tensorboard=True,
        monitor_gym=True,
        save_code=True,
    )
