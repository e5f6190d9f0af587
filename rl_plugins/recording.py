"""Trajectories on disk, in the format of a TorchRL replay buffer's ``dumps``."""

import json
from pathlib import Path
from typing import Any

from tensordict import TensorDict, TensorDictBase

from rl_plugins._plain import plain_arguments
from rl_plugins.data.layout import require_same_entries
from rl_plugins.data.padding import unpadded

__all__ = ["Recorder", "load_recording"]

_STORAGE, _LENGTH_FILE = "storage", "storage_metadata.json"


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
            _replace(self.folder / "buffer_metadata.json", batch_size=None)
        require_same_entries(self._rows, data)
        self._rows[len(self) : length] = data
        # A buffer's own dumps would empty these files before it fills them. The second makes the rows count.
        _replace(self.folder / "writer" / "metadata.json", cursor=length % self.capacity, write_count=length)
        _replace(self.folder / _STORAGE / _LENGTH_FILE, metadata={}, is_pytree=False, len=length)
        self._length = length


def load_recording(folder: str | Path) -> TensorDictBase:
    """The transitions, ``[n]``, in the order of recording.

    They stay on disk until they are read, and changing them leaves the files as they are.
    """
    storage = Path(folder) / _STORAGE
    if not (metadata := storage / _LENGTH_FILE).is_file():
        raise FileNotFoundError(
            f"{folder} holds no recording. Nothing is written before the first transitions."
        )
    length = json.loads(metadata.read_text())["len"]
    return TensorDict.load_memmap(storage, mode="r")[:length].copy()


def _replace(path: Path, **contents: Any) -> None:
    """Write JSON so that ``path`` holds either all of the old contents or all of the new."""
    path.parent.mkdir(exist_ok=True)
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(contents))
    draft.replace(path)
