"""Samplers and transforms for TorchRL's replay buffers, and a buffer by task on its storage."""

from rl_plugins.data.finite import RequireFinite as RequireFinite
from rl_plugins.data.reward_bounds import GPRewardBounds as GPRewardBounds
from rl_plugins.data.samplers import PrioritizedSampler as PrioritizedSampler
from rl_plugins.data.task_replay import TaskReplayBuffer as TaskReplayBuffer
from rl_plugins.data.transforms import BootstrapMask as BootstrapMask
from rl_plugins.data.transforms import NStep as NStep

__all__ = sorted(name for name, value in globals().items() if callable(value))
