"""Acting by a Gaussian that a tanh squashes into [-1, 1]."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rl_plugins.modules.agents.protocol import Agent, Decision, Mask, State


@dataclass(unsafe_hash=True)
class TanhGaussianAgent(Agent):
    """SAC's agent. ``network`` gives the mean and σ."""

    network: Callable[[Any], tuple[Tensor, Tensor]]

    def act(
        self, observation: Any, state: State, is_first: Tensor, deterministic: bool = False, mask: Mask = None
    ) -> Decision:
        mean, std = self.network(observation)
        return Decision((mean if deterministic else mean + std * torch.randn_like(mean)).tanh(), state, {})
