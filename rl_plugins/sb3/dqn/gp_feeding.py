"""Showing a ``GPBoundedDQN``'s GPs its steps, in the environment's own units."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_plugins._observations import count_observations
from rl_plugins._util.tensors import observation_tensors
from rl_plugins.modules import RewardModel
from rl_plugins.sb3.common.normalization import observation_normalizers
from rl_plugins.sb3.common.replay_buffers import IndexedReplayBuffer
from rl_plugins.sb3.common.statistics import Parts, normalization_statistics, unnormalized


def raw_tensors(model: Any, observation: Any, shape: tuple[int, ...]) -> Any:
    space = model.observation_space
    if "policy" in vars(model):
        space = model.policy.layout.space_for(observation, space)
    return observation_tensors(observation, space, shape, "cpu")


def as_raw(model: Any, observation: Any) -> Any:
    """A batch of the policy's tensors, as the environment gave it. Raises if clipping has lost that."""
    shape = (count_observations(observation),)
    tensors = raw_tensors(model, observation, shape)
    source = next(iter(observation_normalizers(model._served_env())), None)  # it keeps its latest raw batch
    if (normalizer := source or model.get_normalizer()) is None:
        if model._normalizes_observations:
            raise ValueError(
                "This model trained on normalized observations: load it with its VecNormalize env."
            )
        return tensors
    statistics = normalization_statistics(normalizer, model.observation_space)
    raw, lost = unnormalized(_parts(tensors), statistics, source)
    if lost:
        raise ValueError(
            f"VecNormalize has clipped this observation at clip_obs={normalizer.clip_obs}, so the GP cannot "
            "know how extreme it is. Call predict() within `with model.masks_from(env):`, which reads the "
            "true one from env; or act through model.export(), which takes raw ones; or raise clip_obs."
        )
    return raw_tensors(model, raw.get(None, raw), shape)


def _parts(observation: Any) -> Parts:
    parts = observation if isinstance(observation, dict) else {None: observation}
    return {key: np.asarray(part) for key, part in parts.items()}


def inputs_at(model: Any, gp: RewardModel, buffer: Any, rows: np.ndarray, envs: np.ndarray) -> Tensor:
    """A GP sees what the environment gave, whatever ``VecNormalize`` makes of it."""
    actions = torch.from_numpy(buffer.actions[rows, envs])
    shape = actions.shape[:-1]
    state = raw_tensors(model, buffer.observations_at(rows, envs, gp.kind == "next_state"), shape)
    return gp.inputs(state, actions, state, shape)


def teach_gps(model: Any, buffer: Any) -> None:
    if not getattr(buffer, "n_unread", 0):
        return
    rows, envs = index = buffer.read_new_steps()
    if len(rows) and model.cost_key is not None:
        inputs = inputs_at(model, model._critic.costs, buffer, *index)
        model._critic.observe(inputs, torch.from_numpy(buffer.costs[index]))
    if (observed := buffer.reward_observed[index]).any():
        rows, envs = rows[observed], envs[observed]
        inputs = inputs_at(model, model.reward_model, buffer, rows, envs)
        model.reward_model.gp.observe(inputs, torch.from_numpy(buffer.rewards[rows, envs]))


def teach_gps_if_due(model: Any, buffer: IndexedReplayBuffer) -> None:
    """Steps that the GP would only keep waiting stay unread, which is much cheaper."""
    gp = model.reward_model.gp
    n_pending = buffer.n_unread * buffer.n_envs + int(gp.n_waiting)
    if model.cost_key is not None or n_pending >= min(gp.update_interval, buffer.buffer_size):
        teach_gps(model, buffer)
