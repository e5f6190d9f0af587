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


def _fix_at_one(scale: Any, state: dict[str, Any], prefix: str) -> None:
    """Weights without this scale were trained in the environment's units, and go on in those."""
    state.update(scale.state_dict(prefix=prefix) | {f"{prefix}is_fixed": torch.tensor(True)})


def upgrade_column_scale(scale: Any, state: dict[str, Any], prefix: str) -> None:
    """An ensemble's older scale kept each column's range, one limit, and no variance."""
    if f"{prefix}centre" not in state:
        _fix_at_one(type(scale)(scale.centre.shape), state, prefix)
    elif f"{prefix}low" in state:
        low, high, mean_square = (state.pop(prefix + name) for name in ("low", "high", "mean_square"))
        added = type(scale)(scale.centre.shape).state_dict()
        if state[f"{prefix}count"]:
            reach = torch.maximum(high - state[f"{prefix}centre"], state[f"{prefix}centre"] - low)
            added.update(lowest=low, highest=high, variance=mean_square * reach.square())
        added["limit"] = state[f"{prefix}limit"]
        for name in ("lowest", "highest", "variance", "limit", "is_fixed"):
            state[prefix + name] = added[name].expand_as(getattr(scale, name))


def upgrade_reward_scale(scale: Any, state: dict[str, Any], prefix: str) -> None:
    if f"{prefix}centre" not in state:
        _fix_at_one(type(scale)(), state, prefix)
