"""Deep sea, where one path in a billion pays: the ensemble against DQN. Run by ``make demo``."""

from pathlib import Path
from typing import Any

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np
import stable_baselines3
from matplotlib.colors import LogNorm

from rl_plugins.sb3 import DEEP_EXPLORATION, BootstrappedDQN

AGENTS: dict[str, Any] = {
    "Stable-Baselines3's DQN": lambda env: stable_baselines3.DQN("MlpPolicy", env, seed=100, device="cpu"),
    "BootstrappedDQN": lambda env: BootstrappedDQN(
        "MlpPolicy", env, seed=100, device="cpu", **DEEP_EXPLORATION
    ),
}


class Diver(gym.Wrapper):
    """Counts the visits to each cell, and notes which episodes find the treasure."""

    def __init__(self, size: int) -> None:
        super().__init__(gym.make("rl_plugins/DeepSea-v0", size=size))
        self.visits, self.found = np.zeros((size, size)), list[bool]()

    def step(self, action: Any) -> Any:
        cell, _, terminated, _, info = outcome = self.env.step(action)
        if terminated:
            self.found.append(info["is_success"])
        else:
            self.visits.flat[cell] += 1
        return outcome


def main(size: int = 30, episodes: int = 1200, folder: Path = Path("runs/demo")) -> None:
    print(f"Only one sequence of actions in {2**size:,} finds the treasure.")
    figure, (*maps, curves) = plt.subplots(1, 3, figsize=(12, 3.9), layout="constrained")
    for (name, build), ax in zip(AGENTS.items(), maps, strict=True):
        build(diver := Diver(size)).learn(size * episodes)
        print(f"{name} found it in {sum(diver.found)} of {episodes} episodes.", flush=True)
        image = ax.imshow(diver.visits, cmap="Blues", norm=LogNorm(0.3, episodes))
        ax.plot(size - 1, size - 1, "*", color="goldenrod", markersize=16, clip_on=False)
        ax.set(title=name, xlabel="column", ylabel="depth")
        curves.plot(np.cumsum(diver.found), label=name)
    figure.colorbar(image, ax=maps, label="visits")
    curves.set(title=f"Deep sea {size}", xlabel="episodes", ylabel="treasures found")
    curves.legend()
    folder.mkdir(parents=True, exist_ok=True)
    figure.savefig(folder / "deep_sea.png", dpi=100)
    print(f"Wrote {folder / 'deep_sea.png'}.")


if __name__ == "__main__":
    main()
