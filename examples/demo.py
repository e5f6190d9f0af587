"""Train Option-Critic on four rooms, score it, and draw what its options do. Run by ``make demo``."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from rl_plugins import plot
from rl_plugins.envs import FourRooms
from rl_plugins.sb3 import OptionCritic

ENV_ID = "rl_plugins/FourRooms-v0"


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
    timeline = []

    def count_visit(step: dict, _: dict) -> None:
        visits[step["states"][0][step["i"]], step["observations"][step["i"]]] += 1
        if step["i"] == 0:
            timeline.append((step["states"][0][0], step["current_lengths"][0] == 1))

    test_env = make_vec_env(ENV_ID, min(episodes, 50), seed=1000)
    _, lengths = evaluate_policy(model, test_env, episodes, callback=count_visit, return_episode_rewards=True)
    score, optimum = np.mean(lengths), rooms.optimal_steps()
    print(f"Mean steps to the goal: {score:.1f}; the optimum is {optimum:.1f} ({score / optimum:.2f}x).")

    draw(model, rooms, np.array(curve).reshape(-1, 2), visits).savefig(folder / "four_rooms.png", dpi=110)
    plot.option_timeline(*np.array(timeline[:150]).T).savefig(folder / "timeline.png", dpi=110)
    print(f"Wrote option_critic.zip, four_rooms.png and timeline.png to {folder}.")


def draw(model: OptionCritic, rooms: FourRooms, curve: np.ndarray, visits: np.ndarray) -> plt.Figure:
    figure = plt.figure(figsize=(13, 5), layout="constrained")
    left, right = figure.subfigures(1, 2, width_ratios=(1, 2.7))
    axes, optimum, ticks = left.subplots(), rooms.optimal_steps(), [15, 30, 60, 120, 240]
    axes.axhline(optimum, color="k", linestyle="--", linewidth=1, label=f"optimum, {optimum:.1f}")
    plot.learning_curves({"while training": [curve.T]}, points=40, ax=axes)
    axes.set(title="Four rooms", ylabel="steps to the goal", yscale="log", yticks=ticks, yticklabels=ticks)
    axes.minorticks_off()

    with torch.no_grad():
        _, termination, logits = model.policy.network(torch.arange(len(rooms.cells)))
    return plot.option_maps(
        rooms.walls, visits.T, termination.numpy(), logits.argmax(-1).numpy(), goal=rooms.goal, figure=right
    )


if __name__ == "__main__":
    main()
