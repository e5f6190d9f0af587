"""Trajectories on disk, in the format of a TorchRL replay buffer's ``dumps``."""

import json
import os
import threading
import weakref
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDict, TensorDictBase

from rl_plugins._util.files import write_text
from rl_plugins._util.plain import plain_arguments
from rl_plugins.data.layout import require_same_entries
from rl_plugins.data.padding import unpadded

__all__ = ["Recorder", "load_recording"]

_STORAGE, _LENGTH_FILE = "storage", "storage_metadata.json"
_STEPS_PER_WRITE = 1000
_Step = dict[NestedKey, np.ndarray]


class Recorder:
    """Appends transitions to memory-mapped files.

    Each ``extend`` is recorded whole or not at all, so the folder can be loaded at any moment: while it is
    written, after a failed write, and after the process is killed.

    Args:
        folder: a new or empty folder.
        capacity: the most transitions that it can take. The files are laid out for this many at once.

    Examples:
        >>> import tempfile
        >>> from torchrl.envs import GymEnv
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     Recorder(folder, capacity=100).extend(GymEnv("Pendulum-v1").rollout(30))
        ...     load_recording(folder)["next", "reward"].shape
        torch.Size([30, 1])
    """

    @plain_arguments
    def __init__(self, folder: str | Path, capacity: int) -> None:
        if capacity < 1:
            raise ValueError(f"capacity must be at least 1, got {capacity}.")
        self.folder, self.capacity = Path(folder).absolute(), int(capacity)
        self.folder.mkdir(parents=True, exist_ok=True)
        if any(self.folder.iterdir()):
            raise FileExistsError(f"{folder} is not empty. Record to a new folder.")
        self._rows: Any = None
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def extend(self, batch: TensorDictBase) -> None:
        """Append a collector's batch or a rollout, flattened and without its padding."""
        data = unpadded(batch).detach().cpu()
        if (length := len(self) + len(data)) > self.capacity:
            raise ValueError(f"{len(self)} transitions and {len(data)} more exceed capacity={self.capacity}.")
        if not len(data):
            return
        if others := [key for key, _ in data.non_tensor_items(include_nested=True)]:
            # TensorDict would write their files anew, in place, each time.
            raise TypeError(f"A recording holds tensors only. Leave {others} out, as by batch.exclude().")
        data.names = None
        if not len(self):
            self._rows = data[0].clone().expand(self.capacity).memmap_like(self.folder / _STORAGE)
            _write_json(self.folder / "buffer_metadata.json", batch_size=None)
        require_same_entries(self._rows, data)
        self._rows[len(self) : length] = data
        # A buffer's own dumps would empty these files before it fills them. The second makes the rows count.
        _write_json(
            self.folder / "writer" / "metadata.json", cursor=length % self.capacity, write_count=length
        )
        _write_json(self.folder / _STORAGE / _LENGTH_FILE, metadata={}, is_pytree=False, len=length)
        self._length = length


class StepRecorder:
    """Takes one step of several environments at a time, and writes each environment's steps together.

    Waiting steps are also written by ``flush_recordings``, when this is collected, and when Python exits.
    """

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self._steps: list[_Step] = []
        self._process = os.getpid()
        weakref.finalize(self, _write_last_steps, recorder, self._steps, self._process)
        with _LOCK:
            _OPEN.add(self)

    def __len__(self) -> int:
        """The transitions so far, written or waiting."""
        with _LOCK:
            return len(self.recorder) + (
                len(self._steps) * len(self._steps[0]["action"]) if self._steps else 0
            )

    def add(self, step: _Step) -> None:
        """Each of ``step``'s arrays has a row for each environment."""
        with _LOCK:
            self._steps.append(step)
            if len(self._steps) >= _STEPS_PER_WRITE:
                self.flush()

    def flush(self) -> None:
        """Write the waiting steps."""
        _write_steps(self.recorder, self._steps, self._process)


_OPEN: weakref.WeakSet[StepRecorder] = weakref.WeakSet()
_LOCK = threading.RLock()  # one thread may load a recording while another records


def _write_steps(recorder: Recorder, steps: list[_Step], process: int) -> None:
    if os.getpid() != process:  # a forked process leaves the steps to their owner
        return
    with _LOCK:
        if not steps:
            return
        stacked = {key: torch.from_numpy(np.stack([step[key] for step in steps], 1)) for key in steps[0]}
        recorder.extend(TensorDict(stacked, stacked["action"].shape[:2]))
        steps.clear()


def _write_last_steps(recorder: Recorder, steps: list[_Step], process: int) -> None:
    if recorder.folder.is_dir():  # a temporary folder that has been deleted stays so
        _write_steps(recorder, steps, process)


def flush_recordings(folder: str | Path | None = None) -> None:
    """Write the steps that wait in this process, for the recording in ``folder`` or for every one."""
    with _LOCK:
        for writer in list(_OPEN):
            own = writer.recorder.folder
            if own.is_dir() and (folder is None or own.resolve() == Path(folder).resolve()):
                writer.flush()


def load_recording(folder: str | Path) -> TensorDictBase:
    """The transitions, ``[n]``, in the order of recording. No pickle is opened.

    They stay on disk until they are read, and changing them leaves the files as they are.
    """
    flush_recordings(folder)
    storage = Path(folder) / _STORAGE
    if not (metadata := storage / _LENGTH_FILE).is_file():
        raise FileNotFoundError(
            f"{folder} holds no recording. Nothing is written before the first transitions."
        )
    length = json.loads(metadata.read_text())["len"]
    try:
        rows = TensorDict.load_memmap(storage, mode="r", allow_pickle=False)
    except RuntimeError as error:
        raise ValueError(
            f"{folder} does not open as a recording, which holds tensors only: {error}"
        ) from error
    return rows[:length].copy()


def _write_json(path: Path, **contents: Any) -> None:
    write_text(path, json.dumps(contents))
