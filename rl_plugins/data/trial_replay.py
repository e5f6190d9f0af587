"""The replay buffer of VariBAD."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDict, TensorDictBase

from rl_plugins._util.plain import plain_arguments
from rl_plugins.data.layout import require_same_entries
from rl_plugins.data.padding import unpadded
from rl_plugins.data.task_buffer import TaskBuffer, require_positive, uniform_below
from rl_plugins.data.task_store import TaskStore

# Padded lengths keep this many binary digits, so that a compiled learner meets few shapes.
_LENGTH_DIGITS = 4


class TrialReplayBuffer(TaskBuffer):
    """Whole trials, so that beliefs can be computed anew.

    A trial can be sampled once it has ended. Until the first has, the open ones are sampled as they stand.

    Args:
        capacity: transitions kept. The oldest trials go first, and memory is taken only as they arrive.
        keys: the entries to keep; by default, all.

    Examples:
        >>> buffer = TrialReplayBuffer()
        >>> buffer.add(TensorDict(observation=torch.randn(40, 2), batch_size=[40]))
        >>> batch = buffer.sample(n_trials=4, batch_size=16)
        >>> batch["observation"].shape, batch["context", "observation"].shape
        (torch.Size([4, 16, 2]), torch.Size([4, 40, 2]))
    """

    _early: "TrialReplayBuffer | None" = None  # the copy of ``_source``, until the contents change

    @plain_arguments
    def __init__(
        self,
        capacity: int = 1_000_000,
        *,
        keys: Sequence[NestedKey] | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        require_positive(capacity=capacity)
        super().__init__(keys, TaskStore(1, capacity, device))
        self._open: dict[int, list[TensorDictBase]] = {}
        self._set_lengths(np.zeros(0, np.int64))

    def __len__(self) -> int:
        return int(self.lengths.sum()) + sum(len(run) for runs in self._open.values() for run in runs)

    def add(self, trial: TensorDictBase) -> None:
        """Store one whole trial: the episodes of one task, in time order from when nothing was known."""
        if trial.ndim != 1:
            raise ValueError(f"A trial has one dimension, time; this one is {tuple(trial.shape)}.")
        self._store(self._checked_steps(unpadded(trial)))

    def extend(self, data: TensorDictBase) -> None:
        """Store a collector's batch, ``[*environments, time]``, which goes on from the last one.

        A trial starts where ``is_init`` holds and ``trial_episode`` is 0, as under ``TaskCycle``.
        """
        if missing := [key for key in ("is_init", "trial_episode") if key not in data]:
            raise KeyError(
                f"The transitions have no {missing}, which say where a trial starts. Use TaskCycle and "
                "InitTracker, or store whole trials with add()."
            )
        streams = [unpadded(stream) for stream in data.reshape(-1, data.shape[-1]).unbind(0)]
        checked = [self._checked_steps(stream) for stream in streams]
        for index, (stream, steps) in enumerate(zip(streams, checked, strict=True)):
            is_start = stream["is_init"].flatten() & (stream["trial_episode"].flatten() == 0)
            if "task" in steps and index in self._open:  # a collector and this may be restored apart
                tasks = torch.cat([self._open[index][-1]["task"][-1:].to(steps["task"]), steps["task"]])
                is_start |= tasks.flatten().diff() != 0
            starts = is_start.nonzero().flatten().tolist()
            for begin, end in zip([0, *starts], [*starts, len(steps)], strict=True):
                self._keep_open(index, steps[begin:end])
                if end < len(steps):
                    self._end(index)

    def go_on(self, stream: int, steps: TensorDictBase) -> None:
        """Append ``steps`` to the trial that is open in ``stream``, such as an environment's index."""
        self._keep_open(stream, self._checked_steps(steps))

    def end_trials(self, streams: Sequence[int] | None = None) -> None:
        """Take the open trials as ended: those in ``streams``, or all."""
        for stream in [x for x in self._open if streams is None or x in streams]:
            self._end(stream)

    def sample(self, n_trials: int, batch_size: int) -> TensorDictBase:
        """A batch for ``VariBADLoss``, of batch size ``[trial]``. Every transition is as likely as any other.

        Entries are ``[trial, batch_size, ...]``, and ``trial_step`` says where in its trial each stands.
        ``context`` holds the whole trials, padded to the longest stored where ``context_mask`` is false.
        """
        require_positive(n_trials=n_trials, batch_size=batch_size)
        if (source := self._source()) is not self:
            return source.sample(n_trials, batch_size)
        if not len(self.lengths):
            raise ValueError("The buffer is empty: extend it before sampling.")
        trials = np.searchsorted(self._ends, uniform_below(self._ends[-1:, None], n_trials)[0], "right")
        lengths, only = self.lengths[trials, None], np.zeros(n_trials, np.int64)
        starts = self.transitions.sizes[0] - self._ends[-1] + self._ends[trials, None] - lengths
        chosen, steps = uniform_below(lengths, batch_size), np.arange(self.padded_length)
        batch = self.transitions.read(only, starts + chosen).set("trial_step", torch.from_numpy(chosen))
        batch.batch_size = batch.batch_size[:1]
        batch.set("context", self.transitions.read(only, starts + steps % lengths))
        return batch.set("context_mask", torch.from_numpy(steps < lengths))

    @property
    def padded_length(self) -> int:
        """The length of a sample's ``context``."""
        return self._source()._padded_length

    def _source(self) -> "TrialReplayBuffer":
        """This buffer or, until a trial has ended, a copy in which the open ones have."""
        if len(self.lengths) or not self._open:
            return self
        if self._early is None:
            early = deepcopy(self)
            early.end_trials()
            self._early = early
        return self._early

    def _state(self) -> dict[str, Any]:
        return {
            "transitions": self.transitions.state_dict(),
            "lengths": torch.from_numpy(self.lengths),
            "open": {str(stream): torch.cat(runs).cpu().to_dict() for stream, runs in self._open.items()},  # type: ignore[arg-type, attr-defined]
        }

    def _restore(self, state: dict[str, Any]) -> None:
        if "lengths" not in state:
            raise ValueError("This is the state of PEARL's buffer, which does not keep whole trials.")
        store = self.transitions
        self.transitions = TaskStore.from_state_dict(state["transitions"], store.capacity, store.device)
        self._set_lengths(state["lengths"].numpy().copy())
        self._open = {
            int(stream): [TensorDict(steps).auto_batch_size_(1).to(store.device).clone()]
            for stream, steps in state["open"].items()
        }

    def _checked_steps(self, data: TensorDictBase) -> TensorDictBase:
        steps = super()._checked_steps(data)
        for runs in list(self._open.values())[:1]:
            require_same_entries(runs[0], steps)
        return steps

    def _keep_open(self, stream: int, steps: TensorDictBase) -> None:
        if len(steps):  # a collector may reuse its memory
            self._open.setdefault(stream, []).append(steps.to(self.transitions.device).clone())
            self._early = None

    def _end(self, stream: int) -> None:
        if stream in self._open:
            self._store(torch.cat(self._open[stream]))  # type: ignore[arg-type]
            del self._open[stream]

    def _store(self, trial: TensorDictBase) -> None:
        if not 0 < len(trial) <= (capacity := self.transitions.capacity):
            raise ValueError(f"A trial of {len(trial)} steps cannot be kept in a buffer of {capacity}.")
        self.transitions.extend(0, trial)
        lengths = np.append(self.lengths, len(trial))
        self._set_lengths(lengths[lengths[::-1].cumsum()[::-1] <= capacity])

    def _set_lengths(self, lengths: np.ndarray) -> None:
        self.lengths, self._ends, longest = lengths, lengths.cumsum(), int(lengths.max(initial=0))
        unit = 1 << max(longest.bit_length() - _LENGTH_DIGITS, 0)
        self._padded_length, self._early = -(-longest // unit) * unit, None
