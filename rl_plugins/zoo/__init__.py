"""The ``rl-plugins`` command: RL Zoo with this package's algorithms. It needs the ``zoo`` extra."""

from rl_plugins.zoo.cli import main

__all__ = ["main"]
