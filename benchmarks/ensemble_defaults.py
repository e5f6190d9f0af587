"""The ensembles' defaults on an ordinary task: CartPole-v1 after 30k steps."""

from typing import Any

from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from benchmarks.common import EVALUATION_SEED, parser, report
from rl_plugins.sb3 import BootstrappedDQN, GPBoundedDQN

VARIANTS = {"bootstrapped": BootstrappedDQN, "gp-bounded": GPBoundedDQN}


def run(variant: str, seed: int, **settings: Any) -> dict[str, Any]:
    model = VARIANTS[variant]("MlpPolicy", "CartPole-v1", seed=seed, **{"compile": True, **settings})
    model.learn(30_000)
    return {"return": float(evaluate_policy(model, make_vec_env("CartPole-v1", 10, EVALUATION_SEED), 20)[0])}


if __name__ == "__main__":
    report(parser(__doc__, list(VARIANTS)).parse_args(), run)
