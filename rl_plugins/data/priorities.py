"""Proportional prioritized sampling (Schaul et al. 2016), for both host libraries' buffers."""

from typing import Any

import numpy as np

from rl_plugins._util.memory import require_memory

# A wide tree has few levels, and each level costs a handful of NumPy calls for the whole batch.
_FAN_OUT = 32


class Priorities:
    """Draws slot i with probability ∝ (|δ_i| + ε)^α. Sampling and updating cost O(log n) per item."""

    def __init__(self, capacity: int, alpha: float = 0.6, eps: float = 1e-6) -> None:
        if capacity < 1 or not alpha >= 0 or not eps > 0:
            raise ValueError(f"Need capacity ≥ 1, alpha ≥ 0 and eps > 0; got {capacity}, {alpha} and {eps}.")
        require_memory(16 * int(capacity), f"Priorities for {capacity} transitions")
        self.capacity = capacity
        self.alpha = alpha
        self.eps = eps
        self.max_error = 1.0
        self._errors = np.full(capacity, np.nan)  # NaN marks a slot that must not be drawn
        self._levels: list[np.ndarray] = []  # leaves first; one row of children per parent
        size = capacity
        while not self._levels or size > 1:
            size = -(-size // _FAN_OUT)
            self._levels.append(np.zeros((size, _FAN_OUT)))

    def add(self, slots: np.ndarray) -> None:
        """Give new transitions the largest priority so far, so that each is likely to be seen."""
        self._write(self._checked(slots), self.max_error)

    def remove(self, slots: np.ndarray) -> None:
        """Never draw these slots, until they are added again."""
        self._write(self._checked(slots), np.nan)

    def update(self, slots: np.ndarray, errors: np.ndarray) -> None:
        """Set priorities from TD errors, one per slot or one for all."""
        slots, errors = self._checked(slots), np.abs(np.asarray(errors, np.float64)).reshape(-1)
        if len(errors) not in (1, len(slots)):
            raise ValueError(f"Got {len(errors)} priorities for {len(slots)} transitions.")
        if not np.isfinite(errors).all():
            raise ValueError("A priority is NaN or infinite; none was changed.")
        self.max_error = float(errors.max(initial=self.max_error))
        self._write(slots, errors)

    def set_alpha(self, alpha: float) -> None:
        """Change the exponent of every stored priority. This costs O(n)."""
        if not alpha >= 0:
            raise ValueError(f"alpha cannot be negative, got {alpha}.")
        self.alpha = alpha
        self._write(np.arange(self.capacity), self._errors)

    def sample(self, uniform: np.ndarray, beta: float) -> tuple[np.ndarray, np.ndarray]:
        """One slot per draw from U[0, 1), and the weights P(i)^-β divided by the batch's largest."""
        if not 0 <= beta <= 1:
            raise ValueError(f"The importance-sampling exponent beta must be in [0, 1], got {beta}.")
        total = self._levels[-1].sum()
        if total == 0:
            raise RuntimeError("Cannot sample from an empty buffer.")
        mass, rows = uniform * total, np.arange(len(uniform))
        nodes = np.zeros(len(uniform), np.int64)
        for level in reversed(self._levels):
            children = level[nodes]
            ends = children.cumsum(-1)
            # Rounding must not carry the mass past the last child that has any.
            mass = np.clip(mass, 0, np.nextafter(ends[:, -1], 0))
            child = (ends > mass[:, None]).argmax(-1)
            priority = children[rows, child]
            mass = mass - (ends[rows, child] - priority)
            nodes = nodes * _FAN_OUT + child
        return nodes, ((priority.min() / priority) ** beta).astype(np.float32)

    def state_dict(self) -> dict[str, Any]:
        return {
            "alpha": self.alpha,
            "eps": self.eps,
            "max_error": self.max_error,
            "errors": self._errors.copy(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        errors = np.asarray(state["errors"], np.float64)
        if len(errors) != self.capacity:
            raise ValueError(f"The saved priorities are for {len(errors)} slots, not {self.capacity}.")
        self.eps, self.max_error, self._errors = float(state["eps"]), float(state["max_error"]), errors.copy()
        self.set_alpha(float(state["alpha"]))

    def _checked(self, slots: np.ndarray) -> np.ndarray:
        slots = np.asarray(slots, np.int64).reshape(-1)
        if len(slots) and not 0 <= slots.min() <= slots.max() < self.capacity:
            raise IndexError(f"Slots {slots.min()} to {slots.max()} exceed the capacity of {self.capacity}.")
        return slots

    def _write(self, slots: np.ndarray, errors: np.ndarray | float) -> None:
        self._errors[slots] = errors
        stored = self._errors[slots]
        values = np.where(np.isnan(stored), 0, (stored + self.eps) ** self.alpha)
        # Parents are summed afresh rather than adjusted, so rounding never accumulates.
        for level in self._levels:
            level.reshape(-1)[slots] = values
            slots = slots // _FAN_OUT
            values = level[slots].sum(-1)
