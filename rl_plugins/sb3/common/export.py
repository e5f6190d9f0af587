"""A trained agent as one module, for ``torch.export`` and ONNX."""

import io
import os
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.save_util import recursive_getattr
from stable_baselines3.common.vec_env import VecNormalize
from tensordict import TensorDict
from torch import Tensor, nn

from rl_plugins._observations import count_observations
from rl_plugins._stock import is_library_code
from rl_plugins._util.files import atomic_write
from rl_plugins._util.pickles import portable_pickle
from rl_plugins.functional.tensors import require_shape
from rl_plugins.sb3.common.acting import LAST_PASS, forget_last_pass
from rl_plugins.sb3.common.export_checks import check_custom_features, checked_observation
from rl_plugins.sb3.common.masks import mask_size
from rl_plugins.sb3.common.normalization import observation_normalizers
from rl_plugins.sb3.common.saved_statistics import normalizes_observations, same_observation_statistics
from rl_plugins.sb3.common.spaces import parts_of
from rl_plugins.sb3.common.statistics import normalization_statistics, normalized
from rl_plugins.sb3.common.tensor_spaces import agent_action, env_action, model_observation

_EXAMPLE_BATCH = 2  # torch.export takes a size of 1 to be fixed
# What a model keeps of its run. Some of it names folders, holds data, or needs the user's modules to open.
_RUN_ATTRIBUTES = (
    *("env", "_vec_normalize_env", "_logger", "tensorboard_log", "ep_info_buffer", "ep_success_buffer"),
    *("replay_buffer", "replay_buffer_class", "replay_buffer_kwargs", "train_tasks", "action_noise"),
    *("rollout_buffer", "rollout_buffer_class", "rollout_buffer_kwargs", "policy_kwargs"),
    *("learning_rate", "lr_schedule", "clip_range", "clip_range_vf", "exploration_schedule"),
    *("_last_obs", "_last_original_obs", "_last_state", "log_ent_coef", "ent_coef_tensor"),
    *("batch_norm_stats", "batch_norm_stats_target"),
)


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
        self._statistics = normalization_statistics(normalizer, model.observation_space)
        check_custom_features(self.policy)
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
        raw = model_observation(observation, self.env_spaces[0], policy.observation_space)
        raw = checked_observation(raw, policy)
        seen = normalized(raw, self._statistics)
        mask = policy.action_mask(seen) if hasattr(policy, "action_mask") else None
        if action_masks is not None:
            mask = action_masks.bool() if mask is None else mask & action_masks.bool()
        action, state, _ = self._make_agent(raw).act(seen, tuple(state), is_first, True, mask)
        for part in (policy, *policy.children()):
            forget_last_pass(part)
        return env_action(action, policy, self.env_spaces[1]), state

    def observe(
        self,
        state: tuple[Tensor, ...],
        observation: Any,
        action: Tensor,
        reward: Tensor,
        next_observation: Any,
    ) -> tuple[Tensor, ...]:
        """The state after a batch of transitions in the environment's own units, with ``reward`` ``[n]``."""
        if not (agent := self._make_agent(None)).observes:
            return tuple(state)
        before, after = (
            normalized(
                model_observation(each, self.env_spaces[0], self.policy.observation_space), self._statistics
            )
            for each in (observation, next_observation)
        )
        n = count_observations(before)
        require_shape("reward", reward, (n,), (n, 1))
        following = {"observation": after, "reward": reward.reshape(-1, 1).float()}
        action = agent_action(action, self.policy, self.env_spaces[1])
        return agent.observe(tuple(state), TensorDict(observation=before, action=action, next=following))

    def observer(self) -> "ExportedObserver":
        """``observe`` as a module, to export beside this one."""
        return ExportedObserver(self)

    def program(self, observation: Any) -> torch.export.ExportedProgram:
        """Run ``torch.export``, with a dynamic batch. ``observation`` is an example: one, or a batch."""
        n = _EXAMPLE_BATCH
        flags = [torch.ones(n, dtype=torch.bool)]
        if self.takes_masks:
            flags.append(torch.ones(n, mask_size(self.policy.action_space), dtype=torch.bool))
        return _program(self, _repeated(observation, self.env_spaces[0]), self.initial_state(n), *flags)

    def save(self, path: str | os.PathLike[str], observation: Any) -> None:
        """Write ``program(observation)`` as a ``.pt2`` file, which ``torch.export.load`` opens."""
        _write_program(self.program(observation), path)

    def to_onnx(self, path: str | os.PathLike[str], observation: Any) -> None:
        """Write one ONNX file, with a dynamic batch. It needs ``pip install rl-plugins[onnx]``.

        Its inputs are ``observation`` or, for each key of a Dict or index of a Tuple, ``observation_<key>``;
        the ``state_names``; ``is_first``; and any ``action_masks``. Its outputs are ``action``, and ``next_``
        before each of the ``state_names``.
        """
        observed, flags = _names("observation", self.env_spaces[0]), ["action_masks"] * self.takes_masks
        inputs = [*observed, *self.state_names, "is_first", *flags]
        _write_onnx(self.program(observation), path, inputs, ["action"], self.state_names)


