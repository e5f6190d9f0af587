"""Return against steps and seconds on Gymnasium's MuJoCo tasks, for XQC, SAC and their peers.

Each agent has its own defaults, but for SAC's warm-up. Seconds are of the CPU, for building, compiling and
training, and not for evaluation. The peers from SBX need ``pip install sbx-rl``.
"""

import json
import os
from importlib import import_module
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from stable_baselines3.common.callbacks import BaseCallback

from benchmarks import common, hosts

TASKS = ("HalfCheetah-v5", "Hopper-v5", "Walker2d-v5", "Ant-v5")
SAC_WARM_UP = {"learning_starts": 10_000}  # the RL Zoo's setting for these tasks
AGENTS = {
    "xqc": ("rl_plugins.sb3", "XQC", {"compile": True}),
    "sac": ("rl_plugins.sb3", "SAC", {"compile": True} | SAC_WARM_UP),
    "sb3-sac": ("stable_baselines3", "SAC", SAC_WARM_UP),
    "contrib-crossq": ("sb3_contrib", "CrossQ", {}),
    "sbx-crossq": ("sbx", "CrossQ", {}),
}


def cpu_seconds() -> float:
    """Those of this process and of its compilers, which on a free core are the wall time."""
    return sum(os.times()[:4])


class Curve(BaseCallback):
    """Evaluates every ``interval`` steps, and stops training after ``limit`` seconds."""

    def __init__(self, task: str, interval: int, limit: float) -> None:
        super().__init__()
        self.task, self.interval, self.limit = task, interval, limit
        self.start, self.points = cpu_seconds(), list[dict[str, float]]()

    def measure(self, n_episodes: int) -> None:
        now = cpu_seconds()
        score = float(hosts.evaluate(self.model, self.task, n_episodes, n_episodes).mean())
        self.points.append({"steps": self.num_timesteps, "seconds": round(now - self.start), "return": score})
        print(self.task, self.points[-1], flush=True)
        self.start += cpu_seconds() - now

    def _on_step(self) -> bool:
        if self.num_timesteps % self.interval == 0 and self.num_timesteps < self.locals["total_timesteps"]:
            self.measure(5)
        return cpu_seconds() - self.start < self.limit


def run(task: str, seed: int, **settings: Any) -> dict[str, Any]:
    module, name, defaults = AGENTS[arguments.agent]
    kind = getattr(import_module(module), name)
    curve = Curve(task, arguments.interval, arguments.seconds)
    kind("MlpPolicy", task, seed=seed, **{"device": "cpu"} | defaults | settings).learn(
        arguments.steps, curve
    )
    curve.measure(10)
    if arguments.curves:
        with arguments.curves.open("a") as file:
            print(json.dumps({"agent": arguments.agent, "task": task, "points": curve.points}), file=file)
    reached = [point["seconds"] for point in curve.points if point["return"] >= 3000]
    return {"return": curve.points[-1]["return"], "seconds_to_3000": min(reached, default=None)}


def draw(curves: Path, picture: Path) -> None:
    """Walker2d's return against seconds, with a line for each run."""
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes, runs = figure.subplots(), map(json.loads, curves.read_text().splitlines())
    lines = {}
    for each in (x for x in runs if x["task"] == "Walker2d-v5"):
        seconds, returns = ([point[key] for point in each["points"]] for key in ("seconds", "return"))
        (lines[each["agent"]],) = axes.plot(seconds, returns, f"C{list(AGENTS).index(each['agent'])}")
    axes.set(xlabel="Seconds on one core", ylabel="Return on Walker2d-v5", xlim=0)
    axes.legend(lines.values(), lines)
    figure.savefig(picture, dpi=110)


if __name__ == "__main__":
    parser = common.parser(__doc__, TASKS)
    parser.add_argument("--agent", choices=AGENTS, default="xqc")
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--seconds", type=float, default=3600, help="stop a run after so long")
    parser.add_argument("--interval", type=int, default=10_000, help="steps between evaluations")
    parser.add_argument("--curves", type=Path, help="a file to which each run adds a line of JSON")
    parser.add_argument("--plot", type=Path, help="draw the runs of --curves there, and train nothing")
    arguments = parser.parse_args()
    if arguments.plot is None:
        common.report(arguments, run)
    elif arguments.curves is None:
        parser.error("--plot needs --curves.")
    else:
        draw(arguments.curves, arguments.plot)
