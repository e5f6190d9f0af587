"""The ``rl-plugins`` command: RL Zoo's scripts with this package's algorithms. Needs the ``zoo`` extra."""

from rl_plugins.zoo.cli import main

__all__ = ["main"]
