"""GP reward bounds on the hazard grid: coverage of the true Q, safety, and learning from few rewards."""

from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np

from benchmarks import hosts
from benchmarks.common import GP_DEFAULTS, new_file, parser, report
from rl_plugins.plot import q_bounds

STEPS, GAMMA, CHECKS = 16_000, 0.9, 4
# The algorithm, its settings, and the share of rewards that are observed.
VARIANTS: dict[str, Any] = {
    "bounds": ("GPBoundedDQN", {}, 1.0),
    "safe": ("GPBoundedDQN", {"act": "safe", "safety_threshold": -1.0}, 1.0),
    "tenth-observed": ("GPBoundedDQN", {}, 0.1),
    "dqn": ("DQN", {**GP_DEFAULTS, "exploration_fraction": 0.5}, 1.0),
    "dqn-fast-decay": ("DQN", GP_DEFAULTS, 1.0),
}


class Tracker(gym.Wrapper):
    """Counts steps into the hazard, and keeps the bounds on Q of any ``recipe`` along the way."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.recipe: Any = None
        self.steps = self.hazard_steps = 0
        self.bounds: list[np.ndarray] = []

    def step(self, action: Any) -> Any:
        outcome = self.env.step(action)
        self.steps, self.hazard_steps = self.steps + 1, self.hazard_steps + int(outcome[-1]["hazard"])
        if hasattr(self.recipe, "q_bounds") and self.steps % (STEPS // CHECKS) == 0:
            self.bounds.append(np.stack(self.recipe.q_bounds(self.unwrapped.observations)))
        return outcome


def visited_pairs(buffer: Any, grid: Any) -> np.ndarray:
    states = np.abs(buffer.observations[: buffer.size()] - grid.observations).sum(-1).argmin(-1)
    visited = np.zeros((len(grid.observations), grid.action_space.n), bool)
    visited[states, buffer.actions[: buffer.size(), 0, 0]] = True
    return visited


def expected_return(agent: Any) -> float:
    """The final policy's return without reward noise. Moves are deterministic, so one episode tells."""
    return float(hosts.evaluate(agent, partial(gym.make, "rl_plugins/HazardGrid-v0", noise=0.0), 1)[0])


def clears_a_way(recipe: Any, grid: Any) -> bool:
    """Whether safe actions lead from the start to the peak."""
    safe = recipe.reward_bounds(grid.observations)[0].numpy() >= recipe.settings.safety_threshold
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


def run(
    picture: Path | None, variant: str, seed: int, host: str = "sb3", steps: int = STEPS, **settings: Any
) -> dict[str, Any]:
    algorithm, own, observe_probability = VARIANTS[variant]
    env = tracker = Tracker(gym.make("rl_plugins/HazardGrid-v0", observe_probability=observe_probability))
    agent = hosts.build(
        host, algorithm, lambda: env, seed, gamma=GAMMA, **{"compile": True, **own, **settings}
    )
    recipe = tracker.recipe = hosts.recipe_of(agent)
    result = {"return": expected_return(hosts.train(agent, steps)), "hazard_steps": tracker.hazard_steps}
    if variant == "safe":
        result["clears_a_way"] = clears_a_way(recipe, env.unwrapped)
    if tracker.bounds:
        truth, visited = env.unwrapped.optimal_q(GAMMA), visited_pairs(recipe.replay, env.unwrapped)
        lower, _, upper = tracker.bounds[-1]
        result["visited"] = int(visited.sum())
        result["coverage"] = float(((lower <= truth) & (truth <= upper))[visited].mean())
        result["widths"] = [round(float((high - low)[visited].mean()), 2) for low, _, high in tracker.bounds]
        if picture and variant == "bounds" and not picture.exists():
            plot(tracker.bounds, truth, visited, picture)
    return result


if __name__ == "__main__":
    options = parser(__doc__, list(VARIANTS), hosts=True)
    options.add_argument(
        "--plot", type=new_file, help="a new file, for the first seed's bounds against the truth"
    )
    arguments = options.parse_args()
    report(arguments, partial(run, arguments.plot))
