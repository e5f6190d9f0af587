"""Draw where a PEARL model would go on a new goal, as its posterior narrows over three episodes."""

import argparse
from pathlib import Path

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np
import torch

from rl_plugins.plot import adaptation_paths
from rl_plugins.sb3 import PEARL

DRAWS, START_SEED = 40, 3
GOALS = [[0.8, -0.4], [-0.3, 0.7]]


def path(model: PEARL, env: gym.Env, goal: list[float], state: tuple[np.ndarray, ...] | None) -> np.ndarray:
    """One episode from a fixed start, with z drawn from the belief in ``state``."""
    positions = [env.reset(seed=START_SEED, options={"task": goal})[0]]
    state = model.predict(positions[0], state, episode_start=np.ones(1))[1]
    for _ in range(20):
        positions.append(env.step(model.predict(positions[-1], state, deterministic=True)[0])[0])
    return np.array(positions)


def draw(model: PEARL, env: gym.Env, goals: list[list[float]], file: Path) -> None:
    torch.manual_seed(0)
    figure, rows = plt.subplots(
        len(goals), 3, figsize=(9, 3 * len(goals)), sharex=True, sharey=True, squeeze=False
    )
    for row, goal in zip(rows, goals, strict=True):
        for seen, axes in enumerate(row):
            # The same seed makes each context the one before it, and one more episode.
            state = model.adapt(env, goal, seen, seed=0) if seen else None
            encoder = model.policy.encoder
            belief = torch.as_tensor(state[0][:, : encoder.belief_size]) if state else encoder.prior_belief()
            std = encoder.posterior(belief)[1].sqrt().mean()
            adaptation_paths([path(model, env, goal, state) for _ in range(DRAWS)], goal, ax=axes)
            axes.set(title=f"Episode {seen + 1}: std of z {std:.2f}", xlim=(-1.5, 1.5), ylim=(-1.5, 1.5))
    figure.tight_layout()
    figure.savefig(file, dpi=80)


if __name__ == "__main__":
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("model", type=Path, help="as saved by benchmarks.pearl with --set \"save='FOLDER'\"")
    options.add_argument("--output", type=Path, default=Path("docs/images/pearl.png"))
    arguments = options.parse_args()
    draw(PEARL.load(arguments.model), gym.make("rl_plugins/Point-v0"), GOALS, arguments.output)
