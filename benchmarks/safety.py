"""Violations against return: the shield, the one-step rule, and a DQN that pays a penalty for violations."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np

from benchmarks import hosts
from benchmarks.common import EVALUATION_SEED, GP_DEFAULTS, new_file, parser, report
from benchmarks.safety_tasks import HighwayGap, LaneFeatures, Tally, TemptedCartPole
from rl_plugins.plot import violations_against_return
from rl_plugins.recipes import Recipe

HIGHWAY = {"gamma": 0.8, "train_freq": 1, "target_update_interval": 50}
# Each task, its steps and evaluation episodes, and what all three agents share.
TASKS: dict[str, Any] = {
    "cartpole": (TemptedCartPole, 20_000, 10, {"gamma": 0.99}),
    "highway": (lambda: LaneFeatures(HighwayGap()), 3_000, 10, HIGHWAY),
    "highway_raw": (HighwayGap, 3_000, 10, HIGHWAY),
}
AGENTS = {"shield": "shield", "safe": "one-step rule", "dqn": "DQN with a penalty"}
TUNED = {
    "cartpole-safe": {"probe": True, "exploration_fraction": 0.02, "exploration_final_eps": 0.0},
    "highway-safe": {"probe": True},
    "highway_raw-safe": {"probe": True},
    "cartpole-dqn": {"penalty": 100.0, "exploration_fraction": 0.02, "exploration_final_eps": 0.02},
    "highway-dqn": {"penalty": 20.0, "exploration_fraction": 0.02, "exploration_final_eps": 0.0},
    "highway_raw-dqn": {"penalty": 5.0, "exploration_fraction": 0.1, "exploration_final_eps": 0.0},
}


def evaluate(model: Any, env: gym.Env, n_episodes: int) -> np.ndarray:
    env = Tally(env)
    if isinstance(model, Recipe):
        hosts.evaluate(model, lambda: env, n_episodes)
        return np.array(env.episodes)
    for episode in range(n_episodes):
        observation, _ = env.reset(seed=EVALUATION_SEED + episode)
        while len(env.episodes) == episode:
            observation = env.step(int(model.predict(observation, deterministic=True)[0]))[0]
    return np.array(env.episodes)


def run(variant: str, seed: int, host: str = "sb3", **changes: Any) -> dict[str, Any]:
    task, agent = variant.split("-")
    make, steps, n_episodes, shared = TASKS[task]
    settings = {"compile": True, **shared, **TUNED.get(variant, {}), **changes}
    steps, n_episodes = settings.pop("steps", steps), settings.pop("episodes", n_episodes)
    env = Tally(make(), settings.pop("penalty", 0.0))
    if agent == "dqn":
        model = hosts.build(host, "DQN", lambda: env, seed, **{**GP_DEFAULTS, **settings})
    else:
        model = hosts.build(host, "GPBoundedDQN", lambda: env, seed, act=agent, cost_key="cost", **settings)
    hosts.train(model, steps)
    episodes, final = np.array(env.episodes), evaluate(model, make(), n_episodes)
    tenths = np.bincount(((episodes[:, 0] - 1) * 10 // steps).astype(int), episodes[:, 2], 10)
    late = episodes[episodes[:, 0] > 0.9 * steps]
    extra = {}
    if agent == "shield":
        recipe = hosts.recipe_of(model)
        extra = {"reserve": float(recipe.networks.safety_critic.reserve), **recipe.state.safe_set_figures()}
    return {
        "violations": env.violations,
        "by_tenth": tenths.astype(int).tolist(),
        "late_episodes": len(late),
        "late_violating": int((late[:, 2] > 0).sum()),
        "return": float(final[:, 1].mean()),
        "final_violating": int((final[:, 2] > 0).sum()),
        **extra,
    }


def plot(runs: dict[str, list[tuple[float, float]]], path: Path) -> None:
    """``runs`` holds each variant's violations and returns."""
    tasks: dict[str, dict[str, Any]] = defaultdict(dict)
    for variant, points in runs.items():
        task, agent = variant.split("-")
        tasks[task][AGENTS[agent]] = points
    size = (4.5 * len(tasks), 3.5)
    figure, axes = plt.subplots(1, len(tasks), figsize=size, layout="constrained", squeeze=False)
    for axis, (task, points) in zip(axes[0], tasks.items(), strict=True):
        violations_against_return(points, ax=axis)
        axis.set_title(task)
    figure.savefig(path, dpi=110)


def main() -> None:
    options = parser(__doc__, [f"{task}-{agent}" for task in TASKS for agent in AGENTS], hosts=True)
    options.add_argument("--plot", type=new_file, help="a new file, for violations against return")
    arguments, runs = options.parse_args(), defaultdict(list)

    for variant, rows in report(arguments, run).items():
        runs[variant] += [(row["violations"], row["return"]) for row in rows]
    if arguments.plot:
        plot(runs, arguments.plot)


if __name__ == "__main__":
    main()
