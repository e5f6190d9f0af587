"""Milliseconds per update through ``model.train()``, sampling included, on CartPole."""

import statistics
import time
from functools import partial
from typing import Any

import stable_baselines3
import torch
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.common import parser, report
from rl_plugins.sb3 import DQN, BootstrappedDQN, OptionCritic

ROUNDS, UPDATES = 9, 50
VARIANTS = {
    "dqn-64": (DQN, {"batch_size": 64, "policy_kwargs": {"net_arch": [64, 64]}}),
    "dqn-256": (DQN, {"batch_size": 256, "policy_kwargs": {"net_arch": [256, 256]}}),
    "bootstrapped": (BootstrappedDQN, {}),
    "option-critic": (OptionCritic, {}),
}


def milliseconds(model: Any) -> float:
    start = time.perf_counter()
    if isinstance(model, OptionCritic):
        for _ in range(UPDATES):
            model.train()
    else:
        model.train(UPDATES, model.batch_size)
    if model.device.type == "cuda":
        torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - start) / UPDATES


def run(variant: str, seed: int, device: str = "cpu", **settings: Any) -> dict[str, Any]:
    algorithm, arguments = VARIANTS[variant]
    makers = {"eager": algorithm, "compiled": partial(algorithm, compile=True)}
    if algorithm is DQN:
        makers["sb3"] = stable_baselines3.DQN
    models = {
        name: make(
            "MlpPolicy", make_vec_env("CartPole-v1", 16), seed=seed, device=device, **arguments, **settings
        )
        for name, make in makers.items()
    }
    for model in models.values():
        model.learn(1024)
    rounds = [{name: milliseconds(model) for name, model in models.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(timings[name] for timings in rounds) for name in models}


if __name__ == "__main__":
    options = parser(__doc__, list(VARIANTS))
    options.set_defaults(seeds=[100])
    report(options.parse_args(), run)
