"""Where a pickled policy may look for a class."""

from rl_plugins.sb3.common.policy import Features  # noqa: F401
