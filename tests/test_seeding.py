"""The suite itself draws nothing from the system."""

import random

import gymnasium as gym
import numpy as np
import torch

from tests.seeding import pytest_runtest_setup


def draws():
    environments = [gym.make("CartPole-v1").reset()[0][0] for _ in range(2)]
    others = [gym.spaces.Box(0, 1).sample()[0], np.random.default_rng().random(), np.random.rand()]
    return [*environments, *others, random.random(), torch.rand(1)]


def test_every_source_repeats_and_unseeded_environments_still_differ(request):
    first = draws()
    pytest_runtest_setup(request.node)
    assert draws() == first and first[0] != first[1]
