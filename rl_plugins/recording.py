"""Trajectories on disk, in the format of a TorchRL replay buffer's ``dumps``."""

import json
from pathlib import Path

from tensordict import TensorDict, TensorDictBase
from torchrl.data import LazyMemmapStorage, ReplayBuffer

from rl_plugins.data.padding import unpadded

__all__ = ["Recorder", "load_recording"]


class Recorder:
    """Appends transitions to memory-mapped files. The folder can be loaded after every ``extend``.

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

    def __init__(self, folder: str | Path, capacity: int) -> None:
        if capacity < 1:
            raise ValueError(f"capacity must be at least 1, got {capacity}.")
        self.folder, self.capacity = Path(folder).absolute(), capacity
        self.folder.mkdir(parents=True, exist_ok=True)
        if any(self.folder.iterdir()):
            raise FileExistsError(f"{folder} is not empty. Record to a new folder.")
        self._buffer = ReplayBuffer(storage=LazyMemmapStorage(capacity, scratch_dir=self.folder / "storage"))

    def __len__(self) -> int:
        return len(self._buffer)

    def extend(self, batch: TensorDictBase) -> None:
        """Append a collector's batch or a rollout, flattened and without its padding."""
        data = unpadded(batch).detach().cpu()
        if len(self) + len(data) > self.capacity:  # the buffer would overwrite the oldest
            raise ValueError(f"{len(self)} transitions and {len(data)} more exceed capacity={self.capacity}.")
        data.names = None
        self._buffer.extend(data)
        self._buffer.dumps(self.folder)


def load_recording(folder: str | Path) -> TensorDictBase:
    """The transitions, ``[n]``, in the order of recording.

    They stay on disk until they are read, and changing them leaves the files as they are.
    """
    storage = Path(folder) / "storage"
    if not (metadata := storage / "storage_metadata.json").is_file():
        raise FileNotFoundError(
            f"{folder} holds no recording. Nothing is written before the first transitions."
        )
    return TensorDict.load_memmap(storage, mode="r")[: json.loads(metadata.read_text())["len"]].copy()
