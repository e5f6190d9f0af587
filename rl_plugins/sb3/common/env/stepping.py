"""Stepping a ``VecEnv`` while keeping what a reset would overwrite: final observations, infos and masks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecEnv,
    VecEnvWrapper,
    unwrap_vec_normalize,
)
from stable_baselines3.common.vec_env.util import dict_to_obs
from torch import Tensor

from rl_plugins._util.library_code import is_untouched
from rl_plugins.sb3.common.env import masks
from rl_plugins.sb3.common.env.normalization import FINAL, ORIGINAL_FINAL, require_outermost
from rl_plugins.sb3.common.env.spaces import parts_of, tidy_wrapper

_FINAL_MASK = "terminal_action_mask"
_IMMUTABLE = frozenset({bool, int, float, str, type(None), np.bool_, np.int64, np.float32, np.float64})


class VecTrueSteps(VecEnvWrapper):
    """The loops step through this. It is not in ``model.env``, whose wrappers callbacks compare with theirs.

    Args:
        reads_masks: whether to use the environments' ``action_masks()`` or ``info["action_mask"]``.
            ``has_masks`` says whether they have either, from the first reset on.
        mask_key: the part of the observation that is used in its place.
        stores_originals: whether data is stored as ``VecNormalize`` got it, to be normalized when sampled.
        keeps_finals: whether an info also gets its final observation as ``VecNormalize`` got it.
    """

    def __init__(
        self,
        venv: VecEnv,
        reads_masks: bool = False,
        mask_key: str | None = None,
        stores_originals: bool = False,
        keeps_finals: bool = False,
    ) -> None:
        super().__init__(venv)
        layers = [venv]
        while isinstance(layers[-1], VecEnvWrapper):
            layers.append(layers[-1].venv)
        self.normalizer = unwrap_vec_normalize(venv)
        is_offered = reads_masks and masks.offers_masks(venv)
        self.has_masks, self._mask_key = is_offered and mask_key is None, mask_key if is_offered else None
        self._has_method = self.has_masks
        self._reads_infos = reads_masks and mask_key is None and not is_offered
        self._info_masks: Any = None
        self._workers: Any = layers[-1] if _has_stock_workers(layers[-1]) else None
        self._in_process: Any = layers[-1] if isinstance(layers[-1], DummyVecEnv) else None
        self._copies = type(venv) is not DummyVecEnv  # which returns copies itself
        self._is_tidied = tidy_wrapper(venv) is not None  # which makes new arrays, and knows them by identity
        self._compares = stores_originals and self.normalizer not in (None, venv)
        self._below_normalizer = self.normalizer.venv if keeps_finals and self.normalizer else None
        self._summaries: dict[int, Any] = {}

    def reset(self) -> Any:
        return self.after_reset(self.venv.reset())

    def after_reset(self, observation: Any) -> Any:
        if self._compares:
            require_outermost(self.normalizer, observation)
        if self._mask_key is not None:
            self._require_same_masks(observation)
        if self._reads_infos:
            infos = masks.present_infos(self.venv)
            self.has_masks = masks.infos_have_masks(self, infos)
            self._info_masks = masks.masks_in(infos) if self.has_masks else None
        return deepcopy(observation) if self._copies and not self._is_tidied else observation

    def continue_from(self, earlier: "VecTrueSteps | None") -> None:
        """Go on without a reset. Masks that came in infos are known only to whoever took the last step."""
        if self._reads_infos and masks.infos_have_masks(self, masks.present_infos(self.venv)):
            if earlier is None or earlier._info_masks is None:
                raise ValueError(
                    "The environment's present action masks are unknown. Start new episodes, with "
                    "model.set_env(env) or force_reset=True."
                )
            self.has_masks, self._info_masks = True, earlier._info_masks

    def step(self, actions: np.ndarray) -> Any:
        try:
            if is_untouched(venv := self.venv, DummyVecEnv) and "step" not in vars(venv):
                self._in_process.actions = actions
                outcome = self._step_members()
            else:
                outcome = self._watching_members(self.venv.step, actions)
        except ValueError as error:
            if str(error).startswith("too many values to unpack (expected 5"):
                raise ValueError(
                    "step() must return five values. If it also returns a cost, as in Safety-Gymnasium, wrap "
                    "it in rl_plugins.envs.CostInInfo, inside any Monitor."
                ) from error
            raise
        return self._settled(*outcome)

    def step_async(self, actions: np.ndarray) -> None:
        self._watching_members(lambda: self.venv.step_async(actions))

    def step_wait(self) -> Any:
        # Looked up late, since it may be stood in for.
        return self._settled(*self._watching_members(lambda: self.venv.step_wait()))

    def _watching_members(self, step: Callable[..., Any], *arguments: Any) -> Any:
        """SB3's ``VecEnv``s and ``VecNormalize`` all change episodes' ends before anyone sees them."""
        methods: list[tuple[Any, str, Any]] = []
        if (workers := self._workers) is not None and "step_wait" not in vars(workers):
            methods += [(workers, "step_async", self._start_workers)]
            methods += [(workers, "step_wait", self._finish_workers)]
        elif is_untouched(inner := self._in_process, DummyVecEnv):
            methods.append((inner, "step_wait", self._step_members))
        elif inner is not None:
            for index, env in enumerate(inner.envs):
                methods.append((env, "step", partial(self._step_member, index, env, env.step)))
        with standing_in(methods):
            if (below := self._below_normalizer) is None:
                return step(*arguments)
            with standing_in([(below, "step_wait", partial(_keeping_finals, below.step_wait))]):
                return step(*arguments)

    def _start_workers(self, actions: np.ndarray) -> None:
        """Have the workers step without resetting, which their own command for a step does at once."""
        workers = self._workers
        for remote, action in zip(workers.remotes, actions, strict=True):
            remote.send(("env_method", ("step", (action,), {})))
        workers.waiting = True

    def _finish_workers(self) -> Any:
        """What a ``SubprocVecEnv``'s ``step_wait`` gives."""
        workers = self._workers
        observations, rewards, terminated, truncated, infos = zip(
            *(remote.recv() for remote in workers.remotes), strict=True
        )
        workers.waiting, seen, dones = False, list(observations), np.logical_or(terminated, truncated)
        for index, info in enumerate(infos):
            info["TimeLimit.truncated"] = truncated[index] and not terminated[index]
            if dones[index]:
                self._summaries[index] = info.get("episode")
            elif "episode" in info and _is_same_summary(info["episode"], self._summaries.get(index)):
                del info["episode"]  # Monitor left it in a dict that the environment reuses
            if self._has_method and info["TimeLimit.truncated"]:
                info[_FINAL_MASK] = workers.env_method(masks.METHOD, indices=index)[0]
        ended, workers.reset_infos = np.flatnonzero(dones).tolist(), list(workers.reset_infos)
        for index, start in zip(ended, workers.env_method("reset", indices=ended), strict=True):
            infos[index][FINAL] = seen[index]
            seen[index], workers.reset_infos[index] = start
        return _stacked(seen, workers.observation_space), np.stack(rewards), dones, infos

    def _step_members(self) -> Any:
        """What a ``DummyVecEnv``'s ``step_wait`` gives. Its deep copies take as long as a simple step."""
        inner, infos = self._in_process, []
        store, rewards, dones = inner.buf_obs, inner.buf_rews, inner.buf_dones
        for index, env in enumerate(inner.envs):
            seen, rewards[index], terminated, truncated, info = self._step_member(
                index, env, env.step, inner.actions[index]
            )
            if info and not _IMMUTABLE.issuperset(map(type, info.values())):
                info = deepcopy(info)
            info["TimeLimit.truncated"] = truncated and not terminated
            dones[index] = is_done = terminated or truncated
            if is_done:
                info[FINAL] = seen
                seen, inner.reset_infos[index] = env.reset()
            for key, part in store.items():
                part[index] = seen if key is None else seen[key]
            infos.append(info)
        inner.buf_infos[:] = infos
        if None in store and not store[None].dtype.hasobject:
            return store[None].copy(), rewards.copy(), dones.copy(), infos
        copies = {key: deepcopy(x) if x.dtype.hasobject else x.copy() for key, x in store.items()}
        return dict_to_obs(inner.observation_space, type(store)(copies)), rewards.copy(), dones.copy(), infos

    def _step_member(self, index: int, env: Any, step: Callable[..., Any], action: Any) -> Any:
        observation, reward, terminated, truncated, info = step(action)
        info = dict(info)
        if terminated or truncated:
            observation, self._summaries[index] = deepcopy(observation), info.get("episode")
            if self._has_method and not terminated:
                info[_FINAL_MASK] = deepcopy(masks.read_masks(env))
            elif masks.INFO_KEY in info:
                info[masks.INFO_KEY] = deepcopy(info[masks.INFO_KEY])
        elif "episode" in info and any(info["episode"] is x for x in self._summaries.values()):
            del info["episode"]  # Monitor left it in a dict that the environment reuses
        return observation, reward, terminated, truncated, info

    def _settled(self, observation: Any, rewards: np.ndarray, dones: np.ndarray, infos: Any) -> Any:
        if self._copies:
            observation = observation if self._is_tidied else deepcopy(observation)
            rewards, dones, infos = np.array(rewards), np.array(dones), [dict(info) for info in infos]
        if self._compares:
            require_outermost(self.normalizer, observation, rewards)
        if self._mask_key is not None:
            self._require_same_masks(observation)
        for index, info in enumerate(infos):
            if FINAL in info and not dones[index]:  # left over from an earlier episode
                del info[FINAL]
                info.pop("episode", None)
        if self._info_masks is not None:
            self._info_masks = masks.masks_in(masks.present_infos(self.venv, dones, infos))
        elif self._reads_infos and masks.INFO_KEY in infos[0] and masks.infos_have_masks(self, infos):
            raise ValueError(masks.MISSING_FROM_INFO)
        return observation, rewards, dones, infos

    def _require_same_masks(self, observation: Any) -> None:
        """The mask in the observation is the one that is used."""
        allowed = masks.as_mask(masks.read_masks(self.venv), self.action_space, self.num_envs).numpy()
        if ((observation[self._mask_key] != 0) & ~allowed).any():
            raise ValueError(
                f"The observation's {self._mask_key!r} allows an action that action_masks() forbids. Have it "
                "hold both masks, or pass use_masking=False to ignore action_masks()."
            )

    def action_masks(self) -> Tensor | None:
        """The actions that the environments allow now."""
        if not self.has_masks:
            return None
        given = masks.read_masks(self.venv) if self._has_method else self._info_masks
        return masks.as_mask(given, self.action_space, self.num_envs)

    def next_masks(self, dones: np.ndarray, infos: Any) -> Tensor:
        """The actions that were allowed where the last step led, even if an episode ended there."""
        found = self.action_masks().numpy().copy()  # type: ignore[union-attr]
        for index in np.flatnonzero(dones).tolist():
            info, found[index] = infos[index], True  # no target reads the mask of a terminal state
            if not info.get("TimeLimit.truncated", False):
                continue
            if (final := info.get(_FINAL_MASK, info.get(masks.INFO_KEY))) is None:
                raise ValueError(
                    f"A {type(self.unwrapped).__name__} resets at a time limit before the last action mask "
                    f"can be read, and the target needs it. Put a copy in info[{masks.INFO_KEY!r}]."
                )
            if (allowed := masks.masks_in([{masks.INFO_KEY: final}])[0]).any():
                found[index] = allowed
        return torch.from_numpy(found)


