"""Starting an experiment's runs, on this machine or on a Ray cluster."""

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
import uuid
from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from rl_plugins._util.files import atomic_write
from rl_plugins.zoo.errors import UsageError
from rl_plugins.zoo.runs import CHECKPOINT, OUTPUT, UNFINISHED, Record
from rl_plugins.zoo.sources import module_file

_SECONDS_BETWEEN_COPIES = 5.0
# A node's folders: the run's, its TensorBoard logs, and its working directory.
_RUN, _TENSORBOARD, _WORK = "run", "tensorboard", "work"


class LocalRun:
    """A run in a new process, which ends when this one does."""

    def __init__(
        self,
        folder: Path,
        *extra: str,
        directory: Path | None = None,
        variables: dict[str, str] | None = None,
    ) -> None:
        self.lock = FileLock(folder.resolve() / f".{uuid.uuid4().hex}.lock", thread_local=False)
        self.lock.acquire()
        command = [sys.executable, "-u", "-m", "rl_plugins.zoo.worker", str(folder.resolve())]
        with (folder / OUTPUT).open("ab") as output:
            self.process = subprocess.Popen(
                [*command, self.lock.lock_file, *extra],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=directory,
                # Side by side, more threads only compete.
                env={"OMP_NUM_THREADS": "1", **os.environ, **(variables or {})},
            )

    def is_over(self) -> bool:
        return self.process.poll() is not None

    def close(self) -> str:
        """End the run if it goes on, and say how it ended."""
        self.process.kill()
        self.process.wait()
        self.lock.release()
        Path(self.lock.lock_file).unlink(missing_ok=True)
        return f"exit status {self.process.returncode}"


class RayCluster:
    """Runs each plan in an actor. Files travel both ways, so no shared folder is needed."""

    def __init__(self, arguments: Namespace) -> None:
        if importlib.util.find_spec("ray") is None:
            raise UsageError("--ray needs Ray: pip install 'rl-plugins[ray]'.")
        import ray

        address = (os.environ.get("RAY_ADDRESS") or "auto") if arguments.ray == "auto" else arguments.ray
        if address == "local":
            raise UsageError(
                "--ray joins a cluster that is running, and the address 'local' would start one. For this "
                "machine alone, leave --ray out. Otherwise, check it and RAY_ADDRESS."
            )
        if arguments.device.startswith("cuda:") and arguments.device != "cuda:0":
            raise UsageError("Ray chooses each run's GPU: pass --device cuda.")
        if not ray.is_initialized():
            try:
                ray.init(address)
            except ConnectionError as error:
                raise UsageError(f"No Ray cluster answers at {address!r}: {error}") from error
        self.ray, self.has_gpu = ray, arguments.device.startswith("cuda")
        if self.has_gpu and not ray.cluster_resources().get("GPU"):
            raise UsageError("--device asks for a GPU, but the Ray cluster has none.")
        self.tensorboard_log = arguments.tensorboard_log
        self.actor = ray.remote(num_cpus=1, num_gpus=int(self.has_gpu))(RunOnNode)

    def start(self, folder: Path) -> "RayRun":
        files = {f"{_RUN}/{name}": (folder / name).read_bytes() for name in _stamps(folder)}
        files |= {f"{_WORK}/{x.as_posix()}": x.read_bytes() for x in _own_files(Record.read(folder))}
        actor: Any = self.actor.remote(files, self.has_gpu, bool(self.tensorboard_log))
        return RayRun(self.ray, actor, {_RUN: folder, _TENSORBOARD: Path(self.tensorboard_log)})


def _own_files(record: Record) -> list[Path]:
    """The modules and files that the run reads within the working directory, which a node lacks."""
    here, modules = Path.cwd(), filter(None, map(module_file, record.modules))
    paths = [*map(Path, record.files), *(x.relative_to(here) for x in modules if x.is_relative_to(here))]
    return [path for path in paths if path.is_file() and not path.is_absolute() and ".." not in path.parts]


class RayRun:
    """Copies a run's files back while it trains, so that its checkpoint outlives the node."""

    def __init__(self, ray: Any, actor: Any, folders: dict[str, Path]) -> None:
        self.ray, self.actor, self.folders = ray, actor, folders
        self.news = actor.news.remote()
        self.ending: str | None = None

    def is_over(self) -> bool:
        if self.ending is None and self.ray.wait([self.news], timeout=0)[0]:
            try:
                self.ending, is_finished, files = self.ray.get(self.news)
            except self.ray.exceptions.RayError as error:
                self.ending = str(error)
                return True
            for name, content in files.items():
                root, _, rest = name.partition("/")
                _write(self.folders[root] / rest, content)
            if is_finished:  # last, so that a kill while copying leaves the run to go on
                (self.folders[_RUN] / UNFINISHED).unlink()
                (self.folders[_RUN] / CHECKPOINT).unlink(missing_ok=True)
            if self.ending is None:
                self.news = self.actor.news.remote()
        return self.ending is not None

    def close(self) -> str:
        if self.ending is None:  # the actor ends once it has tidied up, and its handle is gone
            self.actor.close.remote()
        else:
            self.ray.kill(self.actor)
        return self.ending or "cancelled"


class RunOnNode:
    """A ``LocalRun`` in a temporary folder."""

    def __init__(self, files: dict[str, bytes], has_gpu: bool, has_tensorboard: bool) -> None:
        self.root = Path(tempfile.mkdtemp())
        (self.root / _WORK).mkdir()
        for name, content in files.items():
            _write(self.root / name, content)
        self.copied = _stamps(self.root)
        self.run = LocalRun(
            self.root / _RUN,
            *[str(self.root / _TENSORBOARD)] * has_tensorboard,
            directory=self.root / _WORK,
            # Ray shows every GPU to a worker that has reserved none.
            variables={} if has_gpu else {"CUDA_VISIBLE_DEVICES": "-1"},
        )

    def news(self) -> tuple[str | None, bool, dict[str, bytes]]:
        """How the run ended if it has, whether it is finished, and the files that changed."""
        with suppress(subprocess.TimeoutExpired):
            self.run.process.wait(_SECONDS_BETWEEN_COPIES)
        is_over, files = self.run.is_over(), {}
        for name, stamp in _stamps(self.root).items():
            if not name.startswith(f"{_WORK}/") and self.copied.get(name) != stamp:
                with suppress(FileNotFoundError):
                    files[name], self.copied[name] = (self.root / name).read_bytes(), stamp
        if not is_over:
            return None, False, files
        is_finished = not (self.root / _RUN / UNFINISHED).exists()
        return self.close(), is_finished, files

    def close(self) -> str:
        ending = self.run.close()
        shutil.rmtree(self.root)
        return ending


def _stamps(folder: Path) -> dict[str, tuple[int, int]]:
    """The time and size of each file under ``folder``, except locks and files that are half written."""
    found = {}
    for path in folder.rglob("*"):
        if path.is_file() and path.suffix != ".partial" and not path.name.endswith(".lock"):
            with suppress(FileNotFoundError):
                status = path.stat()
                found[path.relative_to(folder).as_posix()] = status.st_mtime_ns, status.st_size
    return found


def _write(path: Path, content: bytes) -> None:
    with atomic_write(path) as file:
        file.write(content)
