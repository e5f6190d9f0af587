"""The flags of ``train`` and ``enjoy``. They are RL Zoo's, whose scripts keep their parsers to themselves."""

import argparse
import difflib
import importlib
import re
from typing import Any

import gymnasium
import rl_zoo3.import_envs  # noqa: F401  (registers environments)
from rl_zoo3.utils import StoreDict

from rl_plugins.zoo.algorithms import ALL_ALGORITHMS
from rl_plugins.zoo.errors import UsageError

_CONSTANTS = {"true": "True", "false": "False", "none": "None", "null": "None"}


class _Pairs(StoreDict):
    """RL Zoo's ``KEY:VALUE`` flags, whose values are Python. Here one word, as in ``act:safe``, is text."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        # RL Zoo would drop an earlier use of the flag.
        pairs = dict(getattr(namespace, self.dest) or {})
        for pair in values:
            key, _, value = pair.partition(":")
            if not value:
                raise UsageError(f"{option_string} takes KEY:VALUE, with no space; got {pair!r}.")
            is_read_later = (self.dest, key) == ("hyperparams", "constraints")  # RL Zoo knows no Limit
            if is_read_later or re.fullmatch(r"[A-Za-z]\w*|lin_\S+", value):
                value = _CONSTANTS.get(value.lower(), repr(value))
            try:
                super().__call__(parser, namespace, [f"{key}:{value}"], option_string)
            except (NameError, SyntaxError) as error:
                raise UsageError(
                    f"In {option_string}, the value of {pair!r} is not Python: {error}"
                ) from error
            pairs |= getattr(namespace, self.dest)
        setattr(namespace, self.dest, pairs)


_PAIRS: dict[str, Any] = {"nargs": "+", "action": _Pairs, "metavar": "KEY:VALUE"}
_SWITCH: dict[str, Any] = {"action": "store_true"}


def _truth(text: str) -> bool:
    return text.lower() not in ("", "0", "false", "no")


def _shared_parser(command: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"rl-plugins {command}")
    add = parser.add_argument
    add("--gym-packages", nargs="+", default=[], help="modules that register your environments")
    add("--env-kwargs", **_PAIRS, help="arguments of the environment")
    add("--device", default="auto", help="such as cpu or cuda")
    add("--num-threads", type=int, default=-1, help="PyTorch's threads")
    add("--verbose", type=int, default=1, help="0 prints the least")
    add("-P", "--progress", **_SWITCH, help="show a progress bar")
    return parser


def train_parser() -> argparse.ArgumentParser:
    parser = _shared_parser("train")
    add = parser.add_argument
    add("--algo", nargs="+", default=["ppo"], choices=ALL_ALGORITHMS)
    add("--env", nargs="+", default=["CartPole-v1"], help="a registered id")
    add("--seed", type=int, default=-1, help="by default, a random one")
    add("-n", "--n-timesteps", type=int, default=-1, help="by default, that of the settings")
    add("-params", "--hyperparams", **_PAIRS, help="change settings")
    add("-conf", "--conf-file", help="a YAML file, Python file or module in place of the packaged settings")
    add("-i", "--trained-agent", default="", help="start from this model's .zip")
    add("--truncate-last-trajectory", type=_truth, default=True, help="in that model's HER buffer")

    add = parser.add_argument_group("several runs").add_argument
    add("--seeds", type=int, nargs="+", help="one run for each; --algo and --env then take several too")
    add("--jobs", type=int, help="how many run at once; by default, one for each core")
    add("--ray", nargs="?", const="auto", metavar="ADDRESS", help="run on this Ray cluster")

    add = parser.add_argument_group("environments and evaluation").add_argument
    add("--vec-env", default="dummy", choices=["dummy", "subproc"])
    add(
        "--eval-freq", type=int, help="steps between evaluations, or -1; 25000, or 1/20 of a run with --seeds"
    )
    add("--eval-episodes", type=int, default=5)
    add("--n-eval-envs", type=int, default=1)
    add("--eval-env-kwargs", **_PAIRS, help="in place of --env-kwargs, for evaluation")

    add = parser.add_argument_group("files and logs").add_argument
    add("-f", "--log-folder", default="logs")
    add("-uuid", "--uuid", **_SWITCH, help="end the name of the run's folder with a random id")
    add("--save-freq", type=int, default=-1, help="also keep the model of every so many steps")
    add("--save-replay-buffer", **_SWITCH, help="keep the buffer beside the final model")
    add("--cost-keys", nargs="+", metavar="KEY", help="entries of info to record for `report`, beside 'cost'")
    add("--log-interval", type=int, default=-1, help="as in learn(); -1 is its default, and -2 never logs")
    add("-tb", "--tensorboard-log", default="", metavar="FOLDER")
    add("--track", **_SWITCH, help="log to Weights & Biases")
    add("--wandb-project-name", default="sb3")
    add("--wandb-entity")
    add("--wandb-group")
    add("-tags", "--wandb-tags", nargs="+", default=[])

    add = parser.add_argument_group("searching with Optuna").add_argument
    add("-optimize", "--optimize-hyperparameters", **_SWITCH, help="search instead of training")
    add("--n-trials", type=int, default=500, help="of this process")
    add("--max-total-trials", type=int, help="of all processes that share the study")
    add("--n-jobs", type=int, default=1, help="how many trials run at once")
    add("--sampler", default="tpe", choices=["random", "tpe", "auto"])
    add("--pruner", default="median", choices=["halving", "median", "none"])
    add("--n-startup-trials", type=int, default=10, help="random trials before the sampler starts")
    add("--n-evaluations", type=int, help="of each trial; by default, one for every 100,000 steps")
    add("--optimization-log-path", help="a folder for each trial's evaluations and best model")
    add("--no-optim-plots", **_SWITCH)
    add("--storage", help="a .log file, or a database's URL")
    add("--study-name")
    add("--trial-id", type=int, help="train with this trial's settings")
    return parser


def enjoy_parser() -> argparse.ArgumentParser:
    parser = _shared_parser("enjoy")
    add = parser.add_argument
    add("--algo", default="ppo", choices=ALL_ALGORITHMS)
    add("--env", default="CartPole-v1", help="a registered id")
    add_run_choice(parser)
    add("-n", "--n-timesteps", type=int, default=1000)
    add("--n-envs", type=int, default=1)
    add("--seed", type=int, default=0)
    add("--no-render", **_SWITCH)
    add("--stochastic", **_SWITCH, help="sample actions")
    add("--deterministic", **_SWITCH, help="do not sample actions, even on Atari and MiniGrid")
    add("--norm-reward", **_SWITCH, help="print returns as the run's VecNormalize scales them")
    add("--reward-log", default="", metavar="FOLDER", help="write each episode's return there")
    add("--custom-objects", **_SWITCH, help="load no saved schedule; as in RL Zoo, this is always so")
    return parser


def add_run_choice(parser: argparse.ArgumentParser) -> None:
    """The flags that pick a trained model."""
    parser.add_argument("-f", "--folder", default="logs")
    parser.add_argument(
        "--exp-id", type=int, default=0, help="the run's number; by default, the last finished"
    )
    add = parser.add_mutually_exclusive_group().add_argument
    add("--load-best", **_SWITCH, help="the best model, not the final one")
    add("--load-checkpoint", type=int, metavar="STEPS", help="a model that --save-freq kept")
    add("--load-last-checkpoint", **_SWITCH, help="the last of those")


def require_env(env_id: str, packages: list[str]) -> None:
    """Import ``packages``, and raise unless that leaves ``env_id`` registered."""
    for module in packages:
        try:
            importlib.import_module(module)
        except ModuleNotFoundError as error:
            raise UsageError(f"--gym-packages cannot import {module!r}: {error}") from error
    if env_id not in gymnasium.registry:
        advice = [f" Did you mean {x!r}?" for x in difflib.get_close_matches(env_id, gymnasium.registry, 1)]
        raise UsageError(
            f"No environment is registered as {env_id!r}.{''.join(advice)} "
            "For your own, name the module that registers it with --gym-packages."
        )
