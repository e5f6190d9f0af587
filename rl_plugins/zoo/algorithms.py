"""The algorithms' names on the command line, and what Optuna searches for each."""

from functools import partial
from typing import Any

import optuna
import rl_zoo3
from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER
from stable_baselines3.common.base_class import BaseAlgorithm

from rl_plugins import sb3

ALGORITHMS: dict[str, type[BaseAlgorithm]] = {
    "option_critic": sb3.OptionCritic,
    "proximal_option_critic": sb3.ProximalOptionCritic,
    "option_dqn": sb3.OptionDQN,
    "pearl": sb3.PEARL,
    "varibad": sb3.VariBAD,
    "bootstrapped_dqn": sb3.BootstrappedDQN,
    "gp_bounded_dqn": sb3.GPBoundedDQN,
    "dqn": sb3.DQN,
    "sac": sb3.SAC,
    "ppo": sb3.PPO,
    "a2c": sb3.A2C,
}
ALL_ALGORITHMS = rl_zoo3.ALGOS | ALGORITHMS

# A list holds choices, and a pair is a range on a log scale. The other four algorithms use RL Zoo's spaces.
_COMMON: dict[str, Any] = {"learning_rate": (1e-4, 5e-3), "gamma": [0.8, 0.9, 0.95, 0.98, 0.99, 0.995]}
_OPTIONS = {
    **_COMMON,
    "n_options": [2, 4, 8],
    "deliberation_cost": [0.0, 0.001, 0.003, 0.01, 0.03],
    "ent_coef": (1e-5, 0.03),
    "gae_lambda": [0.8, 0.9, 0.95, 1.0],
    "exploration_final_eps": [0.05, 0.1, 0.3],
}
_REPLAY = {
    **_COMMON,
    "batch_size": [32, 64, 128, 256],
    "train_freq": [1, 2, 4, 8],
    "target_update_interval": [20, 100, 500, 2000],
}
SEARCH_SPACES = {
    "option_critic": {**_OPTIONS, "n_steps": [5, 8, 16, 32], "target_update_interval": [1, 4, 16, 64]},
    "proximal_option_critic": {
        **_OPTIONS,
        "batch_size": [64, 128, 256, 512],
        "n_epochs": [4, 10, 20],
        "clip_range": [0.1, 0.2, 0.3],
    },
    "option_dqn": {**_REPLAY, "n_discovered": [2, 4, 8], "exploration_final_eps": [0.1, 0.3, 0.5]},
    "pearl": {
        **_COMMON,
        "kl_coef": (1e-5, 0.1),
        "latent_dim": [3, 5, 8, 12],
        "context_size": [20, 40, 80],
        "tau": (0.002, 0.05),
    },
    "varibad": {**_COMMON, "latent_dim": [4, 8, 16], "trial_episodes": [1, 2, 3], "tau": (0.002, 0.05)},
    "bootstrapped_dqn": {**_REPLAY, "n_steps": [1, 3], "mask_probability": [0.5, 0.8, 1.0]},
    # β and the acting rule say what the user wants of the bounds, so the return must not choose them.
    "gp_bounded_dqn": {**_REPLAY, "exploration_fraction": [0.1, 0.3, 0.5]},
}


def _sample(space: dict[str, Any], trial: optuna.Trial, *_: Any) -> dict[str, Any]:
    return {
        name: trial.suggest_categorical(name, values)
        if isinstance(values, list)
        else trial.suggest_float(name, *values, log=True)
        for name, values in space.items()
    }


SAMPLERS: dict[str, Any] = HYPERPARAMS_SAMPLER | {
    name: partial(_sample, space) for name, space in SEARCH_SPACES.items()
}
# A trial's parameters are the algorithm's arguments as they stand.
CONVERTERS: dict[str, Any] = HYPERPARAMS_CONVERTER | dict.fromkeys(SEARCH_SPACES, dict)
