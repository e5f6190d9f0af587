"""Pictures, from arrays. Each call returns its Matplotlib figure. Needs the ``plot`` extra."""

from rl_plugins.plot.bounds import q_bounds as q_bounds
from rl_plugins.plot.curves import adaptation_curve as adaptation_curve
from rl_plugins.plot.curves import learning_curves as learning_curves
from rl_plugins.plot.options import option_maps as option_maps
from rl_plugins.plot.options import option_timeline as option_timeline
from rl_plugins.plot.paths import adaptation_paths as adaptation_paths

__all__ = sorted(name for name, value in globals().items() if callable(value))
