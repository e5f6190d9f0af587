"""What a host tells a recipe about the run, and what a recipe asks of the host's data."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from gymnasium import spaces


@dataclass
class Problem:
    """The environment, as the networks see it.

    Attributes:
        observation_space: an array space, or a flat Dict of them. Indices start at 0.
        action_space: its indices start at 0 too.
        n_envs: how many environments step together.
        has_masks: whether the environment gives action masks beside its observation.
        device: where the networks are.
    """

    observation_space: spaces.Space
    action_space: Any
    n_envs: int
    has_masks: bool
    device: torch.device


@dataclass
class Progress:
    """How far training has come. The host advances it, and the recipe counts its own updates in it.

    Attributes:
        steps: the transitions so far, in all environments together.
        vector_steps: how often the environments have stepped together, in every run of this model.
        updates: the gradient updates so far.
        remaining: the share of training that remains, from 1 to 0. Schedules read it.
        epsilon: the present value of the recipe's ``exploration_schedule``.
    """

    steps: int = 0
    vector_steps: int = 0
    updates: int = 0
    remaining: float = 1.0
    epsilon: float = 0.0


class Needs(NamedTuple):
    """What a recipe reads of a step, so that the host keeps it and checks it.

    Attributes:
        padding: a part of the observation that may hold anything in the rows that another part marks false.
        reads_terminal: whether the observation at which an episode terminated is an input.
        fills_rewards: whether a reward that is marked as not observed may hold anything. With False, such a
            reward is refused; with None, the mark is not read.
        keeps_finals: whether final observations are needed exactly as they were before any normalization.
        info_keys: entries of each step's info, which TorchRL has under ``next``.
    """

    padding: tuple[str | None, str | None] = (None, None)
    reads_terminal: bool = False
    fills_rewards: bool | None = None
    keeps_finals: bool = False
    info_keys: tuple[str, ...] = ()
