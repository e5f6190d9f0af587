"""VariBAD's mean return in each episode of a trial, on test tasks. --set encoder=None keeps the prior."""

from functools import partial
from typing import Any

from benchmarks.common import parser, report
from benchmarks.meta import Cruise, Family, score
from rl_plugins.sb3 import VariBAD

SPARSE = {
    "learning_starts": 24_000,
    "warmup_repeat": 0.9,
    "gamma": 0.95,
    "tau": 0.05,
    "target_entropy": -3.0,
    "encoder_learning_rate": 5e-4,
}
CHEETAH = {
    "learning_starts": 4000,
    "encoder": "regression",
    "latent_dim": 2,
    "trial_episodes": 1,
    "tasks_per_update": 8,
    "batch_size": 32,
    "gamma": 0.97,
    "tau": 0.01,
}
family = partial(Family, n_tasks=(80, 200), trials_per_task=5, n_episodes=2)
FAMILIES = {
    "point": family("Point", 50_000, {}),
    "sparse": family("SparsePoint", 200_000, SPARSE, n_tasks=(1000, 200), n_envs=32),
    "discrete": family("DiscretePoint", 24_000, {}),
    "dynamics": family("RotatedPoint", 24_000, {"predicts": "dynamics"}),
    "cruise": family(Cruise, 30_000, {}),
    "cheetah-velocity": Family("CheetahVelocity", 400_000, CHEETAH, (100, 30), 3, 16, True, 2),
}


def run(variant: str, seed: int, **settings: Any) -> dict[str, Any]:
    return score(VariBAD, FAMILIES[variant], seed, **settings)


if __name__ == "__main__":
    report(parser(__doc__, list(FAMILIES), hosts=True).parse_args(), run)
