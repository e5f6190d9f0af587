"""BootstrappedDQN on a subset of bsuite (Osband et al. 2020), with bsuite's environments, logs and scores."""

import importlib
from collections.abc import Mapping
from typing import Any

import bsuite
import gymnasium as gym
import numpy as np
import pandas as pd
from bsuite.utils.wrappers import Logging
from stable_baselines3.common.callbacks import BaseCallback

from benchmarks.common import parser, report
from rl_plugins.sb3 import DEEP_EXPLORATION, BootstrappedDQN

# bsuite's scoring was written for pandas 1.
pd.Series.append = lambda first, second: pd.concat([first, second])
ONE_OF_EACH_LEVEL = range(0, 20, 4)
# For each experiment: the settings that are run, the steps over which the learning rate falls, and changes.
SUBSET: dict[str, tuple[Any, int, Mapping[str, Any]]] = {
    "bandit": ([0], 10_000, {}),
    "catch": ([0], 90_000, {}),
    "mountain_car": ([0], 150_000, {}),
    "bandit_noise": (ONE_OF_EACH_LEVEL, 10_000, {}),
    "catch_noise": (ONE_OF_EACH_LEVEL, 90_000, {}),
    "bandit_scale": (ONE_OF_EACH_LEVEL, 10_000, {}),
    "catch_scale": ([0, 16], 90_000, {}),
    "deep_sea": ([0, 5, 10], 300_000, DEEP_EXPLORATION),
    "deep_sea_stochastic": ([0, 2, 5], 200_000, DEEP_EXPLORATION),
    "cartpole_swingup": ([0], 1_000_000, DEEP_EXPLORATION),
}


class Bsuite(gym.Env):
    """With ``as_index``, a one-hot observation is given as its index, which is much faster."""

    def __init__(self, env: Any, as_index: bool) -> None:
        self.env, self.as_index, self.size = env, as_index, int(np.prod(env.observation_spec().shape))
        box = gym.spaces.Box(-np.inf, np.inf, (self.size,))
        self.observation_space = gym.spaces.Discrete(self.size + 1) if as_index else box
        self.action_space = gym.spaces.Discrete(env.action_spec().num_values)

    def reset(self, **_: Any) -> Any:
        return self._seen(self.env.reset().observation), {}

    def step(self, action: Any) -> Any:
        step = self.env.step(int(action))
        return self._seen(step.observation), step.reward, step.last(), False, {}

    def _seen(self, observation: np.ndarray) -> Any:
        if self.as_index:
            return int(observation.argmax()) if observation.any() else self.size
        return observation.ravel().astype(np.float32)


class Rows(BaseCallback):
    """Keeps bsuite's logs, and stops after the last episode or once deep sea's score is settled."""

    def __init__(self, n_episodes: int, labels: Mapping[str, Any]) -> None:
        super().__init__()
        self.n_episodes, self.labels, self.is_over = n_episodes, labels, False
        self.rows: list[dict[str, Any]] = []

    def write(self, data: Mapping[str, Any]) -> None:
        self.rows.append({**data, **self.labels})
        episode = data["episode"]
        is_solved = episode >= 100 and data.get("total_bad_episodes", episode) < 0.8 * episode
        self.is_over = is_solved or episode >= min(self.n_episodes, 2 ** self.labels.get("size", 99) + 100)

    def _on_step(self) -> bool:
        return not self.is_over


def run(variant: str, seed: int, **settings: Any) -> dict[str, Any]:
    sweep, analysis = (
        importlib.import_module(f"bsuite.experiments.{variant}.{x}") for x in ("sweep", "analysis")
    )
    chosen, steps, changes = SUBSET[variant]
    rows, episodes = [], []
    for index in chosen:
        labels = {**sweep.SETTINGS[index], "bsuite_id": f"{variant}/{index}"}
        env = bsuite.load(variant, sweep.SETTINGS[index] | ({"seed": seed} if "seed" in labels else {}))
        log = Rows(sweep.NUM_EPISODES, labels)
        task = Bsuite(Logging(env, log), as_index="size" in labels)
        model = BootstrappedDQN("MlpPolicy", task, seed=seed, **{"compile": True, **changes, **settings})
        model.learn(steps, log)
        while not log.is_over:  # at about the last learning rate
            model.learn(1000, log, reset_num_timesteps=False)
        rows += log.rows
        episodes.append(log.rows[-1]["episode"])
    table = pd.DataFrame(rows)
    each = [round(float(analysis.score(part)), 2) for _, part in table.groupby("bsuite_id", sort=False)]
    return {"score": float(analysis.score(table)), "each": each, "episodes": episodes}


if __name__ == "__main__":
    report(parser(__doc__, list(SUBSET)).parse_args(), run)
