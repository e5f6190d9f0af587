"""Samplers and transforms for TorchRL's replay buffers."""

from rl_plugins.data.reward_bounds import GPRewardBounds
from rl_plugins.data.samplers import PrioritizedSampler
from rl_plugins.data.transforms import BootstrapMask, NStep

__all__ = ["BootstrapMask", "GPRewardBounds", "NStep", "PrioritizedSampler"]
