"""The entries of stored transitions: their names, shapes and dtypes."""

from collections.abc import Iterable
from typing import Any

import torch
from tensordict import TensorDictBase

OUTCOMES = ("reward", "done", "terminated", "truncated")
DISCOUNT_KEY = "n_step_discount"
LENGTH_KEY = "steps_to_next_obs"
OBSERVED_KEY = "reward_observed"
FILLED_KEY = "gp_observed"  # written by the transform that fills in the rewards that were not observed
RESERVED = (*OUTCOMES, "action", "is_init", "collector", "next", "priority_weight", DISCOUNT_KEY, LENGTH_KEY)


def is_n_step(data: TensorDictBase) -> bool:
    return any(data.get(key, None) is not None for key in (DISCOUNT_KEY, LENGTH_KEY))


def require_free_names(names: Iterable[str], taken: Iterable[str] = ()) -> None:
    """Raise if a part of an observation or an info would overwrite another entry of a transition."""
    if clashes := sorted({*RESERVED, *taken}.intersection(names)):
        raise ValueError(
            f"A transition already has entries named {clashes}. Rename that part of the observation or info."
        )


def require_same_entries(stored: TensorDictBase, given: TensorDictBase) -> None:
    """Raise unless the two, each with one batch dimension, have the same keys, shapes and dtypes."""
    if difference := sorted(_layout(stored) ^ _layout(given), key=str):
        raise ValueError(f"These transitions and the stored ones differ in {difference}.")


def _layout(transitions: TensorDictBase) -> set[tuple[Any, tuple[tuple[int, ...], torch.dtype]]]:
    return {(key, (tuple(leaf.shape[1:]), leaf.dtype)) for key, leaf in transitions.items(True, True)}
