"""The command's entry point. It imports RL Zoo, and so torch, only when there is work to do."""

import argparse
import importlib.util
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rl_plugins import __version__
from rl_plugins.zoo.errors import UsageError

COMMANDS = ("train", "report", "enjoy", "video", "export", "plot_train", "all_plots", "plot_from_file")
HELP = """\
usage: rl-plugins COMMAND [flags]

Trains and runs the algorithms of rl_plugins, with RL Zoo's flags and settings files.

algorithms:
  option_critic  proximal_option_critic  option_dqn  pearl  varibad  bootstrapped_dqn  gp_bounded_dqn  xqc
  dqn  sac  ppo  a2c
  and any that a package adds by an entry point in the group rl_plugins.algorithms

train: train, resume or tune
  --algo NAME --env ID         such as: --algo option_critic --env CartPole-v1
  --n-timesteps N --seed N
  --seeds N ... --jobs N       several runs side by side; run it again to go on where they stopped
  --ray [ADDRESS]              the same, on a Ray cluster
  --log-folder FOLDER          where runs go (logs)
  --hyperparams KEY:VALUE ...  change settings, such as: n_options:8 compile:True
                               or: constraints:"[Limit('cost', 0), Budget('energy', 25)]"
  --cost-keys KEY ...          entries of info to record for the report, beside "cost"
  --conf-file FILE             a settings file in place of the packaged one
  --gym-packages MODULE ...    modules that register your environments
  --tensorboard-log FOLDER
  --trained-agent FILE.zip     a new run from this model; see also --save-replay-buffer
  --optimize-hyperparameters   search with Optuna; see also --n-trials and --storage

report: a table, curves and pictures of all runs in a folder
  FOLDER --output FOLDER --formats png pdf svg
  --constraints "[Limit('cost', 5)]"   count every run's violations under these

enjoy: run a trained agent
  --algo NAME --env ID --folder FOLDER --n-timesteps N --load-best --no-render

video: film a trained agent
  --algo NAME --env ID --folder FOLDER --n-timesteps N --output FILE.mp4|.gif

export: write a trained policy for use without this package
  --algo NAME --env ID --folder FOLDER --output FILE.pt2|.onnx

plot_train: plot the returns of training episodes
  --algo NAME --env ID ... --exp-folder FOLDER

all_plots: plot and tabulate evaluations over seeds
  --algos NAME ... --env ID ... --exp-folders FOLDER ... --output FILE

plot_from_file: plot what all_plots wrote
  --input FILE --output FILE

These are the common flags. For all of them: rl-plugins COMMAND --help-all
"""


def main(arguments: Sequence[str] | None = None) -> None:
    """Run ``rl-plugins`` with ``arguments``, by default those of the command line."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if not arguments or {"-h", "--help"} & set(arguments):
        print(HELP, end="")
        return
    parser = argparse.ArgumentParser("rl-plugins", add_help=False)
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument("command", choices=COMMANDS)
    command = parser.parse_args(arguments[:1]).command
    if importlib.util.find_spec("rl_zoo3") is None:
        sys.exit("rl-plugins: RL Zoo is missing. In a clone of this project, run: pip install '.[zoo]'")

    try:
        with _importing_from_here():
            _run(command, ["--help" if flag == "--help-all" else flag for flag in arguments[1:]])
    except UsageError as error:
        sys.exit(f"rl-plugins: {error}")


@contextmanager
def _importing_from_here() -> Iterator[None]:
    """As with ``python -m``, modules in the working directory can be imported."""
    sys.path.append(directory := str(Path.cwd()))
    try:
        yield
    finally:
        del sys.path[-1 - sys.path[::-1].index(directory)]


def _run(command: str, flags: list[str]) -> None:
    if command == "train":
        from rl_plugins.zoo import experiment

        experiment.run(flags)
    elif command == "report":
        from rl_plugins.zoo import report

        report.run(flags)
    elif command in ("enjoy", "video", "export"):
        from rl_plugins.zoo import trained

        getattr(trained, command)(flags)
    else:
        from rl_plugins.zoo import zoo_plots

        zoo_plots.run(command, flags)
