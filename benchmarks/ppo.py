"""PPO and A2C on CartPole with RL Zoo's settings, through either host: the mean return of 50 episodes."""

from typing import Any

from benchmarks import hosts
from benchmarks.common import parser, report
from rl_plugins.recipes import Linear

TASK, N_ENVS = "CartPole-v1", 8
ZOO_PPO = {
    "n_steps": 32,
    "batch_size": 256,
    "gae_lambda": 0.8,
    "gamma": 0.98,
    "n_epochs": 20,
    "learning_rate": Linear(1e-3, 0.0),
    "clip_range": Linear(0.2, 0.0),
}
# name: (algorithm, steps, settings)
VARIANTS = {"ppo": ("PPO", 100_000, ZOO_PPO), "a2c": ("A2C", 500_000, {})}


def run(variant: str, seed: int, host: str = "sb3", **settings: Any) -> dict[str, Any]:
    algorithm, steps, arguments = VARIANTS[variant]
    steps, seed = settings.pop("steps", steps), seed * 100  # environment i gets seed + i
    agent = hosts.build(host, algorithm, TASK, seed, N_ENVS, **{"compile": True, **arguments, **settings})
    return {"return": float(hosts.evaluate(hosts.train(agent, steps), TASK, 50, n_envs=10).mean())}


if __name__ == "__main__":
    report(parser(__doc__, list(VARIANTS), hosts=True).parse_args(), run)
