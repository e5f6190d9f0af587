"""PPO and A2C with RL Zoo's settings, and the one-step actor-critic. --sb3 runs SB3's classes instead."""

from functools import partial
from typing import Any

import stable_baselines3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.utils import LinearSchedule

from benchmarks.common import EVALUATION_SEED, parser, report
from rl_plugins import sb3

PPO_CARTPOLE = {
    "n_steps": 32,
    "batch_size": 256,
    "gae_lambda": 0.8,
    "gamma": 0.98,
    "n_epochs": 20,
    "learning_rate": LinearSchedule(1e-3, 0.0, 1.0),
    "clip_range": LinearSchedule(0.2, 0.0, 1.0),
}
PPO_PENDULUM = {"n_steps": 1024, "gamma": 0.9, "learning_rate": 1e-3, "use_sde": True, "sde_sample_freq": 4}
# RL Zoo has no settings for the one-step form; docs/ppo.md explains these.
ONE_STEP = {
    "n_steps": 1,
    "gamma": 0.98,
    "learning_rate": LinearSchedule(2e-3, 0.0, 1.0),
    "rms_prop_eps": 10.0,
    "vf_coef": 10.0,
    "max_grad_norm": None,
}
# name: (algorithm, environment, how many of them, steps, arguments)
VARIANTS = {
    "ppo-cartpole": ("PPO", "CartPole-v1", 8, 100_000, PPO_CARTPOLE),
    "ppo-pendulum": ("PPO", "Pendulum-v1", 4, 100_000, PPO_PENDULUM),
    "a2c-cartpole": ("A2C", "CartPole-v1", 8, 500_000, {}),
    "one-step-cartpole": ("A2C", "CartPole-v1", 1, 30_000, ONE_STEP),
}


def run(stock: bool, variant: str, seed: int, **settings: Any) -> dict[str, Any]:
    name, env_id, n_envs, steps, arguments = VARIANTS[variant]
    algorithm = getattr(stable_baselines3, name) if stock else partial(getattr(sb3, name), compile=True)
    seed *= 100  # environment i gets seed + i, so neighbouring seeds would share environments
    model = algorithm("MlpPolicy", make_vec_env(env_id, n_envs), seed=seed, **{**arguments, **settings})
    model.learn(steps)
    return {"return": float(evaluate_policy(model, make_vec_env(env_id, 50, EVALUATION_SEED), 50)[0])}


if __name__ == "__main__":
    options = parser(__doc__, list(VARIANTS))
    options.add_argument("--sb3", action="store_true")
    arguments = options.parse_args()
    report(arguments, partial(run, arguments.sb3))
