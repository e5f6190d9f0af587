"""What the builders read from a TorchRL environment, and what TorchRL loses of a Gymnasium one."""

from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from tensordict import NestedKey, TensorDictBase
from torchrl.data import Bounded, Categorical, MultiCategorical, MultiOneHot, OneHot, TensorSpec
from torchrl.envs import (
    ActionMask,
    Compose,
    DTypeCastTransform,
    EnvBase,
    GymWrapper,
    ParallelEnv,
    RenameTransform,
    SerialEnv,
    TensorDictPrimer,
    Transform,
    TransformedEnv,
    default_info_dict_reader,
)

from rl_plugins._util.internals import gymnasium_env
from rl_plugins._util.spaces import WIDEST_ACTIONS, action_sizes
from rl_plugins.data.info_readers import (
    ActionMaskReader,
    CostReader,
    RewardObservedReader,
    mask_method,
)
from rl_plugins.data.layout import require_free_names

# What TorchRL's transforms and this package's add to the observation spec for their own use.
_BOOKKEEPING = {"is_init", "step_count", "episode_reward", "traj_count", "truncated", "reward_observed"}
_KEEP_VALUES = (ActionMask, Compose, DTypeCastTransform, RenameTransform)
MASK_CURE = (
    "In the function that makes each environment of a batch or a worker, call "
    "env.set_info_dict_reader(rl_plugins.data.ActionMaskReader(env)). To ignore the masks, pass "
    "use_masking=False."
)


class Specs(NamedTuple):
    """One environment's specs, without batch dimensions.

    Attributes:
        sizes: the number of choices in each part of a discrete action, or the length of a continuous one.
        mask_key: the entry that says which choices are allowed, if there is one.
        names: the parts of a Gymnasium Dict observation that are still entries after the transforms.
        observed: the spec of each entry that the networks read.
    """

    observed: dict[NestedKey, TensorSpec]
    action: TensorSpec
    sizes: tuple[int, ...]
    mask_key: NestedKey | None
    names: list[str]
    device: torch.device | None

    def checked(self, policy: Any) -> Any:
        """``policy``, once it is known to overwrite no part of the observation."""
        require_free_names(self.names, [key if isinstance(key, str) else key[-1] for key in policy.out_keys])
        return policy

    @property
    def is_plain(self) -> bool:
        """Whether the networks read one entry, ``observation``, that is not an image."""
        spec = self.observed.get("observation")
        return spec is not None and (spec.dtype, spec.ndim) != (torch.uint8, 3)

    @property
    def observation(self) -> TensorSpec:
        """The spec of ``observation``, for a builder that reads nothing else."""
        if not self.is_plain:
            raise ValueError(
                "This builder reads one entry, 'observation', that is not an image. The environment has "
                f"{list(self.observed)}. Use the algorithm's recipe, which reads any entries, or join them "
                "with TorchRL's CatTensors."
            )
        return self.observed["observation"]

    @property
    def is_continuous(self) -> bool:
        return _is_continuous(self.action)

    @property
    def width(self) -> int:
        return sum(self.sizes)

    @property
    def mask_keys(self) -> list[NestedKey]:
        return [] if self.mask_key is None else [self.mask_key]

    def bounds(self) -> dict[str, torch.Tensor]:
        """The bounds of a continuous action, if a tanh can be scaled to them."""
        require_usable_bounds(self.action)
        return {"low": self.action.low, "high": self.action.high}


class Inspection(NamedTuple):
    """What an environment's specs do not tell.

    Attributes:
        mask_keys: the key of each ``ActionMask``.
        names: the parts of a Gymnasium Dict observation.
        added_keys: the entries that are no observations.
        has_unread_masks: whether the Gymnasium environments of a batch give action masks that were asked
            for, and are no entry.
    """

    mask_keys: list[NestedKey]
    names: list[str]
    added_keys: list[NestedKey]
    has_unread_masks: bool = False


def require_usable_bounds(spec: TensorSpec) -> None:
    """Raise unless a tanh can be scaled to the bounds of a continuous action."""
    if not (isinstance(spec, Bounded) and (spec.high.double() - spec.low).max() <= WIDEST_ACTIONS):
        found = f"{spec.low.tolist()} to {spec.high.tolist()}" if isinstance(spec, Bounded) else "none"
        raise ValueError(
            f"The policy spreads its actions over their whole range, so it needs finite bounds; got {found}. "
            "Give the action space its real range."
        )