@contextmanager
def standing_in(methods: Sequence[tuple[Any, str, Any]]) -> Iterator[None]:
    """Within this, each ``(owner, name, function)`` replaces a method of one object."""
    replaced = []
    for owner, name, function in methods:
        replaced.append((vars(owner), name, vars(owner).get(name)))
        vars(owner)[name] = function
    try:
        yield
    finally:
        for attributes, name, own in reversed(replaced):
            del attributes[name]
            if own is not None:
                attributes[name] = own


def _has_stock_workers(env: VecEnv) -> bool:
    names = ("step_async", "step_wait")
    return all(getattr(getattr(env, x), "__func__", None) is getattr(SubprocVecEnv, x) for x in names)


def _is_same_summary(first: Any, second: Any) -> bool:
    """Whether two of ``Monitor``'s summaries are of one episode: they have its length and its time."""
    are_dicts = isinstance(first, dict) and isinstance(second, dict)
    return are_dicts and all(key in first and first[key] == second.get(key) for key in "lt")


def _keeping_finals(step_wait: Callable[[], Any]) -> Any:
    outcome = step_wait()
    for info in outcome[3]:
        if FINAL in info:
            info[ORIGINAL_FINAL] = deepcopy(info[FINAL])
    return outcome


def _stacked(observations: Sequence[Any], space: spaces.Space) -> Any:
    if (parts := parts_of(space)) is None:
        return np.stack(observations)
    stacked = {key: np.stack([each[key] for each in observations]) for key in parts}
    return tuple(stacked.values()) if isinstance(space, spaces.Tuple) else stacked
