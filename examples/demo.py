"""Train Option-Critic on four rooms, score it, and draw what its options do. Run by ``make demo``."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
from matplotlib.axes import Axes
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from rl_plugins.envs import FourRooms
from rl_plugins.sb3 import OptionCritic

ENV_ID = "rl_plugins/FourRooms-v0"
ARROWS = "↑↓←→"
WINDOWS = 40


def main(
    steps: int = 300_000, compile: bool = True, episodes: int = 1000, folder: Path = Path("runs/demo")
) -> None:
    env = make_vec_env(ENV_ID, n_envs=16, seed=0)
    model = OptionCritic("MlpPolicy", env, deliberation_cost=0.006, seed=0, device="cpu", compile=compile)
    curve = []

    def record_episodes(step: dict, _: dict) -> bool:
        curve.extend(
            (model.num_timesteps, info["episode"]["l"]) for info in step["infos"] if "episode" in info
        )
        return True

    model.learn(steps, record_episodes, progress_bar=True)
    folder.mkdir(parents=True, exist_ok=True)
    model.save(folder / "option_critic.zip")

    rooms = FourRooms()
    visits = np.zeros((model.n_options, len(rooms.cells)))

    def count_visit(step: dict, _: dict) -> None:
        visits[step["states"][0][step["i"]], step["observations"][step["i"]]] += 1

    test_env = make_vec_env(ENV_ID, min(episodes, 50), seed=1000)
    _, lengths = evaluate_policy(model, test_env, episodes, callback=count_visit, return_episode_rewards=True)
    score, optimum = np.mean(lengths), rooms.optimal_steps()
    print(f"Mean steps to the goal: {score:.1f}; the optimum is {optimum:.1f} ({score / optimum:.2f}x).")

    draw(model, rooms, np.array(curve).reshape(-1, 2), visits).savefig(folder / "four_rooms.png", dpi=110)
    print(f"Wrote {folder / 'option_critic.zip'} and {folder / 'four_rooms.png'}.")


def draw(model: OptionCritic, rooms: FourRooms, curve: np.ndarray, visits: np.ndarray) -> plt.Figure:
    with torch.no_grad():
        _, termination, logits = model.policy.network(torch.arange(len(rooms.cells)))
    figure = plt.figure(figsize=(13, 5), layout="constrained")
    left, right = figure.subfigures(1, 2, width_ratios=(1, 2.7))
    draw_curve(left.subplots(), curve, rooms.optimal_steps())

    acts, ends = right.subplots(2, model.n_options, squeeze=False)
    share = visits / visits.sum(0).clip(min=1)
    for option in range(model.n_options):
        acting = draw_map(acts[option], rooms, share[option], "Blues")
        acts[option].set_title(
            f"Option {option}: {visits[option].sum() / visits.sum():.0%} of steps", size=11
        )
        for cell in np.flatnonzero(share[option] > 0.1):
            arrow, colour = ARROWS[logits[cell, option].argmax()], "w" if share[option, cell] > 0.6 else "k"
            acts[option].text(*rooms.cells[cell][::-1], arrow, ha="center", va="center", color=colour, size=9)
        ending = draw_map(ends[option], rooms, termination[:, option].numpy(), "Oranges")
    right.colorbar(acting, ax=acts, label="Acts: share of the cell's visits", shrink=0.9)
    right.colorbar(ending, ax=ends, label="Ends: termination probability", shrink=0.9)
    return figure


def draw_curve(axis: Axes, curve: np.ndarray, optimum: float) -> None:
    window = np.floor(WINDOWS * curve[:, 0] / (curve[:, 0].max(initial=0) + 1))
    ends, lengths = np.reshape([curve[window == each].mean(0) for each in np.unique(window)], (-1, 2)).T
    axis.semilogy(ends / 1000, lengths, label="while training")
    axis.set_yticks([15, 30, 60, 120, 240], labels=[15, 30, 60, 120, 240])
    axis.minorticks_off()
    axis.axhline(optimum, color="k", linestyle="--", linewidth=1, label=f"optimum, {optimum:.1f}")
    axis.set(title="Four rooms", xlabel="thousand environment steps", ylabel="steps to the goal")
    axis.legend()


def draw_map(axis: Axes, rooms: FourRooms, values: np.ndarray, colours: str) -> plt.Artist:
    grid = np.full(rooms.walls.shape, np.nan)
    grid[~rooms.walls] = values
    axis.plot(*rooms.goal[::-1], "*", color="green", markersize=12)
    axis.set_axis_off()
    return axis.imshow(grid, plt.get_cmap(colours).with_extremes(bad="0.3"), vmin=0, vmax=1)


if __name__ == "__main__":
    main()
