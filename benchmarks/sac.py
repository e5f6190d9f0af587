"""SAC on Pendulum-v1 with RL Zoo's settings, beside SB3's on the same seeds."""

from functools import partial
from typing import Any

import stable_baselines3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from benchmarks.common import EVALUATION_SEED, parser, report
from examples import sac_torchrl
from rl_plugins.sb3 import SAC

CLASSES = {"compiled": partial(SAC, compile=True), "eager": SAC, "sb3": stable_baselines3.SAC}


def run(variant: str, seed: int, **settings: Any) -> dict[str, Any]:
    if variant == "torchrl":
        return {"return": sac_torchrl.main(seed=seed, **settings)}
    model = CLASSES[variant]("MlpPolicy", "Pendulum-v1", seed=seed, **{"learning_rate": 1e-3, **settings})
    model.learn(20_000)
    return {"return": float(evaluate_policy(model, make_vec_env("Pendulum-v1", 10, EVALUATION_SEED), 100)[0])}


if __name__ == "__main__":
    report(parser(__doc__, [*CLASSES, "torchrl"]).parse_args(), run)
