"""Filling in what older state dicts lack.

A state dict carries no format, and TorchRL's checkpoints load it without passing through this package. So a
module calls its function here as it loads one, and the function goes by the keys. Each edits ``state``.
"""

import warnings
from typing import Any

import numpy as np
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


def keep_what_a_partial_load_lacks(holder: Any, state: dict[str, Any], prefix: str) -> None:
    """The functions below take missing keys for an older file. If weights lack too, only a part is loaded."""

    def lacks(name: str) -> bool:
        return not any(key.startswith(name[: name.rfind(".") + 1]) for key in state)

    path = prefix.removesuffix(".")
    weights = [name for name, _ in holder.named_parameters(path) if name not in state]
    if all("predictor." in name for name in weights):  # an older file lacks these
        return
    buffers = {name for name, _ in holder.named_buffers(path, remove_duplicate=False)}
    present = holder.state_dict(prefix=prefix)
    kept = [name for name in present if (name in buffers or "predictor." in name) and lacks(name)]
    state.update({name: present[name] for name in kept if not name.endswith(".is_tanh")})


def upgrade_reward_gp(gp: Any, state: dict[str, Any], prefix: str) -> None:
    """A GP without a backlog also has no calibration, and its variance's factor is not triangular."""
    if (factor := f"{prefix}variance_factor") in state and f"{prefix}backlog" not in state:
        state[factor] = triangular_summary(state[factor])
        for name, value in type(gp)(gp.input_dim, gp.capacity).named_buffers():
            if name.startswith(_ADDED_TO_GP):
                state[prefix + name] = value


def _add_prior_share(state: dict[str, Any], prefix: str) -> None:
    """Priors without one are 1 / √horizon of the returns. Another share would change every value."""
    state.setdefault(f"{prefix}prior_share", (1 - state[f"{prefix}means"][..., 1]).clamp_min(1e-3).sqrt())


def upgrade_scales(scales: Any, state: dict[str, Any], prefix: str) -> None:
    """An ensemble without scales was trained in the environment's units, so they are fixed at 1."""
    if any(name.startswith(prefix) for name in state):
        _add_prior_share(state, prefix)
        return
    warnings.warn(
        "These weights were trained with a number as prior_scale, so the network goes on as with "
        "prior_scale=5, in the environment's units. If it was another number, pass that.",
        stacklevel=3,
    )
    state.update(type(scales)({}).state_dict(prefix=prefix))  # the scales of its inputs fix themselves
    state[f"{prefix}is_fixed"] = torch.tensor(True)


def upgrade_pickled_scales(state: dict[str, Any], kind: Any) -> dict[str, Any]:
    """Those in an older option name the parts themselves, beside a plain list of the parts' scales."""
    _add_prior_share(state["_buffers"], "")
    if "keys" in state:
        inputs = kind({}, state.pop("padding")).extend(state["_modules"]["inputs"])
        inputs.keys, state["_modules"]["inputs"] = tuple(state.pop("keys")), inputs
    return state


