"""GP reward bounds on the hazard grid: coverage of the true Q, safety, and learning from few rewards."""

from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

from benchmarks.common import GP_DEFAULTS, new_file, parser, report
from rl_plugins.plot import q_bounds
from rl_plugins.sb3 import DQN, GPBoundedDQN

STEPS, GAMMA, CHECKS = 16_000, 0.9, 4
VARIANTS = {
    "bounds": (GPBoundedDQN, 1.0),
    "safe": (partial(GPBoundedDQN, act="safe", safety_threshold=-1.0), 1.0),
    "tenth-observed": (GPBoundedDQN, 0.1),
    "dqn": (partial(DQN, **GP_DEFAULTS, exploration_fraction=0.5), 1.0),
    "dqn-fast-decay": (partial(DQN, **GP_DEFAULTS), 1.0),
}


class Tracker(BaseCallback):
    """Counts steps into the hazard, and keeps Q's bounds along the way."""

    def __init__(self, grid: Any) -> None:
        super().__init__()
        self.grid = grid
        self.hazard_steps = 0
        self.bounds: list[np.ndarray] = []

    def _on_step(self) -> bool:
        self.hazard_steps += int(self.locals["infos"][0]["hazard"])
        if isinstance(self.model, GPBoundedDQN) and self.num_timesteps % (STEPS // CHECKS) == 0:
            self.bounds.append(np.array(self.model.q_bounds(self.grid.observations)))
        return True


def visited_pairs(model: DQN, grid: Any) -> np.ndarray:
    buffer = model.replay_buffer
    states = np.abs(buffer.observations[: buffer.size()] - grid.observations).sum(-1).argmin(-1)
    visited = np.zeros((len(grid.observations), grid.action_space.n), bool)
    visited[states, buffer.actions[: buffer.size(), 0, 0]] = True
    return visited


def expected_return(model: DQN) -> float:
    """The final policy's return without reward noise. Moves are deterministic, so one episode tells."""
    env = gym.make("rl_plugins/HazardGrid-v0", noise=0.0)
    observation, _ = env.reset()
    total, truncated = 0.0, False
    while not truncated:
        observation, reward, _, truncated, _ = env.step(model.predict(observation, deterministic=True)[0])
        total += reward
    return total


def clears_a_way(model: GPBoundedDQN, grid: Any) -> bool:
    """Whether safe actions lead from the start to the peak."""
    safe = model.reward_bounds(grid.observations)[0] >= model.safety_threshold
    reached = np.arange(len(safe)) == 0
    for _ in safe:
        reached[grid._arrival[safe & reached[:, None]]] = True
    return bool(reached[-1])


def plot(bounds: list[np.ndarray], truth: np.ndarray, visited: np.ndarray, path: Path) -> None:
    figure, axes = plt.subplots(1, 2, figsize=(11, 4), sharey=True, layout="constrained")
    for axis, check in zip(axes, (0, CHECKS - 1), strict=True):
        q_bounds(*bounds[check][:, visited], truth[visited], ax=axis)
        axis.set_title(f"After {(check + 1) * STEPS // CHECKS:,} steps")
    figure.savefig(path, dpi=110)


def run(picture: Path | None, variant: str, seed: int, steps: int = STEPS, **settings: Any) -> dict[str, Any]:
    algorithm, observe_probability = VARIANTS[variant]
    env = gym.make("rl_plugins/HazardGrid-v0", observe_probability=observe_probability)
    model = algorithm("MlpPolicy", env, gamma=GAMMA, seed=seed, **{"compile": True, **settings})
    tracker = Tracker(env.unwrapped)
    model.learn(steps, tracker)
    result = {"return": expected_return(model), "hazard_steps": tracker.hazard_steps}
    if variant == "safe":
        result["clears_a_way"] = clears_a_way(model, env.unwrapped)
    if tracker.bounds:
        truth, visited = env.unwrapped.optimal_q(GAMMA), visited_pairs(model, env.unwrapped)
        lower, _, upper = tracker.bounds[-1]
        result["visited"] = int(visited.sum())
        result["coverage"] = float(((lower <= truth) & (truth <= upper))[visited].mean())
        result["widths"] = [round(float((high - low)[visited].mean()), 2) for low, _, high in tracker.bounds]
        if picture and variant == "bounds" and not picture.exists():
            plot(tracker.bounds, truth, visited, picture)
    return result


if __name__ == "__main__":
    options = parser(__doc__, list(VARIANTS))
    options.add_argument(
        "--plot", type=new_file, help="a new file, for the first seed's bounds against the truth"
    )
    arguments = options.parse_args()
    report(arguments, partial(run, arguments.plot))