class ExportedObserver(nn.Module):
    """Maps a batch ``(state, observation, action, reward, next_observation)`` to the next state.

    With its ``ExportedPolicy``, PEARL and VariBAD adapt wherever the two are run.
    """

    def __init__(self, policy: ExportedPolicy) -> None:
        if not policy._make_agent(None).observes:
            raise ValueError(
                "This agent learns nothing from a transition, so there is no observer to export."
            )
        super().__init__()
        self.policy = policy
        self.eval()

    def forward(
        self,
        state: tuple[Tensor, ...],
        observation: Any,
        action: Tensor,
        reward: Tensor,
        next_observation: Any,
    ) -> tuple[Tensor, ...]:
        return self.policy.observe(state, observation, action, reward, next_observation)

    def program(self, observation: Any) -> torch.export.ExportedProgram:
        """As ``ExportedPolicy.program``."""
        n, (observations, actions) = _EXAMPLE_BATCH, self.policy.env_spaces
        dtype = torch.float32 if actions.dtype.kind == "f" else torch.long
        before, after = (_repeated(observation, observations) for _ in range(2))
        action = torch.zeros(n, *actions.shape, dtype=dtype) + int(getattr(actions, "start", 0))
        return _program(self, self.policy.initial_state(n), before, action, torch.zeros(n), after)

    def save(self, path: str | os.PathLike[str], observation: Any) -> None:
        """As ``ExportedPolicy.save``."""
        _write_program(self.program(observation), path)

    def to_onnx(self, path: str | os.PathLike[str], observation: Any) -> None:
        """As ``ExportedPolicy.to_onnx``, with the inputs ``action``, ``reward`` and ``next_observation``."""
        space, state = self.policy.env_spaces[0], self.policy.state_names
        inputs = [
            *state,
            *_names("observation", space),
            "action",
            "reward",
            *_names("next_observation", space),
        ]
        _write_onnx(self.program(observation), path, inputs, [], state)


def _program(module: nn.Module, *inputs: Any) -> torch.export.ExportedProgram:
    sizes, batch = torch.export.ShapesCollection(), torch.export.Dim("batch")
    for given in inputs:
        for tensor in (
            given.values() if isinstance(given, dict) else given if isinstance(given, tuple) else [given]
        ):
            sizes[tensor] = {0: batch}
    with torch.no_grad():  # or each no_grad within becomes a subgraph, and torch cannot load an empty one
        program = torch.export.export(module, inputs, dynamic_shapes=sizes)  # type: ignore[arg-type]
    for part in program.graph_module.modules():
        for node in part.graph.nodes if isinstance(part, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)  # it names this machine's folders, and quotes the source
    return program


def _write_program(program: torch.export.ExportedProgram, path: Any) -> None:
    # Not straight into the file: torch's writer ends the process if the disk fills.
    torch.export.save(program, content := io.BytesIO())
    with atomic_write(path) as file:
        file.write(content.getbuffer())


def _names(name: str, space: spaces.Space) -> list[str]:
    return [name] if (parts := parts_of(space)) is None else [f"{name}_{key}" for key in parts]


def _write_onnx(program: Any, path: Any, inputs: list[str], outputs: list[str], state: Sequence[str]) -> None:
    outputs = [*outputs, *(f"next_{name}" for name in state)]
    converted: Any = torch.onnx.export(program, input_names=inputs, output_names=outputs, verbose=False)
    for node in converted.model.graph.all_nodes():
        node.metadata_props.clear()  # converting adds stack traces of its own
    with atomic_write(path) as file:
        file.write(converted.model_proto.SerializeToString())


def exported(model: Any, given: Any) -> ExportedPolicy:
    normalizer = find_normalizer(model, given, "export()")
    state, own = model.__getstate__(), object.__new__(type(model))
    kept = {name: None if name in _RUN_ATTRIBUTES else value for name, value in state.items()}
    # Unlike deepcopy, this takes the tensors that a policy keeps of its last pass.
    vars(own).update(pickle.loads(portable_pickle(kept, training_parts(model))))
    for module in (x for x in vars(own).values() if isinstance(x, nn.Module)):
        module.cpu()
    own.device = torch.device("cpu")
    return ExportedPolicy(own, normalizer)


def training_parts(model: Any) -> list[Any]:
    """What no action of an SB3 model depends on: targets, a critic beside an actor, and its last pass."""
    policy = model.policy
    holders = [vars(part)["action_dist"] for part in policy.modules() if "action_dist" in vars(part)]
    parts = [vars(holder).get(name) for holder in holders for name in LAST_PASS]
    parts += [recursive_getattr(model, x) for x in model._get_torch_save_params()[0] if x.endswith("target")]
    parts += model._unexported() if hasattr(model, "_unexported") else []
    if is_library_code(type(policy)):  # a user's own may act through any of its networks
        networks = dict(policy.named_children())
        unused = ("target", "representation", *["critic"] * ("actor" in networks))
        parts += [network for name, network in networks.items() if name.endswith(unused)]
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
    array = np.asarray(observation)
    single = array[0] if array.ndim > len(space.shape or ()) else array
    return torch.from_numpy(np.stack([single] * _EXAMPLE_BATCH))
