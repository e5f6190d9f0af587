"""Filling in what older state dicts lack.

A state dict carries no format, and TorchRL's checkpoints load it without passing through this package. So a
module calls its function here as it loads one, and the function goes by the keys. Each edits ``state``.
"""

import warnings
from typing import Any

import torch

from rl_plugins.functional.sparse_gp import triangular_summary

_ADDED_TO_GP = (
    "calibration.",
    "backlog",
    "n_backlog",
    "kernel_factor",
    "is_sparse",
    "is_varied",
    "checksum",
    "variance_map",
)


def upgrade_reward_gp(gp: Any, state: dict[str, Any], prefix: str) -> None:
    """A GP without a backlog also has no calibration, and its variance's factor is not triangular."""
    if (factor := f"{prefix}variance_factor") in state and f"{prefix}backlog" not in state:
        state[factor] = triangular_summary(state[factor])
        for name, value in type(gp)(gp.input_dim, gp.capacity).named_buffers():
            if name.startswith(_ADDED_TO_GP):
                state[prefix + name] = value


def upgrade_scales(scales: Any, state: dict[str, Any], prefix: str) -> None:
    """An ensemble without scales was trained in the environment's units, so they are fixed at 1."""
    if any(name.startswith(prefix) for name in state):
        return
    warnings.warn(
        "These weights were trained with a number as prior_scale, so the network goes on as with "
        "prior_scale=5, in the environment's units. If it was another number, pass that.",
        stacklevel=3,
    )
    shapes = {key: part.centre.shape for key, part in zip(scales.keys, scales.inputs, strict=True)}
    state.update(type(scales)(shapes).state_dict(prefix=prefix))
    state[f"{prefix}is_fixed"] = torch.tensor(True)


def upgrade_image_features(_features: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Weights without the flag were trained on pixels divided by 255."""
    state.setdefault(f"{prefix}uses_log_scale", torch.tensor(False))


def upgrade_pearl_policy(policy: Any, state: dict[str, Any], prefix: str) -> None:
    """A policy without the rewards' moments never read them."""
    for name, value in policy.state_dict(prefix=prefix).items():
        if "reward_moments." in name:
            state.setdefault(name, value)


def upgrade_trial_primer(state: dict[str, Any], prefix: str) -> None:
    """A collector's state may not say where its environments stand in their tasks."""
    state.setdefault(f"{prefix}_extra_state", {})
