"""Proximal Option-Critic's final policy, beside PPO with the same settings."""

from typing import Any

from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks import hosts
from benchmarks.common import EVALUATION_SEED, parser, report
from benchmarks.option_critic import evaluate, evaluate_recipe
from rl_plugins.sb3 import PPO, ProximalOptionCritic

N_ENVS = 16
# ProximalOptionCritic's defaults, where PPO's differ
SHARED = {"n_steps": 128, "batch_size": 256, "learning_rate": LinearSchedule(1e-3, 1e-5, 1.0)}
CHEETAH = {**SHARED, "gamma": 0.98, "gae_lambda": 0.92, "policy_kwargs": {"log_std_init": -1.0}}
# name: (algorithm, environment, steps, whether to use VecNormalize, arguments)
VARIANTS = {
    "cartpole": (ProximalOptionCritic, "CartPole-v1", 100_000, False, {}),
    "pendulum": (ProximalOptionCritic, "Pendulum-v1", 300_000, False, {"gamma": 0.9}),
    "cheetah": (
        ProximalOptionCritic,
        "HalfCheetah-v5",
        1_000_000,
        True,
        {**CHEETAH, "deliberation_cost": 0.01},
    ),
    "cheetah-ppo": (PPO, "HalfCheetah-v5", 1_000_000, True, CHEETAH),
}


def run(variant: str, seed: int, host: str = "sb3", **settings: Any) -> dict[str, Any]:
    algorithm, env_id, steps, normalize, arguments = VARIANTS[variant]
    arguments = {"compile": True, **arguments, **settings}
    steps = arguments.pop("steps", steps)
    seed *= 100  # environment i gets seed + i, so neighbouring seeds would share environments
    if host == "torchrl":
        if normalize:
            raise ValueError(f"{variant} runs under SB3's VecNormalize, so it has no TorchRL form.")
        recipe = hosts.train(hosts.build(host, algorithm.__name__, env_id, seed, N_ENVS, **arguments), steps)
        return evaluate_recipe(recipe, env_id, 50)
    env = make_vec_env(env_id, N_ENVS)
    env = VecNormalize(env, gamma=arguments["gamma"]) if normalize else env
    model = algorithm("MlpPolicy", env, seed=seed, **arguments).learn(steps)
    if algorithm is not PPO:
        return evaluate(model, env_id, 50)
    test_env = VecNormalize(make_vec_env(env_id, 50, EVALUATION_SEED), training=False)
    test_env.obs_rms = env.obs_rms
    return {"return": float(evaluate_policy(model, test_env, 50)[0])}


if __name__ == "__main__":
    report(parser(__doc__, list(VARIANTS), hosts=True).parse_args(), run)
