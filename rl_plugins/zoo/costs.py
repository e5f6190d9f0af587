"""The costs of a run's training steps. Every step's is kept, so that any limit can be counted later."""

import json
import math
from array import array
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

from rl_plugins._util.files import atomic_write
from rl_plugins.recipes.constraints import Limit
from rl_plugins.recipes.parts.costs import read_costs
from rl_plugins.zoo.constraints import KINDS, Constraint, bound_of, kept_by

COSTS, USUAL_KEY = "costs.npz", "cost"
LATE_SHARE = 0.1


@dataclass
class Costs:
    """What a run's ``costs.npz`` holds.

    Attributes:
        values: for each key of ``info``, ``[step, env]``. NaN where it was missing or not a finite number.
        episodes: ``[episode, 3]``, in the order of their ends: the environment, first step and length.
            An episode that was abandoned, as at a kill or the end of training, is not among them.
        constraints: those that the run trained under.
    """

    values: dict[str, np.ndarray]
    episodes: np.ndarray
    constraints: list[Constraint]

    def write(self, folder: Path) -> None:
        kept = [(type(x).__name__, x.key, bound_of(x)) for x in self.constraints]
        with atomic_write(folder / COSTS) as file:
            np.savez_compressed(
                file,
                keys=list(self.values),
                costs=np.stack(list(self.values.values())),
                episodes=self.episodes,
                constraints=json.dumps(kept),
            )

    @staticmethod
    def read(folder: Path) -> "Costs | None":
        """None if the run recorded none."""
        if not (folder / COSTS).exists():
            return None
        with (folder / COSTS).open("rb") as file, np.load(file) as arrays:
            keys, costs, episodes = arrays["keys"].tolist(), arrays["costs"], arrays["episodes"]
            kept = [KINDS[kind](key, bound) for kind, key, bound in json.loads(arrays["constraints"].item())]
        if costs.ndim != 3 or episodes.shape[1:] != (3,):
            raise ValueError(f"{COSTS} has costs of shape {costs.shape} and episodes of {episodes.shape}")
        return Costs(dict(zip(keys, costs, strict=True)), episodes, kept)

    def unknown_steps(self, key: str) -> int:
        return int(np.isnan(self.values[key]).sum())

    def violations(self, limit: Limit) -> int:
        """Among the steps whose cost is known. The comparison is in float32, as a shield's is."""
        return int((self.values[limit.key] > np.float32(limit.limit)).sum())

    def late_sum(self, key: str) -> float:
        """The mean sum of the last episodes. NaN if none has ended, or one has an unknown cost."""
        late = self.episodes[len(self.episodes) - math.ceil(LATE_SHARE * len(self.episodes)) :]
        sums = [self.values[key][first : first + n, env].sum(dtype=float) for env, first, n in late]
        return float(np.mean(sums)) if sums else math.nan


class CostRecorder(BaseCallback):
    """Records ``keys``, those of the model's constraints, and ``"cost"`` once an ``info`` has it.

    Args:
        earlier: what was recorded up to the checkpoint from which the run goes on.
    """

    def __init__(self, keys: Sequence[str], earlier: Costs | None) -> None:
        super().__init__()
        self.keys = keys
        self.values = (
            {} if earlier is None else {k: array("f", x.tobytes()) for k, x in earlier.values.items()}
        )
        self.episodes = array("q", b"" if earlier is None else earlier.episodes.tobytes())
        self.n_steps = 0  # of each environment
        self.first_steps: list[int] = []
        self.incomplete: set[str] = set()

    def _on_training_start(self) -> None:
        self.n_steps = self.model.num_timesteps // self.training_env.num_envs
        self.first_steps = [self.n_steps] * self.training_env.num_envs
        for key in (*self.keys, *(x.key for x in kept_by(self.model))):
            self._add(key)

    def _add(self, key: str) -> None:
        """The steps so far are unknown for a new key."""
        if key not in self.values:
            self.values[key] = array("f", [math.nan]) * (self.n_steps * len(self.first_steps))

    def _on_step(self) -> bool:
        if (infos := self.locals.get("infos")) is None:  # ARS shows no step to its callbacks
            return True
        if USUAL_KEY not in self.values and any(USUAL_KEY in info for info in infos):
            self._add(USUAL_KEY)
        for key, values in self.values.items():
            values.extend([self._cost(key, info) for info in infos])
        self.n_steps += 1
        for env in self.locals["dones"].nonzero()[0].tolist():
            length = self.n_steps - self.first_steps[env]
            # PEARL and VariBAD abandon episodes when they change tasks, and only Monitor sees that reset.
            length = min(length, int(infos[env].get("episode", {}).get("l", length)))
            self.episodes.extend([env, self.n_steps - length, length])
            self.first_steps[env] = self.n_steps
        return True

    def _cost(self, key: str, info: dict[str, Any]) -> float:
        if key in info:
            with suppress(ValueError):
                return read_costs(key, [info]).item()
        if key not in self.incomplete:
            self.incomplete.add(key)
            found = f"is {info[key]!r}" if key in info else "is missing"
            print(f"At step {self.num_timesteps}, info[{key!r}] {found}. Such a cost is recorded as unknown.")
        return math.nan

    def recorded(self) -> Costs | None:
        """None if there is no cost."""
        if not (self.values and self.n_steps):
            return None
        values = {key: np.array(x, np.float32).reshape(self.n_steps, -1) for key, x in self.values.items()}
        return Costs(values, np.array(self.episodes, np.int64).reshape(-1, 3), kept_by(self.model))
