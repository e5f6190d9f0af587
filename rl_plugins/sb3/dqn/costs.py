"""Reading costs from an environment, and counting what they show."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np


def read_costs(key: str, infos: list[dict[str, Any]]) -> np.ndarray:
    """Each environment's cost, in float32 as it is stored."""
    costs = np.empty(len(infos), np.float32)
    for env, info in enumerate(infos):
        if key not in info:
            raise ValueError(
                f"cost_key is {key!r}, but a step's info has only {sorted(map(str, info))}. Every step "
                "needs a cost, those of a replay buffer included. Nothing of that step was stored."
            )
        cost = np.asarray(info[key])
        if cost.size != 1 or cost.dtype.kind not in "biuf" or not abs(float(cost.item())) < 3e38:
            raise ValueError(
                f"info[{key!r}] must be one finite number, but is {info[key]!r} in environment {env}. "
                "Nothing of that step was stored."
            )
        costs[env] = cost.item()
    return costs


@dataclass
class SafetyLog:
    """Violations since training began, and the safe sets of the latest steps."""

    violations: int = 0
    episodes: deque[bool] = field(default_factory=lambda: deque(maxlen=100))
    set_sizes: deque[int] = field(default_factory=lambda: deque(maxlen=1000))
    spoilt: set[int] = field(default_factory=set)  # the environments whose episode has had a violation

    def note_step(self, violated: np.ndarray, dones: np.ndarray) -> None:
        self.violations += int(violated.sum())
        self.spoilt.update(np.flatnonzero(violated).tolist())
        for env in np.flatnonzero(dones).tolist():
            self.episodes.append(env in self.spoilt)
            self.spoilt.discard(env)

    def episode_figures(self) -> dict[str, float]:
        shares = {"episodes_with_violation": float(np.mean(self.episodes))} if self.episodes else {}
        return {"violations": self.violations, **shares}

    def set_figures(self) -> dict[str, float]:
        if not len(sizes := np.array(self.set_sizes)):
            return {}
        return {"no_safe_action": float((sizes == 0).mean()), "safe_set_size": float(sizes.mean())}
