"""Reading each step's cost, and counting violations."""

from copy import deepcopy
from dataclasses import asdict, dataclass, field
from itertools import compress
from typing import Any, Self

import numpy as np

from rl_plugins._migrations.state_dicts import upgraded_violation_log
from rl_plugins.learner.safety import violation_updates

_LOGGED_EPISODES, LOGGED_STEPS = 100, 1000
_MOST_UPDATES_PER_STEP = 16
_LARGEST = 3e38


def read_costs(key: str, infos: list[dict[str, Any]]) -> np.ndarray:
    """Each environment's cost, in float32 as it is stored."""
    costs = np.empty(len(infos), np.float32)
    for env, info in enumerate(infos):
        if key not in info:
            raise ValueError(
                f"A step's info has no {key!r}, only {sorted(map(str, info))}. Every step needs that cost, "
                "those of a replay buffer included. Nothing of that step was stored."
            )
        if type(value := info[key]) is float and abs(value) < _LARGEST:
            costs[env] = value
            continue
        cost = np.asarray(value)
        if cost.size != 1 or cost.dtype.kind not in "biuf" or not abs(float(cost.item())) < _LARGEST:
            raise ValueError(
                f"info[{key!r}] must be one finite number, but is {info[key]!r} in environment {env}. "
                "Nothing of that step was stored."
            )
        costs[env] = cost.item()
    return costs


@dataclass
class ViolationLog:
    """What a shield keeps count of.

    Attributes:
        violations: since training began.
        pending_updates: the extra updates for violations that the safety head has yet to take.
        violating_envs: the environments whose present episode has had a violation.
        violating_episodes: whether each of the latest episodes had one.
        alarms: at each of the latest steps, whether it intervened, and whether no action was safe.
    """

    violations: int = 0
    pending_updates: int = 0
    violating_envs: list[int] = field(default_factory=list)
    violating_episodes: list[bool] = field(default_factory=list)
    alarms: list[tuple[bool, bool]] = field(default_factory=list)

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> Self:
        return cls(**deepcopy(upgraded_violation_log(saved)))

    def note_violations(
        self, violated: list[bool], dones: list[bool], episodes: list[int] | None = None
    ) -> None:
        """Count one step of every environment. ``episodes`` stand for those, if environments take turns."""
        if not (any(violated) or any(dones)):
            return
        self.violations += sum(violated)
        names = episodes or range(len(dones))
        envs, ended = {*self.violating_envs, *compress(names, violated)}, list(compress(names, dones))
        if ended:
            latest = [*self.violating_episodes, *(env in envs for env in ended)]
            self.violating_episodes = latest[-_LOGGED_EPISODES:]
        self.violating_envs = sorted(envs.difference(ended))

    def note_alarms(self, alarm: Any) -> None:
        self.alarms += zip(alarm.intervened.tolist(), alarm.no_safe_action.tolist(), strict=True)
        del self.alarms[:-LOGGED_STEPS]

    def head_updates_due(self, violated: list[bool]) -> int:
        """After ``note_violations``: the extra updates for this step. They are spread over the next steps."""
        if n_new := sum(violated):
            self.pending_updates += violation_updates(n_new, self.violations)
        due = min(self.pending_updates, _MOST_UPDATES_PER_STEP * len(violated))
        self.pending_updates -= due
        return due

    def violation_figures(self) -> dict[str, float]:
        episodes = self.violating_episodes
        shares = {"episodes_with_violation": float(np.mean(episodes))} if episodes else {}
        return {"violations": self.violations, **shares}

    def alarm_figures(self) -> dict[str, float]:
        shares = np.mean(self.alarms, 0).tolist() if self.alarms else []
        return dict(zip(("intervened", "no_safe_action"), shares, strict=False))
