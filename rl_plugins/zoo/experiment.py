"""``rl-plugins train``: one run, a search, or every algorithm, environment and seed side by side."""

import contextlib
import importlib.util
import itertools
import os
import secrets
import shlex
import time
import uuid
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from pprint import pprint
from typing import Any

from filelock import FileLock, Timeout
from rich.markup import escape
from rich.progress import Progress

from rl_plugins.zoo import training
from rl_plugins.zoo.errors import UsageError
from rl_plugins.zoo.flags import require_env, train_parser
from rl_plugins.zoo.hyperparams import read_settings
from rl_plugins.zoo.launchers import LocalRun, RayCluster
from rl_plugins.zoo.plans import Plan, plans_for
from rl_plugins.zoo.runs import (
    CHECKPOINT,
    LOCK,
    OUTPUT,
    folders_by_digest,
    is_finished,
    new_folder,
    steps_done,
    write_plan,
)
from rl_plugins.zoo.search import Search

_EVALUATIONS, _ZOO_EVAL_FREQ, _POLL_SECONDS = 20, 25_000, 0.2


def run(flags: list[str]) -> None:
    given = train_parser().parse_args(flags)
    _check(given)
    given.command = shlex.join(["rl-plugins", "train", *flags])
    if given.track:  # Weights & Biases reads TensorBoard's files
        given.tensorboard_log = given.tensorboard_log or "runs"
    if given.seeds is None and given.seed < 0:
        given.seed = secrets.randbelow(2**31)
    plans = []
    for algo, env in itertools.product(dict.fromkeys(given.algo), dict.fromkeys(given.env)):
        require_env(env, given.gym_packages)
        arguments = Namespace(**vars(given) | {"algo": algo, "env": env})
        settings, origin = read_settings(arguments)
        print(f"{algo} on {env}: settings from {origin}")
        if given.optimize_hyperparameters:
            pprint(settings)
            training.set_up_process(arguments)
            return Search(arguments, settings).hyperparameters_optimization()
        if given.eval_freq is None:
            twentieth = max(settings["n_timesteps"] // _EVALUATIONS, 1)
            arguments.eval_freq = twentieth if given.seeds else _ZOO_EVAL_FREQ
        plans += plans_for(arguments, settings, given.seeds or [given.seed])
    return _run_several(plans, given) if given.seeds else _run_one(plans[0], given)


def _check(given: Namespace) -> None:
    """So that a mistake is named once, before anything starts."""
    if given.trained_agent and not (
        given.trained_agent.endswith(".zip") and os.path.isfile(given.trained_agent)
    ):
        raise UsageError(f"--trained-agent must be a model's .zip file; got {given.trained_agent!r}.")
    if given.trained_agent and given.optimize_hyperparameters:
        raise UsageError("A search starts each trial afresh, so it cannot take --trained-agent.")
    if given.cost_keys and given.optimize_hyperparameters:
        raise UsageError("A search records no costs, so it cannot take --cost-keys.")
    if given.cost_keys and "ars" in given.algo:
        raise UsageError("ARS shows no step to a callback, so it cannot take --cost-keys.")
    if given.track and importlib.util.find_spec("wandb") is None:
        raise UsageError("--track needs Weights & Biases: pip install wandb.")
    if given.seeds is None:
        if given.jobs is not None or given.ray is not None:
            raise UsageError("--jobs and --ray need --seeds. For a search, the flag is --n-jobs.")
        if len(given.algo) > 1 or len(given.env) > 1:
            raise UsageError("Several algorithms or environments need --seeds.")
    elif min(given.seeds) < 0 or len(set(given.seeds)) < len(given.seeds):
        raise UsageError(f"--seeds must be different, and at least 0; got {given.seeds}.")
    elif given.jobs is not None and given.jobs < 1:
        raise UsageError(f"--jobs must be at least 1, got {given.jobs}.")
    elif given.seed >= 0:
        raise UsageError("Pass --seed or --seeds, not both.")
    elif given.optimize_hyperparameters or given.uuid:
        raise UsageError("--seeds cannot be combined with --optimize-hyperparameters or --uuid.")


def _numbering(logs: Path) -> FileLock:
    """Held while folders are chosen, so that two commands never take the same one."""
    logs.mkdir(parents=True, exist_ok=True)
    return FileLock(logs / ".numbers.lock")


def _claim(folder: Path, plan: Plan, locks: contextlib.ExitStack) -> bool:
    """Whether this command is now the only one that trains in ``folder``."""
    try:
        locks.enter_context(FileLock(folder / LOCK, timeout=0))
    except Timeout:
        return False
    write_plan(folder, plan.record, plan.frozen)  # the same run, though flags such as --verbose may differ
    return True


def _run_one(plan: Plan, given: Namespace) -> None:
    """In this process. It goes on with the same run if that was cut short, and otherwise starts a new one."""
    logs, record = Path(given.log_folder), plan.record
    with contextlib.ExitStack() as locks:
        with _numbering(logs):
            folder = folders_by_digest(logs, record.algo, record.env).get(record.digest)
            if folder is None or is_finished(folder) or not _claim(folder, plan, locks):
                folder = new_folder(logs, record, plan.frozen, f"_{uuid.uuid4()}" if given.uuid else "")
                locks.enter_context(FileLock(folder / LOCK))
        try:
            training.train(folder)
        except KeyboardInterrupt:
            print(f"Stopped. With --seed {record.seed}, the same command goes on from the last checkpoint.")


def _run_several(plans: list[Plan], given: Namespace) -> None:
    start: Callable[[Path], Any] = LocalRun if given.ray is None else RayCluster(given).start
    logs, missing = Path(given.log_folder), {}
    with contextlib.ExitStack() as locks:
        with _numbering(logs):
            known: dict[str, Path] = {}
            for algo, env in {(plan.record.algo, plan.record.env) for plan in plans}:
                known |= folders_by_digest(logs, algo, env)
            for plan in plans:
                folder = known.get(plan.record.digest) or new_folder(logs, plan.record, plan.frozen)
                if not is_finished(folder):
                    if not _claim(folder, plan, locks):
                        raise UsageError(f"Another command is running {plan.record.label}, in {folder}.")
                    missing[folder] = plan
        print(f"{len(plans) - len(missing)} of {len(plans)} runs are finished already.", flush=True)
        jobs = given.jobs or (len(plans) if given.ray else _count_cores())
        failures = _run_all(missing, start, jobs) if missing else []
    if failures:
        raise UsageError("\n".join([f"{len(failures)} of {len(plans)} runs failed.", *failures]))
    print(f"For a table and curves: {shlex.join(['rl-plugins', 'report', str(logs)])}")


def _count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _run_all(plans: dict[Path, Plan], start: Callable[[Path], Any], jobs: int) -> list[str]:
    """Returns a line on each run that failed."""
    waiting, failures = list(plans), []
    running: dict[Path, tuple[Any, Any]] = {}
    with Progress() as display:

        def say(event: str, folder: Path) -> None:
            display.console.out(f"{event}: {plans[folder].record.label}, in {folder}", highlight=False)

        overall = display.add_task(f"{len(plans)} runs", total=len(plans))
        try:
            while waiting or running:
                while waiting and len(running) < jobs:
                    record = plans[folder := waiting.pop(0)].record
                    if (folder / CHECKPOINT).exists():
                        say("Going on from its checkpoint", folder)
                    running[folder] = (
                        start(folder),
                        display.add_task(escape(record.label), total=record.steps),
                    )
                time.sleep(_POLL_SECONDS)
                for folder, (process, bar) in list(running.items()):
                    if done := steps_done(folder):
                        display.update(bar, completed=done)
                    if process.is_over():
                        ending = running.pop(folder)[0].close()
                        display.remove_task(bar)
                        display.advance(overall)
                        if not is_finished(folder):
                            failures.append(f"{plans[folder].record.label}: {_last_words(folder)} ({ending})")
                        say("Finished" if is_finished(folder) else "Failed", folder)
        except KeyboardInterrupt:
            raise UsageError("Stopped. The same command goes on from each run's last checkpoint.") from None
        finally:
            for process, _ in running.values():
                process.close()
    return failures


def _last_words(folder: Path) -> str:
    path = folder / OUTPUT
    lines = path.read_text(errors="replace").strip().splitlines() if path.exists() else []
    return f"{lines[-1]}; see {path}" if lines else "no output"
