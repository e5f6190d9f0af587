"""A pytest plugin that makes every test, docstring and fixture draw the same numbers on every run."""

import random

import numpy as np
import pytest
import torch

# Stands in for the system's entropy, from which NumPy seeds an unseeded generator, space or environment.
_entropy = random.Random(0)
np.random.bit_generator.randbits = _entropy.getrandbits


def pytest_addoption(parser):
    parser.addoption("--seed", type=int, default=0, help="another seed shows which tests pass by luck")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    for seed in (random.seed, np.random.seed, torch.manual_seed, _entropy.seed):
        seed(item.config.getoption("seed"))


@pytest.fixture(autouse=True)
def seeded(request):
    """Once more, because only the first test of a module builds the fixtures that they all share."""
    pytest_runtest_setup(request.node)