def read_specs(env: EnvBase, *, continuous: bool = True, several_parts: bool = False) -> Specs:
    """Raises unless the action is one choice or, as the flags allow, a vector of floats or of choices."""
    found, entries = inspect_env(env), env.full_observation_spec_unbatched
    names, mask_keys = [name for name in found.names if name in entries], [*found.mask_keys, "action_mask"]
    keys = (
        ["observation"] if "observation" in entries.keys(True, True) else observed_keys(env, found, mask_keys)
    )
    observation = {key: entries[key] for key in keys}
    action = env.full_action_spec_unbatched.get("action", None)
    if (sizes := _sizes(action)) is None:
        raise ValueError(
            "The builders need one entry 'action' that is a choice or a vector of floats, "
            f"got {env.full_action_spec_unbatched}."
        )
    if _is_continuous(action):
        if not continuous:
            raise ValueError(
                "The DQN family needs discrete actions. Add TorchRL's ActionDiscretizer, or use SAC."
            )
        return Specs(observation, action, sizes, None, names, env.device)
    if not _is_one_choice(action):
        if not several_parts:
            raise ValueError(
                f"The action has several parts, of sizes {sizes}. Only build_option_critic takes those."
            )
        if type(action) is OneHot:
            raise ValueError(
                "Action parts of equal size must be indices: pass categorical_action_encoding=True."
            )
        if type(action) is Categorical:
            action = MultiCategorical(list(sizes), dtype=action.dtype, device=action.device)
    mask_key = find_mask_key(env, mask_keys, sum(sizes))
    return Specs(observation, action.clone(), sizes, mask_key, names, env.device)


def observed_keys(env: EnvBase, found: Inspection, left_out: Sequence[Any]) -> list[NestedKey]:
    """The entries of the observation spec, but for those that transforms and info readers have added."""
    unread = {*_BOOKKEEPING, *found.added_keys, *left_out}
    return [key for key in env.full_observation_spec_unbatched.keys(True, True) if key not in unread]


def find_mask_key(env: EnvBase, candidates: list[NestedKey], width: int) -> NestedKey | None:
    for key in candidates:
        for entries in (env.full_observation_spec_unbatched, env.full_state_spec_unbatched):
            if key in entries.keys(True, True):
                if (shape := tuple(entries[key].shape)) != (width,):
                    raise ValueError(f"{key!r} has shape {shape}; expected one flag per choice, ({width},).")
                return key
    return None


def _is_continuous(spec: TensorSpec) -> bool:
    return bool(spec.dtype.is_floating_point) and not isinstance(spec, OneHot)


def _is_one_choice(spec: TensorSpec) -> bool:
    return (type(spec), spec.ndim) in ((Categorical, 0), (OneHot, 1))


def _sizes(spec: TensorSpec | None) -> tuple[int, ...] | None:
    if spec is None or spec.dtype is None:
        return None
    if _is_one_choice(spec):
        return (int(spec.space.n),)
    if (type(spec), spec.ndim) in ((Categorical, 1), (OneHot, 2)):  # TorchRL stacks parts of equal size
        return (int(spec.space.n),) * spec.shape[0]
    if isinstance(spec, MultiCategorical | MultiOneHot) and spec.ndim == 1:
        return tuple(map(int, spec.nvec))
    return tuple(spec.shape) if _is_continuous(spec) and spec.ndim == 1 else None


def require_torchrl_env(env: Any) -> None:
    if not hasattr(env, "full_action_spec_unbatched"):
        raise TypeError(
            f"Expected a TorchRL environment, got {type(env).__name__}. "
            "Wrap a Gymnasium one in torchrl.envs.GymWrapper."
        )


def inspect_env(env: EnvBase, reads_masks: bool = False, is_copy: bool = False) -> Inspection:
    """Check the Gymnasium environment inside, and have it copy its outputs.

    Args:
        reads_masks: whether to have it give its action masks too, if it has any.
        is_copy: whether ``env`` only stands for those of a batch, which are out of reach.
    """
    require_torchrl_env(env)
    if isinstance(env, TransformedEnv):
        transforms, found = list(env.transform.modules()), inspect_env(env.base_env, reads_masks, is_copy)
        if reads_masks:
            env.empty_cache()
        own = [each.in_keys[1] for each in transforms if isinstance(each, ActionMask)]
        primed = [
            key for x in transforms if isinstance(x, TensorDictPrimer) for key in x.primers.keys(True, True)
        ]
        return found._replace(mask_keys=own + found.mask_keys, added_keys=found.added_keys + primed)
    if isinstance(env, SerialEnv | ParallelEnv):
        # Its own environments may not exist yet, so look at a new one, as TorchRL does for the specs.
        with torch.random.fork_rng(devices=[]):
            inner = env.create_env_fn[0](**env.create_env_kwargs[0])
        try:
            return inspect_env(inner, reads_masks, is_copy=True)
        finally:
            inner.close(raise_if_closed=False)
    if not isinstance(env, GymWrapper):
        return Inspection([], [], [])
    names = list(env.observation_space) if isinstance(env.observation_space, spaces.Dict) else []
    require_free_names(names)
    _require_true_steps(env)
    _require_zero_starts(env)
    _read_missing_infos_right(env)
    has_unread_masks = reads_masks and _gives_masks(env)
    if has_unread_masks and not (is_copy or env.batch_size):
        env.set_info_dict_reader(ActionMaskReader(env))
        has_unread_masks = False
    _copy_outputs(env)
    specs = [getattr(reader, "info_spec", None) or () for reader in env.info_dict_reader]
    added = [key for spec in specs if spec for key in spec.keys(True, True)]
    return Inspection([], names, added, has_unread_masks)


