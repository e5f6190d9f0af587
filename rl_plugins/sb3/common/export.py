"""A trained agent as one module, for ``torch.export`` and ONNX."""

import os
import pickle
import warnings
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor, nn

from rl_plugins.sb3.common.acting import forget_last_pass
from rl_plugins.sb3.common.masks import mask_size
from rl_plugins.sb3.common.normalization import observation_normalizers
from rl_plugins.sb3.common.spaces import module_name, parts_of

_EXAMPLE_BATCH = 2  # torch.export takes a size of 1 to be fixed


class ExportedPolicy(nn.Module):
    """What ``model.export()`` returns: the deterministic policy, on a CPU copy of the model's weights.

    It maps a batch ``(observation, state, is_first)`` to ``(action, state)``. Observations and actions are
    the environment's own, and ``state`` is a tuple, which is empty for an agent that keeps none. A model that
    learned with its environment's ``action_masks()`` takes those as a fourth input.

    Attributes:
        state_names: what each part of the state is.
    """

    def __init__(self, model: Any, normalizer: VecNormalize | None) -> None:
        super().__init__()
        self.policy, owned = model.policy, set(model.policy.modules())
        self.others = nn.ModuleList(
            x for x in vars(model).values() if isinstance(x, nn.Module) and x not in owned
        )
        self.env_spaces = model._original_spaces or (model.observation_space, model.action_space)
        self.takes_masks, self._make_agent = model._expects_masks, model._exported_agent
        self.state_names = tuple(self._make_agent(None).state_layout())
        self._statistics = _statistics(normalizer, model.observation_space)
        self.requires_grad_(False).eval()

    def initial_state(self, n: int = 1) -> tuple[Tensor, ...]:
        """The state of ``n`` environments before their first step."""
        return self._make_agent(None).initial_state(n)

    def forward(
        self,
        observation: Any,
        state: tuple[Tensor, ...],
        is_first: Tensor,
        action_masks: Tensor | None = None,
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        if self.takes_masks and action_masks is None:
            raise ValueError("This model learned with its environment's action_masks(): pass those too.")
        policy: Any = self.policy
        raw = _tidy(observation, self.env_spaces[0], policy.observation_space)
        seen = self._normalized(raw)
        mask = policy.action_mask(seen) if hasattr(policy, "action_mask") else None
        if action_masks is not None:
            mask = action_masks.bool() if mask is None else mask & action_masks.bool()
        action, state, _ = self._make_agent(raw).act(seen, tuple(state), is_first, True, mask)
        for part in (policy, *policy.children()):
            forget_last_pass(part)
        return _env_action(action, policy, self.env_spaces[1]), state

    def _normalized(self, observation: Any, key: str | None = None) -> Any:
        if isinstance(observation, dict):
            return {name: self._normalized(part, name) for name, part in observation.items()}
        if key not in self._statistics:
            return observation
        (mean, std, clip), dtype = (
            self._statistics[key],
            torch.promote_types(observation.dtype, torch.float32),
        )
        mean, std = (torch.tensor(x, dtype=dtype) for x in (mean, std))
        return ((observation.to(dtype) - mean) / std).float().clamp(-clip, clip)

    def program(self, observation: Any) -> torch.export.ExportedProgram:
        """Run ``torch.export``, with a dynamic batch. ``observation`` is an example: one, or a batch."""
        inputs, sizes = self._example(observation)
        return torch.export.export(self, inputs, dynamic_shapes=sizes)

    def to_onnx(self, path: str | os.PathLike[str], observation: Any) -> None:
        """Write one ONNX file, with a dynamic batch. It needs ``pip install rl-plugins[onnx]``.

        Its inputs are ``observation`` or, for each key of a Dict or index of a Tuple, ``observation_<key>``;
        the ``state_names``; ``is_first``; and any ``action_masks``. Its outputs are ``action``, and ``next_``
        before each of the ``state_names``.
        """
        parts = parts_of(self.env_spaces[0])
        observed = ["observation"] if parts is None else [f"observation_{key}" for key in parts]
        torch.onnx.export(
            self.program(observation),
            f=path,
            input_names=[*observed, *self.state_names, "is_first", *["action_masks"] * self.takes_masks],
            output_names=["action", *(f"next_{name}" for name in self.state_names)],
            external_data=False,
            verbose=False,
        )

    def _example(self, observation: Any) -> tuple[tuple[Any, ...], Any]:
        n, sizes = _EXAMPLE_BATCH, torch.export.ShapesCollection()
        seen, state = _repeated(observation, self.env_spaces[0]), self.initial_state(n)
        flags = [torch.ones(n, dtype=torch.bool)]
        if self.takes_masks:
            flags.append(torch.ones(n, mask_size(self.policy.action_space), dtype=torch.bool))
        parts = seen.values() if isinstance(seen, dict) else seen if isinstance(seen, tuple) else [seen]
        batch = torch.export.Dim("batch")
        for tensor in (*parts, *state, *flags):
            sizes[tensor] = {0: batch}
        return (seen, state, *flags), sizes


def exported(model: Any, given: Any) -> ExportedPolicy:
    normalizer = _normalizer(model, given)
    unused = {"env", "replay_buffer", "rollout_buffer", "_vec_normalize_env", "_logger"}
    own = object.__new__(type(model))
    kept = {name: value for name, value in model.__getstate__().items() if name not in unused}
    # Unlike deepcopy, this takes the tensors that a policy keeps of its last pass.
    vars(own).update(cloudpickle.loads(cloudpickle.dumps(kept)), env=None, _vec_normalize_env=None)
    for module in (x for x in vars(own).values() if isinstance(x, nn.Module)):
        module.cpu()
    own.device = torch.device("cpu")
    return ExportedPolicy(own, normalizer)


def _normalizer(model: Any, given: Any) -> VecNormalize | None:
    if isinstance(given, str | os.PathLike):
        given = pickle.loads(Path(given).read_bytes())
    if not isinstance(given, VecNormalize | None):
        raise TypeError(f"vec_normalize must be a VecNormalize, not a {type(given).__name__}.")
    found = observation_normalizers(model.env) if given is None else observation_normalizers(given) or [given]
    if len(found) > 1:
        raise ValueError("Observations pass through more than one VecNormalize; an export holds only one.")
    if found:
        return found[0]
    if model._normalizes_observations:
        raise ValueError("This model trained on normalized observations: pass its VecNormalize to export().")
    if (
        model.env is None
        and "_normalizes_observations" not in vars(model)
        and model._last_original_obs is not None
    ):
        warnings.warn(
            "This model's file does not say whether it trained on normalized observations. If it did, pass "
            "its VecNormalize to export().",
            stacklevel=4,
        )
    return None


def _statistics(normalizer: VecNormalize | None, space: Any) -> dict[str | None, tuple[Any, Any, float]]:
    """The mean, the standard deviation and the clipping of each normalized part."""
    if normalizer is None or not normalizer.norm_obs:
        return {}
    moments: Any = normalizer.obs_rms if isinstance(normalizer.obs_rms, dict) else {None: normalizer.obs_rms}
    parts = parts_of(space) or {None: space}
    if any(key not in parts or parts[key].shape != x.mean.shape for key, x in moments.items()):
        raise ValueError(
            f"VecNormalize's statistics are for {normalizer.observation_space}, but the model reads {space}. "
            "To export a model, train it with VecNormalize outside any wrapper that changes observations."
        )
    return {
        key: (x.mean.copy(), np.sqrt(x.var + normalizer.epsilon), float(normalizer.clip_obs))
        for key, x in moments.items()
    }


def _repeated(observation: Any, space: spaces.Space) -> Any:
    if (parts := parts_of(space)) is not None:
        found = {key: _repeated(observation[key], part) for key, part in parts.items()}
        return tuple(found.values()) if isinstance(space, spaces.Tuple) else found
    array = np.asarray(observation)
    single = array[0] if array.ndim > len(space.shape or ()) else array
    return torch.from_numpy(np.stack([single] * _EXAMPLE_BATCH))


def _tidy(observation: Any, space: spaces.Space, wanted: Any) -> Any:
    """On tensors, what the wrappers of ``spaces.wrap_env`` do to an observation."""
    if (parts := parts_of(space)) is not None:
        names = {key: module_name(key) for key in parts}
        return {name: _tidy(observation[key], parts[key], wanted[name]) for key, name in names.items()}
    if is_image_space(wanted) and observation.shape[1:] != wanted.shape:
        observation = observation.permute(0, 3, 1, 2)
    if np.any(start := getattr(space, "start", 0)):
        observation = observation.long() - torch.tensor(start)
    if observation.shape[1:] not in (space.shape, wanted.shape):
        raise ValueError(f"Expected a batch of {space}, got the shape {tuple(observation.shape)}.")
    return observation.reshape(-1, *wanted.shape)


def _env_action(action: Tensor, policy: BasePolicy, space: Any) -> Tensor:
    """On tensors, ``policy.env_actions`` and then ``spaces.original_action``."""
    if isinstance(tidy := policy.action_space, spaces.Box):
        action = action.reshape(-1, *tidy.shape)
        if policy.squash_output:
            low, high = (torch.tensor(bound).to(action) for bound in (tidy.low, tidy.high))
            action = low + 0.5 * (action + 1) * (high - low)
        action = action.reshape(-1, *space.shape)
        action = action.clamp(*(torch.tensor(bound).to(action) for bound in (space.low, space.high)))
        return action if space.dtype.kind == "f" else action.round().long()
    return action.reshape(-1, *space.shape).long() + torch.tensor(getattr(space, "start", 0))
