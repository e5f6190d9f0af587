"""A model's exported policy."""

import os
import pickle
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.save_util import recursive_getattr
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor, nn

from rl_plugins._util.library_code import is_library_code
from rl_plugins._util.pickles import portable_pickle
from rl_plugins._util.spaces import mask_size
from rl_plugins.modules import ActionShield, Agent, Alarm
from rl_plugins.modules.units import forget_readings
from rl_plugins.recipes.export import EXAMPLE_BATCH, ExportedPolicy, repeated, training_networks
from rl_plugins.sb3.common.acting import LAST_PASS, forget_last_pass
from rl_plugins.sb3.common.env.normalization import observation_normalizers
from rl_plugins.sb3.common.env.spaces import parts_of
from rl_plugins.sb3.common.io.export_checks import check_custom_features, checked_observation
from rl_plugins.sb3.common.io.saved_statistics import normalizes_observations, same_observation_statistics
from rl_plugins.sb3.common.io.statistics import normalization_statistics, normalized
from rl_plugins.sb3.common.io.tensor_spaces import agent_action, env_action, model_observation

# What a model keeps of its run. Some of it names folders, holds data, or needs the user's modules to open.
_RUN_ATTRIBUTES = (
    *("env", "_vec_normalize_env", "_logger", "tensorboard_log", "ep_info_buffer", "ep_success_buffer"),
    *("replay_buffer", "replay_buffer_class", "replay_buffer_kwargs", "train_tasks", "action_noise"),
    *("rollout_buffer", "rollout_buffer_class", "rollout_buffer_kwargs", "policy_kwargs"),
    *("learning_rate", "lr_schedule", "clip_range", "clip_range_vf", "exploration_schedule"),
    *("_last_obs", "_last_original_obs", "_last_state", "log_ent_coef", "ent_coef_tensor"),
    *("batch_norm_stats", "batch_norm_stats_target", "_constraints"),
)


class ExportedModel(ExportedPolicy):
    """It holds the model's conversions of spaces, and any ``VecNormalize`` statistics."""

    def __init__(self, model: Any, normalizer: VecNormalize | None, shield: ActionShield | None) -> None:
        super().__init__()
        self.shield = shield
        self.policy, owned = model.policy, set(model.policy.modules())
        self.others = nn.ModuleList(
            x for x in vars(model).values() if isinstance(x, nn.Module) and x not in owned
        )
        self.env_spaces = model._original_spaces or (model.observation_space, model.action_space)
        self.takes_masks, self._make_agent = model._expects_masks, model._exported_agent
        self.state_names = tuple(self._make_agent(None).state_layout())
        self._statistics = normalization_statistics(normalizer, model.observation_space)
        check_custom_features(self.policy)
        forget_readings(self.requires_grad_(False).eval())

    def _agent(self, raw: Any = None) -> Agent:
        return self._make_agent(raw)

    def _inputs(self, observation: Any, mask: Tensor | None) -> tuple[Any, Any, Tensor | None]:
        policy: Any = self.policy
        raw = model_observation(observation, self.env_spaces[0], policy.observation_space)
        seen = normalized(raw := checked_observation(raw, policy), self._statistics)
        if (own := policy.action_mask(seen) if hasattr(policy, "action_mask") else None) is not None:
            mask = own if mask is None else own & mask
        return raw, seen, mask

    def _agent_alarm(self, seen: Any, raw: Any, mask: Tensor | None, action: Tensor) -> Alarm:
        return self._make_agent.__self__.recipe.agent_alarm(seen, raw, mask, action)

    def _env_action(self, action: Tensor) -> Tensor:
        policy: Any = self.policy
        for part in (policy, *policy.children()):
            forget_last_pass(part)
        return env_action(action, policy, self.env_spaces[1])

    def _agent_observation(self, observation: Any) -> Any:
        raw = model_observation(observation, self.env_spaces[0], self.policy.observation_space)
        return normalized(raw, self._statistics)

    def _agent_action(self, action: Tensor) -> Tensor:
        return agent_action(action, self.policy, self.env_spaces[1])

    def _example_observation(self, given: Any) -> Any:
        if given is None:
            raise ValueError("Pass an observation as an example: it fixes the dtypes, and an image's layout.")
        return _repeated(given, self.env_spaces[0])

    def _example_action(self) -> Tensor:
        space = self.env_spaces[1]
        dtype = torch.float32 if space.dtype.kind == "f" else torch.long
        return torch.zeros(EXAMPLE_BATCH, *space.shape, dtype=dtype) + int(getattr(space, "start", 0))

    def _mask_size(self) -> int:
        return mask_size(self.policy.action_space)


