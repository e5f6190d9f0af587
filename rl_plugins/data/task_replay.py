"""The replay buffer of PEARL."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDictBase

from rl_plugins._util.plain import plain_arguments
from rl_plugins.data.padding import unpadded
from rl_plugins.data.task_buffer import TaskBuffer, require_positive, uniform_below
from rl_plugins.data.task_store import TaskStore


class TaskReplayBuffer(TaskBuffer):
    """Transitions by task, with a separate store of each task's recent context (Rakelly et al. 2019).

    Args:
        n_tasks: tasks are the indices below this.
        capacity: transitions kept for each task. Memory is taken only as they arrive.
        context_capacity: recent transitions kept for each task's context.
        consecutive_context: whether a context is a run of consecutive transitions, as an agent has when it
            adapts and as a recurrent encoder needs, or independent draws, as in the paper.
        keys: the entries to keep; by default, all.

    Examples:
        >>> from tensordict import TensorDict
        >>> buffer = TaskReplayBuffer(n_tasks=3)
        >>> buffer.extend(TensorDict(observation=torch.randn(50, 2), batch_size=[50]), task=1)
        >>> batch = buffer.sample(n_tasks=4, batch_size=32, context_size=10)
        >>> batch["observation"].shape, batch["context", "observation"].shape
        (torch.Size([4, 32, 2]), torch.Size([4, 10, 2]))
    """

    @plain_arguments
    def __init__(
        self,
        n_tasks: int,
        capacity: int = 1_000_000,
        context_capacity: int = 1000,
        *,
        consecutive_context: bool = True,
        keys: Sequence[NestedKey] | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        if n_tasks < 1:
            raise ValueError(f"There are no tasks: n_tasks must be at least 1, got {n_tasks}.")
        require_positive(capacity=capacity, context_capacity=context_capacity)
        self.n_tasks = n_tasks
        self.consecutive_context = consecutive_context
        super().__init__(keys, TaskStore(n_tasks, capacity, device))
        self.context = TaskStore(n_tasks, context_capacity, device)

    @property
    def ready_tasks(self) -> np.ndarray:
        """The tasks that have context, and so can be sampled."""
        return np.flatnonzero(self.context.sizes)

    def extend(self, data: TensorDictBase, task: int | None = None, is_context: bool | None = None) -> None:
        """Store transitions, in time order along the last dimension.

        ``task`` and ``is_context`` default to the entries of those names, one for each transition. Without
        either, every transition is context as well. A collector's padding is left out.
        """
        data = unpadded(data)
        if task is None and "task" not in data:
            raise KeyError("The transitions have no 'task' entry: pass task=, or wrap the env in TaskCycle.")
        tasks = self._checked(_per_transition(data, "task", task))
        if is_context is None and "is_context" not in data:
            is_context = True
        as_context = _per_transition(data, "is_context", is_context).astype(bool)
        data = self._checked_steps(data)
        for each in np.unique(tasks).tolist():
            for store, rows in (
                (self.transitions, tasks == each),
                (self.context, (tasks == each) & as_context),
            ):
                if rows.any():
                    store.extend(each, data if rows.all() else data[torch.from_numpy(rows)])

    def sample(self, n_tasks: int, batch_size: int, context_size: int) -> TensorDictBase:
        """``sample_from`` random ready tasks. They repeat only if there are fewer than ``n_tasks``."""
        require_positive(n_tasks=n_tasks)
        ready = self.ready_tasks
        if not len(ready):
            raise ValueError(
                "No task has any context yet: extend the buffer first, with some is_context true. A "
                "collector's init_random_frames bypasses TaskLatent, and so gives none."
            )
        tasks = np.resize(ready[torch.randperm(len(ready)).numpy()], n_tasks)
        return self.sample_from(tasks, batch_size, context_size)

    def sample_from(self, tasks: Any, batch_size: int, context_size: int) -> TensorDictBase:
        """A batch for ``PEARLLoss``, of batch size ``[task]``.

        Entries are ``[task, batch_size, ...]``, those under ``context`` are ``[task, context_size, ...]``,
        and ``context_mask`` is false where a task has too little context.
        """
        require_positive(batch_size=batch_size, context_size=context_size)
        tasks = self._checked(np.asarray(tasks).reshape(-1))
        if not len(tasks):
            raise ValueError("There are no tasks to sample from: the list is empty.")
        sizes = self.context.sizes[tasks, None]
        if not sizes.all():
            task = tasks[sizes.argmin()]
            lacking = "context" if self.transitions.sizes[task] else "transitions"
            raise ValueError(f"Task {task} is empty: it has no {lacking} to sample yet.")
        batch = self.transitions.read(tasks, uniform_below(self.transitions.sizes[tasks, None], batch_size))
        batch.batch_size = batch.batch_size[:1]
        steps = np.arange(context_size)
        if self.consecutive_context:
            positions = (uniform_below(np.maximum(sizes - context_size, 0) + 1, 1) + steps) % sizes
        else:
            positions = uniform_below(sizes, context_size)
        batch.set("context", self.context.read(tasks, positions))
        return batch.set("context_mask", torch.from_numpy(steps < sizes))

    def clear(self, task: int) -> None:
        """Forget a task's transitions and context, so that its index can serve a new task."""
        for store in (self.transitions, self.context):
            store.clear(self._checked(np.array([task]))[0])

    def _state(self) -> dict[str, Any]:
        return {"transitions": self.transitions.state_dict(), "context": self.context.state_dict()}

    def _restore(self, state: dict[str, Any]) -> None:
        if "context" not in state:
            raise ValueError("This is the state of VariBAD's buffer, which does not keep tasks apart.")
        if (saved := len(state["context"]["sizes"])) != self.n_tasks:
            raise ValueError(f"The saved buffer has {saved} tasks, but this one has {self.n_tasks}.")
        self.transitions, self.context = (
            TaskStore.from_state_dict(state[name], store.capacity, store.device)
            for name, store in (("transitions", self.transitions), ("context", self.context))
        )

    def _checked(self, tasks: np.ndarray) -> np.ndarray:
        if len(tasks) and (tasks.dtype.kind not in "iu" or tasks.min() < 0 or tasks.max() >= self.n_tasks):
            raise ValueError(f"Tasks must be indices below {self.n_tasks}, got {np.unique(tasks).tolist()}.")
        return tasks


def _per_transition(data: TensorDictBase, key: str, given: Any) -> np.ndarray:
    if given is not None:
        return np.full(len(data), given)
    if data[key].numel() != len(data):
        raise ValueError(f"{key!r} has shape {tuple(data[key].shape)}; expected one value per transition.")
    return data[key].cpu().numpy().reshape(-1)
