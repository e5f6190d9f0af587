"""VariBAD's mean return in each episode of a trial, on test tasks. --set encoder=None keeps the prior."""

from functools import partial
from typing import Any

from benchmarks.common import parser, report
from benchmarks.meta import Cruise, Family, score
from rl_plugins.sb3 import VariBAD

TUNED_CHEETAH = {
    "learning_starts": 4000,
    "warmup_repeat": 0.0,
    "encoder": "regression",
    "predicts": "reward",
    "latent_dim": 2,
    "trial_episodes": 1,
    "gamma": 0.97,
    "tau": 0.01,
}
family = partial(Family, n_tasks=(80, 200), trials_per_task=5, n_episodes=2)
cheetah = partial(family, "CheetahVelocity", n_tasks=(100, 30), trials_per_task=3, n_envs=16)
FAMILIES = {
    "point": family("Point", 50_000),
    "sparse": family("SparsePoint", 200_000, n_tasks=(1000, 200), n_envs=32),
    "discrete": family("DiscretePoint", 24_000),
    "dynamics": family("RotatedPoint", 24_000),
    "cruise": family(Cruise, 30_000),
    "cheetah-velocity": cheetah(200_000),
    "cheetah-velocity-tuned": cheetah(400_000, TUNED_CHEETAH, normalize=True),
}


def run(variant: str, seed: int, **settings: Any) -> dict[str, Any]:
    return score(VariBAD, FAMILIES[variant], seed, **settings)


if __name__ == "__main__":
    report(parser(__doc__, list(FAMILIES), hosts=True).parse_args(), run)
