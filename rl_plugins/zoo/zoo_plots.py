"""RL Zoo's three plotting scripts, which take their flags from ``sys.argv``."""

import argparse
import os
import sys
from pathlib import Path

import gymnasium
from rl_zoo3 import plots

from rl_plugins.zoo.errors import UsageError


def run(command: str, flags: list[str]) -> None:
    # The plots look for the id in the names of folders, which have a dash for its slash.
    flags = [x.replace("/", "-") if x in gymnasium.registry else x for x in flags]
    argv, directory = sys.argv, Path.cwd()
    try:
        if command == "plot_train":
            flags = _enter_log_folder(flags)
        sys.argv = [f"rl-plugins {command}", *flags]
        getattr(plots, command)()
    except FileNotFoundError as error:
        raise UsageError(f"{error.filename} does not exist. Train first, or check the flags.") from error
    except ValueError as error:
        if command != "plot_from_file" or not str(error).startswith("min()"):
            raise
        raise UsageError(
            "plot_from_file needs two evaluated runs or more of each algorithm. "
            "rl_plugins.plot.learning_curves can draw a single one."
        ) from error
    finally:
        sys.argv = argv
        os.chdir(directory)


def _enter_log_folder(flags: list[str]) -> list[str]:
    """SB3 reads a folder's path as a pattern, and finds no episodes if that has brackets."""
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("-f", "--exp-folder", default="logs")
    if "--help" not in flags:
        os.chdir(parser.parse_known_args(flags)[0].exp_folder)
    return [*flags, "--exp-folder", "."]
