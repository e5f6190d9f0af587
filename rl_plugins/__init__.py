"""Reinforcement-learning algorithms for TorchRL and Stable-Baselines3.

Importing this package registers its Gymnasium environments and does not import torch.
"""

from rl_plugins import envs

__version__ = "0.1.0"
__all__ = ["__version__", "envs"]