def upgrade_image_features(_features: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Weights without the flag were trained on pixels divided by 255."""
    state.setdefault(f"{prefix}uses_log_scale", torch.tensor(False))


def upgrade_option_critic(holder: Any, state: dict[str, Any], prefix: str) -> None:
    """A critic without the flags was trained with tanh."""
    for name, _ in holder.named_buffers(prefix.removesuffix("."), remove_duplicate=False):
        if name.endswith(".is_tanh") and f"{name.rsplit('.', 2)[0]}.0.weight" in state:
            state.setdefault(name, torch.tensor(True))


def upgrade_pearl_policy(policy: Any, state: dict[str, Any], prefix: str) -> None:
    """An encoder without the rewards' moments never read them."""
    for name, value in policy.state_dict(prefix=prefix).items():
        if ".reward_moments." in name.removeprefix(prefix):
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
            share = (reach > 0).float().mean().clamp_min(1 / reach.numel())  # of the columns that have moved
            added.update(lowest=low, highest=high, variance=mean_square * reach.square() / share)
        added["limit"] = state[f"{prefix}limit"]
        for name in ("lowest", "highest", "variance", "limit", "is_fixed"):
            state[prefix + name] = added[name].expand_as(getattr(scale, name))


def upgrade_reward_scale(scale: Any, state: dict[str, Any], prefix: str) -> None:
    if f"{prefix}centre" not in state:
        _fix_at_one(type(scale)(), state, prefix)


def upgrade_action_scale(scale: Any, state: dict[str, Any], prefix: str) -> None:
    """Weights without this scale read and give actions in the environment's units."""
    state.setdefault(f"{prefix}centre", torch.zeros_like(scale.centre))
    state.setdefault(f"{prefix}radius", torch.ones_like(scale.radius))


def upgrade_loss(loss: Any, state: dict[str, Any], prefix: str) -> None:
    """The same for a loss, which keeps its networks' buffers apart from their modules."""
    keep_what_a_partial_load_lacks(loss, state, prefix)
    upgrade_option_critic(loss, state, prefix)
    for name, radius in loss.named_buffers(prefix.removesuffix("."), remove_duplicate=False):
        if name.endswith(".radius") and name not in state:
            state[name], state[f"{name.removesuffix('radius')}centre"] = torch.ones_like(radius), 0 * radius
        elif name.endswith(".prior_share") and f"{(owner := name.removesuffix('prior_share'))}means" in state:
            _add_prior_share(state, owner)


def _from_moments(scale: Any, count: Any, mean: Any, variance: Any) -> dict[str, Any]:
    """The state of a scale that has seen readings with these moments, and none beyond two deviations."""
    state = scale.state_dict()
    if count:
        found = {"count": count, "centre": mean, "variance": variance}
        found |= {"lowest": mean - 2 * variance.sqrt(), "highest": mean + 2 * variance.sqrt()}
        state |= {name: value.to(state[name]).expand_as(state[name]) for name, value in found.items()}
    return state


def upgrade_task_policy(policy: Any, state: dict[str, Any], prefix: str) -> None:
    """The critic's rewards had moments of their own, over about the last thousand batches."""
    if f"{prefix}reward_moments.running_mean" not in state:
        return
    names = ("num_batches_tracked", "running_mean", "running_var")
    n_batches, mean, variance = (state.pop(f"{prefix}reward_moments.{name}").squeeze() for name in names)
    own = _from_moments(type(policy.reward_units)(), n_batches.clamp(max=1000) * 256, mean, variance)
    if n_batches and (rms := (variance + mean.square()).sqrt()):
        own.update(rms=rms, mean_size=rms)
    state.update({f"{prefix}reward_units.{name}": value for name, value in own.items()})


def upgrade_step_predictor(predictor: Any, state: dict[str, Any], prefix: str) -> None:
    """Weights without one get an untrained one, which notices no change."""
    if not any(name.startswith(f"{prefix}network.") for name in state):
        state.update(predictor.state_dict(prefix=prefix))
        state[f"{prefix}reward_moments.num_batches_tracked"] = torch.zeros(())


def upgrade_task_optimizer(optimizer: Any, state: dict[str, Any]) -> dict[str, Any]:
    """The state of theirs lacks the last group, which is the predictor's."""
    *older, last = optimizer.state_dict()["param_groups"]
    if len(groups := state["param_groups"]) != len(older):
        return state
    return state | {"param_groups": [*groups, groups[0] | {name: last[name] for name in ("name", "params")}]}


def upgrade_task_state(agent: Any, state: Any) -> tuple[Any, ...]:
    """A belief that they saved is the encoder's alone, with no rival and no surprise."""
    belief, *others = state
    if np.shape(belief)[-1:] == (size := agent.encoder.belief_size,):
        belief = np.pad(belief, [(0, 0)] * (np.ndim(belief) - 1) + [(0, agent.beliefs.belief_size - size)])
    return belief, *others


def upgrade_safety_critic(kind: Any, state: dict[str, Any], prefix: str) -> None:
    """The head's inputs were standardized by moments of the critic's own, and clipped at 10."""
    if f"{prefix}input_mean" not in state:
        return
    mean, variance = state.pop(f"{prefix}input_mean"), state.pop(f"{prefix}input_variance")
    own, std = _from_moments(kind(mean.shape), state[f"{prefix}n_observed"], mean, variance), variance.sqrt()
    own.update(gain=1 / torch.where(std > 1e-6 * mean.abs(), std, 1), limit=torch.full_like(mean, 10))
    state.update({f"{prefix}scale.{name}": value for name, value in own.items()})
    state[f"{prefix}input_sum"] = mean * state[f"{prefix}n_observed"]


def upgrade_pickled_critic(kind: Any, state: dict[str, Any]) -> dict[str, Any]:
    """The same, for the shield in an older option."""
    if "input_mean" in (buffers := state["_buffers"]):
        scale = state["_modules"]["scale"] = kind(buffers["input_mean"].shape)
        upgrade_safety_critic(kind, buffers, "")
        scale.load_state_dict({name: buffers.pop(f"scale.{name}") for name in scale.state_dict()})
    return state


def upgraded_violation_log(saved: dict[str, Any]) -> dict[str, Any]:
    """An older one has an empty list, for what ``GPBoundedDQN`` counts."""
    return {name: value for name, value in saved.items() if name != "safe_set_sizes"}


def without_part(state: dict[str, Any], name: str) -> dict[str, Any]:
    """A pickled module's ``state``. One from before it had the submodule ``name`` has None there."""
    return state if name in state["_modules"] else {name: None} | state