def exported(model: Any, given: Any) -> ExportedPolicy:
    normalizer = find_normalizer(model, given, "export()")
    state, own = model.__getstate__(), object.__new__(type(model))
    kept = {name: None if name in _RUN_ATTRIBUTES else value for name, value in state.items()}
    # Unlike deepcopy, this takes the tensors that a policy keeps of its last pass.
    vars(own).update(pickle.loads(portable_pickle(kept, training_parts(model))))
    for module in (x for x in vars(own).values() if isinstance(x, nn.Module)):
        module.cpu()
    own.device = torch.device("cpu")
    shield = model._constraints and deepcopy(model._constraints.shield)
    # In an export, it gets actions before they are stretched.
    if shield is not None and model.policy.squash_output:
        shield.centre.zero_()
        shield.radius.fill_(1)
    return ExportedModel(own, normalizer, shield and shield.cpu())


def training_parts(model: Any) -> list[Any]:
    """What no action of an SB3 model depends on: targets, a critic beside an actor, and its last pass."""
    policy = model.policy
    holders = [vars(part)["action_dist"] for part in policy.modules() if "action_dist" in vars(part)]
    parts = [vars(holder).get(name) for holder in holders for name in LAST_PASS]
    parts += [recursive_getattr(model, x) for x in model._get_torch_save_params()[0] if x.endswith("target")]
    parts += model._unexported() if hasattr(model, "_unexported") else []
    if is_library_code(type(policy)):  # a user's own may act through any of its networks
        parts += training_networks(policy)
    return [part for part in parts if part is not None]


def find_normalizer(model: Any, given: Any, caller: str) -> VecNormalize | None:
    if isinstance(given, str | os.PathLike):
        given = pickle.loads(Path(given).read_bytes())
    if not isinstance(given, VecNormalize | None):
        raise TypeError(f"vec_normalize must be a VecNormalize, not a {type(given).__name__}.")
    env, is_ours = given or model.env, hasattr(model, "get_normalizer")
    found = observation_normalizers(env) or ([given] if given else [])
    if len(found) > 1:
        raise ValueError("Observations pass through more than one VecNormalize; an export holds only one.")
    if is_ours and model._normalization.layers and (own := model.get_normalizer()).norm_obs:
        if given is not None and not same_observation_statistics(own, found[0]):
            raise ValueError(
                f"These statistics differ from those that the model trained with. Leave them out of {caller}."
            )
        return own
    if found:
        return found[0]
    if normalized := normalizes_observations(model):
        raise ValueError(f"This model trained on normalized observations: pass its VecNormalize to {caller}.")
    if normalized is None and model.env is None:
        raise ValueError(
            "This model's file does not say whether it trained on normalized observations. If it did, pass "
            f"its VecNormalize to {caller}; if not, pass its environment to load()."
        )
    return None


def _repeated(observation: Any, space: spaces.Space) -> Any:
    if (parts := parts_of(space)) is not None:
        found = {key: _repeated(observation[key], part) for key, part in parts.items()}
        return tuple(found.values()) if isinstance(space, spaces.Tuple) else found
    return repeated(observation, space.shape or ())
