"""Making one of SB3's replay buffers a model's own, resuming into it and sampling any other."""

import warnings
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.preprocessing import get_action_dim, get_obs_shape
from stable_baselines3.her import HerReplayBuffer
from torch import Tensor

from rl_plugins._util.batch import FlatBatch
from rl_plugins.data.transitions import Sampling, Transitions, transition_batch
from rl_plugins.objectives.base.multi_step import is_discount_of
from rl_plugins.sb3.common.buffers.replay_buffers import IndexedReplayBuffer, as_indexed
from rl_plugins.sb3.common.buffers.sizes import stores_plain_arrays
from rl_plugins.sb3.common.io.files import check_format, name_of

_LONGEST_WINDOW = 100  # for a custom buffer that has no n_steps attribute


class OwnBuffer:
    """A buffer of another class, such as ``HerReplayBuffer``, as a recipe samples it."""

    priorities = None

    def __init__(self, buffer: Any, model: OffPolicyAlgorithm) -> None:
        self.buffer, self.normalizer, self.gamma = buffer, model.get_vec_normalize_env(), model.gamma
        self.observation_space, self.action_space = model.observation_space, model.action_space
        self.device = model.device

    def draw(self, batch_size: int, beta: float) -> Any:
        return self.buffer.sample(batch_size, env=self.normalizer)

    def batch_at(self, drawn: Any) -> FlatBatch:
        _check_discounts(self.buffer, discounts := getattr(drawn, "discounts", None), self.gamma)
        steps = (
            drawn.observations,
            drawn.actions,
            drawn.next_observations,
            drawn.dones.bool(),
            drawn.rewards,
        )
        return transition_batch(self, *steps, discounts)

    def update_priorities(self, drawn: Any, errors: Any) -> None:
        """It has none."""

    def stored_rewards(self) -> np.ndarray:
        return self.buffer._normalize_reward(self.buffer.rewards[: self.buffer.size()], self.normalizer)


def adopted(model: OffPolicyAlgorithm, buffer: Any, sampling: Sampling, needs_columns: bool) -> Any:
    """``buffer`` with the model's window and way of sampling: one of ours, if it can be."""
    n_steps = model.n_steps
    if isinstance(buffer, NStepReplayBuffer) and n_steps == 1 and model.replay_buffer_class:
        n_steps = buffer.n_steps
    if type(buffer) in (ReplayBuffer, DictReplayBuffer, NStepReplayBuffer):
        if model.replay_buffer_class and n_steps != getattr(buffer, "n_steps", 1):
            warnings.warn(
                f"`n_steps={model.n_steps}` is used, though SB3 ignores it given a replay_buffer_class.",
                stacklevel=2,
            )
        buffer = as_indexed(buffer, n_steps)
    if isinstance(buffer, IndexedReplayBuffer):
        buffer.configure(sampling._replace(n_steps=n_steps))
    elif sampling.priorities or sampling.balanced or needs_columns:
        raise TypeError(
            f"A {type(buffer).__name__} cannot give {type(model).__name__} priorities, balance or columns of "
            "its own, such as a Budget's costs. Do without those, or leave replay_buffer_class unset."
        )
    elif model.n_steps not in (1, getattr(buffer, "n_steps", 1)):
        warnings.warn(
            f"`n_steps={model.n_steps}` is ignored because a custom `replay_buffer_class` "
            f"(`{type(buffer).__name__}`) was passed. Set any window in replay_buffer_kwargs.",
            stacklevel=2,
        )
    if isinstance(buffer, NStepReplayBuffer):  # it sums rewards when it is sampled, by default with 0.99
        buffer.gamma = model.gamma
    return buffer


def keep_action_masks(buffer: Any, size: int) -> None:
    if not isinstance(buffer, IndexedReplayBuffer):
        raise TypeError(
            f"A {type(buffer).__name__} cannot keep the environment's action masks, which the targets need. "
            "Put the mask in the observation and pass action_mask_key, or pass use_masking=False."
        )
    buffer.keep_action_masks(size)


def require_same_gamma(gamma: float, buffer_kwargs: dict[str, Any] | None) -> None:
    """Raise if a constructor was given one discount for the model, and another for its n-step buffer."""
    given = buffer_kwargs or {}
    if "n_steps" in given and given.get("gamma", gamma) != gamma:
        raise ValueError(
            f"replay_buffer_kwargs has gamma={given['gamma']}, but the model has gamma={gamma}. An n-step "
            "return needs one discount: give both the same."
        )


def check_fits(model: OffPolicyAlgorithm, buffer: ReplayBuffer, file: Any) -> None:
    """Raise unless the model can train on a buffer that was read from ``file``."""
    check_format(file, getattr(buffer, "format_version", 1))
    if _layout(buffer) != _layout(model):
        raise ValueError(
            f"{name_of(file)} holds transitions of {buffer.observation_space} and {buffer.action_space}, "
            f"but this model is for {model.observation_space} and {model.action_space}."
        )


def _layout(owner: Any) -> tuple[Any, ...]:
    actions = owner.action_space
    return get_obs_shape(owner.observation_space), get_action_dim(actions), hasattr(actions, "n")


def ends_at(buffer: ReplayBuffer, now: Any, n_envs: int) -> bool:
    """Whether environments that show ``now`` are where the buffer's newest transitions left them."""
    if not buffer.size():
        return True
    if now is None or buffer.n_envs != n_envs or not stores_plain_arrays(type(buffer)):
        return False
    shared = buffer.optimize_memory_usage
    store, row = (buffer.observations, buffer.pos) if shared else (buffer.next_observations, buffer.pos - 1)
    pairs = [(store[key], part) for key, part in now.items()] if isinstance(now, dict) else [(store, now)]
    going_on = buffer.dones[buffer.pos - 1] == 0
    return all(
        np.array_equal(stored[row][going_on].ravel(), part[going_on].astype(stored.dtype).ravel())
        for stored, part in pairs
    )


def cut_trajectories(buffer: Any) -> None:
    """The environments are about to be reset: let nothing that is sampled run across that."""
    if not buffer.size():
        return
    newest = buffer.pos - 1
    if isinstance(buffer, HerReplayBuffer):
        buffer.truncate_last_trajectory()
    elif buffer.optimize_memory_usage:  # the reset overwrites the newest next observation
        buffer.dones[newest] = True
    elif getattr(buffer, "n_steps", 1) > 1:
        Transitions.cut_windows(buffer)


def _check_discounts(buffer: Any, discounts: Tensor | None, gamma: float) -> None:
    """Raise unless a custom buffer's sample is discounted by whole powers of the model's ``gamma``."""
    name = type(buffer).__name__
    if discounts is None:
        if (n_steps := getattr(buffer, "n_steps", 1)) > 1:
            raise ValueError(f"{name} has n_steps={n_steps}, so its samples need `discounts`, which is γⁿ.")
        return
    lengths = torch.arange(1, getattr(buffer, "n_steps", _LONGEST_WINDOW) + 1, device=discounts.device)
    found = discounts.reshape(-1, 1)
    if not (is_discount_of(found, lengths, gamma) | (found == 0)).any(-1).all():
        raise ValueError(
            f"{name}'s discounts are not powers of the model's gamma={gamma}. Give both the same gamma."
        )
