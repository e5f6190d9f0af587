"""The algorithms' names on the command line, and what Optuna searches for each."""

from collections.abc import Iterator, Mapping
from functools import partial
from importlib.metadata import entry_points
from typing import Any

import optuna
import rl_zoo3
from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER
from stable_baselines3.common.base_class import BaseAlgorithm

from rl_plugins import sb3
from rl_plugins.zoo.errors import UsageError

ENTRY_POINTS = "rl_plugins.algorithms"
PACKAGED_ALGORITHMS: dict[str, type[BaseAlgorithm]] = {
    "option_critic": sb3.OptionCritic,
    "proximal_option_critic": sb3.ProximalOptionCritic,
    "option_dqn": sb3.OptionDQN,
    "pearl": sb3.PEARL,
    "varibad": sb3.VariBAD,
    "bootstrapped_dqn": sb3.BootstrappedDQN,
    "gp_bounded_dqn": sb3.GPBoundedDQN,
    "xqc": sb3.XQC,
    "dqn": sb3.DQN,
    "sac": sb3.SAC,
    "ppo": sb3.PPO,
    "a2c": sb3.A2C,
}


class _Algorithms(Mapping[str, Any]):
    """``known``, and the classes that other packages name by entry points, imported once they are used."""

    def __init__(self, known: Mapping[str, Any]) -> None:
        self.known = known

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys([*self.known, *sorted(entry_points(group=ENTRY_POINTS).names)]))

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __contains__(self, name: object) -> bool:
        return name in self.known or name in entry_points(group=ENTRY_POINTS).names

    def __getitem__(self, name: str) -> Any:
        if not (points := list(entry_points(group=ENTRY_POINTS, name=name))):
            return self.known[name]
        if len(points) > 1 or name in PACKAGED_ALGORITHMS or name in rl_zoo3.ALGOS:
            raise UsageError(
                f"The name {name!r} is taken twice. Rename the entry point to {points[0].value}."
            )
        try:
            found = points[0].load()
        except (ImportError, AttributeError) as error:
            raise UsageError(f"Cannot load the algorithm {name!r} from {points[0].value}: {error}") from error
        if not (isinstance(found, type) and issubclass(found, tuple(PACKAGED_ALGORITHMS.values()))):
            raise UsageError(f"{points[0].value} must be a subclass of one of rl_plugins.sb3's algorithms.")
        return found


ALGORITHMS = _Algorithms(PACKAGED_ALGORITHMS)
ALL_ALGORITHMS = _Algorithms(rl_zoo3.ALGOS | PACKAGED_ALGORITHMS)


def base_name(algo: str) -> str:
    """The algorithm whose packaged settings and search space ``algo`` takes: itself, or a variant's base."""
    if algo in ALL_ALGORITHMS.known:
        return algo
    names = {kind: name for name, kind in PACKAGED_ALGORITHMS.items()}
    return next(names[base] for base in ALGORITHMS[algo].__mro__ if base in names)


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
    "option_dqn": {**_REPLAY, "exploration_final_eps": [0.1, 0.3, 0.5]},
    "pearl": {
        **_COMMON,
        "kl_coef": (1e-5, 0.1),
        "latent_dim": [3, 5, 8, 12],
        "context_size": [20, 40, 80],
        "tau": (0.002, 0.05),
    },
    "varibad": {**_COMMON, "latent_dim": [4, 8, 16], "trial_episodes": [1, 2, 3], "tau": (0.002, 0.05)},
    "xqc": {**_COMMON, "n_steps": [1, 2, 3, 5], "tau": (0.003, 0.05), "policy_delay": [1, 2, 3]},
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