def read_withheld_rewards(env: EnvBase) -> None:
    """Have a ``GymWrapper`` say whether each reward was observed. Those of a batch are out of reach."""
    if isinstance(env, TransformedEnv):
        read_withheld_rewards(env.base_env)
        env.empty_cache()
    elif isinstance(env, GymWrapper) and "reward_observed" not in env.full_observation_spec:
        env.set_info_dict_reader(RewardObservedReader(spec=Categorical(2, env.batch_size, dtype=torch.bool)))


def transforms_of(env: EnvBase, keys: Sequence[NestedKey]) -> list[str]:
    """The names of the environment's transforms that change the values of ``keys``."""
    changes = []
    for each in env.transform.modules() if isinstance(env, TransformedEnv) else ():
        if isinstance(each, Transform) and not isinstance(each, _KEEP_VALUES):
            changes += [type(each).__name__] * any(x in keys for x in (*each.out_keys, *each.out_keys_inv))
    return changes


def _gives_masks(env: GymWrapper) -> bool:
    """Whether it has ``action_masks()`` or ``info["action_mask"]``. Only a reset shows the second."""
    inner = gymnasium_env(env)
    if not action_sizes(getattr(inner, "single_action_space", inner.action_space)):
        return False
    if "action_mask" in env.full_observation_spec:
        return False
    if not isinstance(inner, VectorEnv) and mask_method(inner) is not None:
        return True
    if hasattr(inner, "call") and any(inner.call("has_wrapper_attr", "action_masks")):
        return True
    return "action_mask" in inner.reset()[1]


def _require_true_steps(env: GymWrapper) -> None:
    if getattr(env, "autoreset_mode", None) is AutoresetMode.NEXT_STEP:
        raise ValueError(
            "This vector environment resets on the step after an episode's end, as GymEnv(num_envs=...) "
            "does, and TorchRL would record that reset as a transition. Use SerialEnv or ParallelEnv."
        )


def _require_zero_starts(env: GymWrapper) -> None:
    for kind, space, shift in (
        ("Action", env.action_space, "+"),
        ("Observation", env.observation_space, "-"),
    ):
        for part in _parts(space):
            if np.any(getattr(part, "start", 0)):
                raise ValueError(
                    f"TorchRL counts from 0, and would drop the start of the {kind.lower()} space {part}. "
                    f"Use gymnasium.wrappers.Transform{kind}(env, lambda x: x {shift} start, space), "
                    "with a space that starts at 0."
                )


def _parts(space: Any) -> Iterator[Any]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for part in space.values() if isinstance(space, spaces.Dict) else space:
            yield from _parts(part)
    else:
        yield space


def _read_missing_infos_right(env: GymWrapper) -> None:
    """TorchRL's reader takes a missing cost to be 0, and a missing ``reward_observed`` to be false."""
    readers = env.info_dict_reader
    for reader in [each for each in readers if isinstance(each, default_info_dict_reader)]:
        for key, kind in (("cost", CostReader), ("reward_observed", RewardObservedReader)):
            if key in (reader.info_spec or ()) and not any(isinstance(each, kind) for each in readers):
                readers.append(kind(key, reader.info_spec[key]))


def _copy_outputs(env: GymWrapper) -> None:
    """TorchRL's tensors share memory with the environment's arrays, which a later step may overwrite."""
    if getattr(env.read_obs, "func", None) is not _read_copy:
        env.read_obs = partial(_read_copy, env.read_obs)
    if env.info_dict_reader and env.info_dict_reader[-1] is not _cloned:
        env.set_info_dict_reader(_cloned)


def _read_copy(read: Callable[[Any], Any], observations: Any) -> Any:
    return read(deepcopy(observations))


def _cloned(_info: dict[str, Any], step: TensorDictBase) -> TensorDictBase:
    return step.clone()
