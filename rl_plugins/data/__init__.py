"""Samplers and transforms for TorchRL's replay buffers, and buffers by task and by trial on its storage."""

from rl_plugins.data.cost_margins import CostMargins
from rl_plugins.data.finite import RequireFinite
from rl_plugins.data.info_readers import ActionMaskReader, CostReader, RewardObservedReader
from rl_plugins.data.reward_bounds import GPRewardBounds
from rl_plugins.data.samplers import BalancedSampler, PrioritizedSampler
from rl_plugins.data.task_replay import TaskReplayBuffer
from rl_plugins.data.transforms import BootstrapMask, NStep
from rl_plugins.data.trial_replay import TrialReplayBuffer

__all__ = [
    "ActionMaskReader",
    "BalancedSampler",
    "BootstrapMask",
    "CostMargins",
    "CostReader",
    "GPRewardBounds",
    "NStep",
    "PrioritizedSampler",
    "RequireFinite",
    "RewardObservedReader",
    "TaskReplayBuffer",
    "TrialReplayBuffer",
]
