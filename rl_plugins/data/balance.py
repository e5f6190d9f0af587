"""Sampling that does not favour what was done often, for both host libraries' buffers."""

from collections.abc import Iterable, Sequence
from hashlib import blake2b
from typing import Any

import numpy as np

from rl_plugins._util.memory import require_memory

_MOST_BYTES = 400  # of Python objects for one slot, if no two are alike


def fingerprints(parts: Sequence[np.ndarray]) -> list[int]:
    """A number for each row, which is the same for rows that are equal in all of ``parts``."""
    rows = zip(*([row.tobytes() for row in part] for part in parts), strict=True)
    return [int.from_bytes(blake2b(b"".join(row), digest_size=7).digest(), "big") for row in rows]


class Balance:
    """Draws one of the distinct fingerprints, and then one of the slots that have it. All costs are O(1)."""

    def __init__(self, capacity: int) -> None:
        require_memory(_MOST_BYTES * int(capacity), f"Balancing {capacity} transitions")
        self.capacity = capacity
        self._fingerprints = np.zeros(capacity, np.int64)
        self._places = np.full(capacity, -1)  # within the slot's group; -1 for one that must not be drawn
        self.n_slots = 0
        self._groups: list[list[int]] = []
        self._group_index: dict[int, int] = {}

    def missing(self, n: int) -> np.ndarray:
        """Those of the first ``n`` slots that are never drawn."""
        return np.flatnonzero(self._places[:n] < 0)

    def add(self, slots: Iterable[int], fingerprints: Iterable[int]) -> None:
        """Whatever was in these slots is forgotten."""
        for slot, fingerprint in zip(slots, fingerprints, strict=True):
            self.remove([slot])
            index = self._group_index.setdefault(fingerprint, len(self._groups))
            if index == len(self._groups):
                self._groups.append([])
            self._fingerprints[slot], self._places[slot] = fingerprint, len(self._groups[index])
            self._groups[index].append(slot)
            self.n_slots += 1

    def remove(self, slots: Iterable[int]) -> None:
        """Never draw these slots, until they are added again. The last of a list fills each gap."""
        for slot in slots:
            if (place := self._places[slot]) < 0:
                continue
            fingerprint = int(self._fingerprints[slot])
            group = self._groups[index := self._group_index[fingerprint]]
            group[place], self._places[group[-1]] = group[-1], place
            self._places[slot] = -1
            self.n_slots -= 1
            group.pop()
            if not group:
                del self._group_index[fingerprint]
                if last := self._groups.pop():
                    self._groups[index] = last
                    self._group_index[int(self._fingerprints[last[0]])] = index

    def sample(self, uniform: np.ndarray) -> np.ndarray:
        """One slot for each column of draws from U[0, 1), ``[2, n]``."""
        if not self._groups:
            raise RuntimeError("Cannot sample from an empty buffer.")
        groups = map(self._groups.__getitem__, (uniform[0] * len(self._groups)).astype(int).tolist())
        return np.array([x[int(draw * len(x))] for x, draw in zip(groups, uniform[1].tolist(), strict=True)])

    def state_dict(self) -> dict[str, Any]:
        slots = np.array([slot for group in self._groups for slot in group], np.int64)
        return {"capacity": self.capacity, "slots": slots, "fingerprints": self._fingerprints[slots]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        Balance.__init__(self, state["capacity"])
        self.add(state["slots"].tolist(), state["fingerprints"].tolist())

    __getstate__, __setstate__ = state_dict, load_state_dict
