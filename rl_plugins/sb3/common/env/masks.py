"""Action masks: their layout, which is sb3-contrib's, and where they come from."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv
from tensordict import NestedKey
from torch import Tensor

from rl_plugins._util.spaces import action_sizes, mask_size, module_name
from rl_plugins.functional.acting import require_valid_action
from rl_plugins.functional.tensors import require_shape

METHOD, INFO_KEY = "action_masks", "action_mask"
FORGOTTEN = (
    "This model learned with its environment's action masks, and predict() got none. Pass action_masks=, or "
    "reset and step the environment within `with model.masks_from(env):`. To act without masks, set "
    "model.use_masking = False."
)
NOT_OFFERED = (
    f"This model needs action masks, and the environment has neither {METHOD}() nor info[{INFO_KEY!r}]. To "
    "train without masks, set use_masking=False."
)
MISSING_FROM_INFO = (
    f"The environment gives info[{INFO_KEY!r}] for some states but not for others. Give it in every info, "
    "including that of reset(), or pass use_masking=False."
)
_NEVER = 1e8  # not infinite, since SB3's entropies multiply a logit by its probability


def action_space_for(mask: Tensor | None, space: spaces.Space) -> spaces.Space:
    """``space``, unless an observation's ``mask`` is that of a slate of another size."""
    if mask is None or not isinstance(space, spaces.Discrete) or mask.shape[-1] == space.n:
        return space
    return spaces.Discrete(mask.shape[-1], seed=space.np_random)


def valid_mask(mask: Any, space: spaces.Space) -> Tensor:
    """``mask`` as booleans, once it is known to leave a value for each part of the action."""
    mask = torch.as_tensor(mask).bool()
    for part in mask.split(action_sizes(space), -1):
        require_valid_action(part)
    return mask


def as_mask(given: Any, space: spaces.Space, n: int) -> Tensor:
    """A user's masks for ``n`` observations, or one for all of them, as ``[n, size]``."""
    array, size = np.asarray(_joined(given)), mask_size(space)
    has_rows = n > 1 and array.ndim > 1 and len(array) > 1
    if array.size not in (size, n * size) or (has_rows and (len(array), array.size) != (n, n * size)):
        raise ValueError(f"For {space}, each of {n} action masks needs {size} entries; got {array.shape}.")
    if array.dtype != bool and not ((array == 0) | (array == 1)).all():
        raise ValueError(f"An action mask holds 1 for a valid action and 0 for the others, got {array}.")
    return valid_mask(np.resize(array.astype(bool), (n, size)), space)


def _joined(given: Any) -> Any:
    """Gymnasium gives the mask of a MultiDiscrete as a tuple of its parts' masks."""
    if isinstance(given, tuple):
        return np.concatenate([np.ravel(part) for part in given])
    return list(map(_joined, given)) if isinstance(given, list) else given


def check_mask_key(observations: spaces.Space, actions: spaces.Space, key: str | None) -> None:
    if key is None:
        return
    if not isinstance(observations, spaces.Dict) or key not in observations.spaces:
        raise ValueError(f"{key!r} must be a key of a Dict observation; the space is {observations}.")
    if (shape := observations[key].shape) != ((size := mask_size(actions)),):
        raise ValueError(f"{key!r} has shape {shape}; as the mask of {actions} it must be ({size},).")


def mask_in(policy: Any, observation: Any) -> Tensor | None:
    """The valid actions, if the observation says."""
    key = policy.action_mask_key
    return None if key is None else valid_mask(observation[key], policy.action_space)


def batch_key(observation_key: Any, is_column: bool = False) -> NestedKey | None:
    """Where a loss finds the masks."""
    if observation_key is not None:
        return "observation", module_name(observation_key)
    return "action_mask" if is_column else None


def random_actions(space: spaces.Space, n: int, masks: Any) -> np.ndarray:
    """Drawn from the space as SB3 does, so that one seed gives both the same run. Masks need a Discrete."""
    if masks is None:
        return np.array([space.sample() for _ in range(n)])
    return np.array([space.sample(mask) for mask in np.asarray(masks).reshape(n, -1).astype(np.int8)])


def offers_masks(env: Any) -> bool:
    """Whether an environment, or those of a ``VecEnv``, have sb3-contrib's ``action_masks()``."""
    if not action_sizes(env.action_space):
        return False
    if not isinstance(env, VecEnv):
        return env.has_wrapper_attr(METHOD) and callable(env.get_wrapper_attr(METHOD))
    if isinstance(env.unwrapped, SubprocVecEnv):  # get_attr would send the whole environment
        return env.has_attr(METHOD)
    try:
        return any(map(callable, env.get_attr(METHOD) or ()))
    except (AttributeError, NotImplementedError, LookupError, AssertionError):  # as custom VecEnvs say no
        return False


def read_masks(env: Any) -> Any:
    try:
        return env.env_method(METHOD) if isinstance(env, VecEnv) else env.get_wrapper_attr(METHOD)()
    except EOFError as error:
        raise RuntimeError(
            "A worker died on being asked for action_masks(). If that is no method, pass use_masking=False."
        ) from error


def present_infos(env: VecEnv, dones: Any = None, infos: Any = None) -> list[dict[str, Any]]:
    """The info of the state that each environment is in, after a reset or the step that gave ``infos``."""
    resets = getattr(env.unwrapped, "reset_infos", [{}] * env.num_envs)
    if infos is None:
        return list(resets)
    return [reset if done else info for reset, done, info in zip(resets, dones, infos, strict=True)]


def infos_have_masks(env: Any, infos: Any) -> bool:
    """Whether the environment gives its masks in ``info``, as Gymnasium's Taxi does."""
    return any(INFO_KEY in (info or ()) for info in infos) and bool(action_sizes(env.action_space))


def masks_in(infos: Any) -> list[np.ndarray]:
    """Copies, because some environments reuse their arrays."""
    if not all(INFO_KEY in info for info in infos):
        raise ValueError(MISSING_FROM_INFO)
    return [np.array(_joined(info[INFO_KEY])).ravel() for info in infos]


@contextmanager
def masking(policy: Any, mask: Tensor | None) -> Iterator[None]:
    """Within this, an ``ActorCriticPolicy`` gives no probability to what ``mask`` forbids.

    It works on the output of ``action_net``, and so for a user's subclass too.
    """
    if mask is None:
        yield
        return
    calls = []

    def apply(_layer: Any, _inputs: Any, logits: Tensor) -> Tensor:
        calls.append(True)
        if isinstance(policy.action_space, spaces.MultiBinary):
            return logits.where(mask[..., 0::2], _NEVER).where(mask[..., 1::2], -_NEVER)
        require_shape("action mask", mask, logits.shape)
        return logits.where(mask, -_NEVER)

    with policy.action_net.register_forward_hook(apply):
        yield
    if not calls:
        raise TypeError(
            f"Actions are masked at the output of action_net, which {type(policy).__name__} did not call. "
            "Pass use_masking=False to act without masks."
        )
