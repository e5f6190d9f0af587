"""The steps that a shield learns from."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey

Columns = dict[NestedKey, np.ndarray]

_MOST_STEPS, _FEWEST_STEPS, _MOST_BYTES = 50_000, 500, 2**26
_STEPS_PER_KEPT = 10
_LEAD_UP = 8


class ShieldSteps:
    """The latest steps and, in rows of their own, those that led to the latest violations.

    A shield that works sees no more violations, and would forget them with its oldest steps.

    Attributes:
        columns: arrays by their keys in a batch. The rows from ``capacity`` on led to violations.
        n_added: how many steps have been added, and ``n_kept`` how many of those led to a violation.
    """

    def __init__(self) -> None:
        self.columns: Columns = {}
        self.capacity = self.n_added = self.n_kept = 0
        self._lead_ups: dict[int, list[int]] = {}

    def __len__(self) -> int:
        return min(self.n_added, self.capacity)

    def add(
        self,
        step: Columns,
        violated: Sequence[bool],
        ended: Sequence[bool],
        episodes: Sequence[int] | None = None,
    ) -> None:
        """Store one step of every environment. ``episodes`` tell those apart, if environments take turns."""
        if not self.columns:
            size = sum(column[0].nbytes for column in step.values())
            self._allocate(step, int(np.clip(_MOST_BYTES // size, _FEWEST_STEPS, _MOST_STEPS)))
        for env, (is_violation, is_end) in enumerate(zip(violated, ended, strict=True)):
            episode = env if episodes is None else episodes[env]
            row, lead_up = self.n_added % self.capacity, self._lead_ups.setdefault(episode, [])
            for key, column in self.columns.items():
                column[row] = step[key][env]
            self.n_added += 1
            lead_up.append(row)
            del lead_up[:-_LEAD_UP]
            if is_violation:
                self.keep(np.array(lead_up))
            if is_violation or is_end:
                del self._lead_ups[episode]

    def _allocate(self, like: Columns, capacity: int) -> None:
        self.capacity, n_rows = capacity, capacity + capacity // _STEPS_PER_KEPT
        self.columns = {key: np.zeros((n_rows, *x.shape[1:]), x.dtype) for key, x in like.items()}

    def keep(self, rows: np.ndarray) -> None:
        """Copy ``rows`` among those that led to a violation."""
        places = self.capacity + (self.n_kept + np.arange(len(rows))) % (self.capacity // _STEPS_PER_KEPT)
        for column in self.columns.values():
            column[places] = column[rows]
        self.n_kept += len(rows)

    def cut(self, envs: Sequence[int]) -> None:
        """The episodes that are under way there do not go on."""
        for env in envs:
            self._lead_ups.pop(env, None)

    def rows_since(self, n_added: int) -> np.ndarray:
        """Those of the steps that came after the first ``n_added``, as far as they are still held."""
        return np.arange(max(n_added, self.n_added - self.capacity), self.n_added) % self.capacity

    def kept_rows(self) -> np.ndarray:
        return self.capacity + np.arange(min(self.n_kept, self.capacity // _STEPS_PER_KEPT))

    def draw_kept(self, n: int) -> np.ndarray:
        """``n`` of the ``kept_rows``, if there are any."""
        if not self.n_kept:
            return np.empty(0, int)
        return self.capacity + np.random.randint(min(self.n_kept, self.capacity // _STEPS_PER_KEPT), size=n)

    def at(self, rows: np.ndarray) -> Columns:
        return {key: column.take(rows, 0) for key, column in self.columns.items()}

    def state_dict(self) -> dict[str, Any]:
        """The filled rows alone."""
        rows = np.concatenate([np.arange(len(self)), self.kept_rows()])
        return {
            "counts": [self.capacity, self.n_added, self.n_kept],
            "columns": [(key, torch.from_numpy(x)) for key, x in self.at(rows).items()],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved = {
            key if isinstance(key, str) else tuple(key): x.numpy(force=True) for key, x in state["columns"]
        }
        capacity, self.n_added, self.n_kept = state["counts"]
        self._allocate(saved, capacity)
        for key, column in self.columns.items():
            column[np.concatenate([np.arange(len(self)), self.kept_rows()])] = saved[key]
        self._lead_ups.clear()
