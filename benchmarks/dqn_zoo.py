"""DQN with RL Zoo's settings, beside SB3's on the same seeds."""

from functools import partial
from typing import Any

import stable_baselines3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from benchmarks.common import EVALUATION_SEED, parser, report
from rl_plugins.sb3 import DQN

ZOO = {
    "CartPole-v1": (
        50_000,
        {
            "learning_rate": 2.3e-3,
            "batch_size": 64,
            "buffer_size": 100_000,
            "learning_starts": 1000,
            "target_update_interval": 10,
            "train_freq": 256,
            "gradient_steps": 128,
            "exploration_fraction": 0.16,
            "exploration_final_eps": 0.04,
        },
    ),
    "Acrobot-v1": (
        100_000,
        {
            "learning_rate": 6.3e-4,
            "batch_size": 128,
            "buffer_size": 50_000,
            "learning_starts": 0,
            "target_update_interval": 250,
            "train_freq": 4,
            "gradient_steps": -1,
            "exploration_fraction": 0.12,
            "exploration_final_eps": 0.1,
        },
    ),
}
VARIANTS = {"compiled": partial(DQN, compile=True), "eager": DQN, "sb3": stable_baselines3.DQN}


def run(env_id: str, variant: str, seed: int, **settings: Any) -> dict[str, Any]:
    steps, zoo = ZOO[env_id]
    model = VARIANTS[variant](
        "MlpPolicy", env_id, seed=seed, policy_kwargs={"net_arch": [256, 256]}, **{**zoo, **settings}
    )
    model.learn(steps)
    return {"return": float(evaluate_policy(model, make_vec_env(env_id, 10, EVALUATION_SEED), 50)[0])}


if __name__ == "__main__":
    options = parser(__doc__, list(VARIANTS))
    options.add_argument("--env", choices=ZOO, default="CartPole-v1")
    arguments = options.parse_args()
    report(arguments, partial(run, arguments.env))
