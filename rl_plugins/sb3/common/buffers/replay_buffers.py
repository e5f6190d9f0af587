"""SB3's replay buffers, with the priorities, n-step windows and columns that recipes use."""

from typing import Any

import numpy as np
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from rl_plugins._util.tensors import as_tensors
from rl_plugins.data.balance import Balance
from rl_plugins.data.transitions import Transitions


class IndexedReplayBuffer(Transitions, ReplayBuffer):
    """SB3 allocates the arrays and writes each step. ``add`` fills the columns, whoever calls it."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.__setstate__({})

    def _write_row(self, *step: Any) -> None:
        super(Transitions, self).add(*step)

    def reset(self) -> None:
        super().reset()
        if self.priorities is not None:
            self.priorities.remove(np.arange(self.priorities.capacity))
        if self.balance is not None:
            self.balance = Balance(self.balance.capacity)

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        before, actions, after, terminated, *rest = self.arrays_at(self.draw(batch_size), env)
        kind: Any = DictReplayBufferSamples if isinstance(before, dict) else ReplayBufferSamples
        parts = (before, actions, after, terminated.astype(np.float32), *rest)
        return kind(*[None if part is None else as_tensors(part, self.device) for part in parts])


class IndexedDictReplayBuffer(IndexedReplayBuffer, DictReplayBuffer):
    """For Dict observations."""


class IndexedNStepReplayBuffer(IndexedReplayBuffer, NStepReplayBuffer):
    """Where SB3 would have its own n-step buffer, for code that asks. It samples as the others do."""


def as_indexed(buffer: ReplayBuffer, n_steps: int = 1) -> IndexedReplayBuffer:
    """One of SB3's own buffers as an indexed one, on the same arrays."""
    kind: type[IndexedReplayBuffer] = IndexedNStepReplayBuffer if n_steps > 1 else IndexedReplayBuffer
    kind = IndexedDictReplayBuffer if isinstance(buffer, DictReplayBuffer) else kind
    indexed = kind.__new__(kind)
    indexed.__setstate__(vars(buffer))
    return indexed
