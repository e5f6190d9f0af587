"""VariBAD's mean return in each episode of a trial, on test tasks. --set encoder=None keeps the prior."""

from functools import partial
from typing import Any

from benchmarks.common import parser, report
from benchmarks.meta import Cruise, Family, score
from rl_plugins.sb3 import VariBAD

family = partial(Family, n_tasks=(80, 200), trials_per_task=5, n_episodes=2)
FAMILIES = {
    "point": family("Point", 24_000),
    "sparse": family("SparsePoint", 200_000, n_tasks=(1000, 200), n_envs=32),
    "discrete": family("DiscretePoint", 24_000),
    "dynamics": family("RotatedPoint", 24_000),
    "cruise": family(Cruise, 30_000),
    "cheetah-velocity": family("CheetahVelocity", 200_000, n_tasks=(100, 30), trials_per_task=3, n_envs=16),
}


def run(variant: str, seed: int, **settings: Any) -> dict[str, Any]:
    return score(VariBAD, FAMILIES[variant], seed, **settings)


if __name__ == "__main__":
    report(parser(__doc__, list(FAMILIES), hosts=True).parse_args(), run)
