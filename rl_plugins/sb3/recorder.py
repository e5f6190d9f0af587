"""Recording a ``VecEnv``'s transitions in TorchRL's layout."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper

from rl_plugins.data.layout import OBSERVED_KEY, OUTCOMES, RESERVED, require_free_names
from rl_plugins.recording import Recorder, StepRecorder
from rl_plugins.sb3.common.env.masks import INFO_KEY as MASK_KEY
from rl_plugins.sb3.common.env.stepping import VecTrueSteps

_TIME_LIMIT_KEY = "TimeLimit.truncated"


class VecRecorder(VecEnvWrapper):
    """Records whatever steps the environments, in training or evaluation, for ``load_recording``.

    The entries are those of TorchRL's collectors: the parts of a Dict observation keep their names, discrete
    values are indices from 0, and an episode's last transition holds its final observation. Action masks are
    kept as ``action_mask``, now and under ``next``. Also under ``next`` are ``reward_observed`` and every
    number in the first step's ``info``, such as a cost; a number is NaN where a later step lacks it.

    No step is lost without ``close``. Wrap ``VecNormalize`` around this, so that the data are raw.

    Args:
        folder: a new or empty folder.
        capacity: the most transitions to record. A step beyond it raises.
        info_keys: other entries of every step's ``info`` to keep under ``next``, such as arrays.
        use_masking: whether to keep the environment's ``action_masks()`` or ``info["action_mask"]``.
    """

    def __init__(
        self,
        venv: VecEnv,
        folder: str | Path,
        capacity: int,
        info_keys: Sequence[str] = (),
        *,
        use_masking: bool = True,
    ) -> None:
        if not isinstance(venv, VecEnv):
            raise TypeError(f"VecRecorder takes a VecEnv, as from make_vec_env; got {type(venv).__name__}.")
        super().__init__(venv)
        self.info_keys = (info_keys,) if isinstance(info_keys, str) else tuple(info_keys)
        space = self.observation_space
        self._spaces = dict(space.spaces) if isinstance(space, spaces.Dict) else {"observation": space}
        require_free_names(self._spaces)
        require_free_names(self.info_keys, taken=self._spaces)
        self.recorder = Recorder(folder, capacity)
        self._steps = StepRecorder(self.recorder)
        # Without this, a reset could overwrite an episode's final observation and mask.
        self._true_steps = VecTrueSteps(venv, reads_masks=use_masking and MASK_KEY not in self._spaces)
        self._number_keys: list[str] | None = None
        self._trajectories = np.full(self.num_envs, -1)

    def reset(self) -> Any:
        observation = self._true_steps.reset()
        self._arrive(observation, np.ones(self.num_envs, bool))
        return observation

    def step_async(self, actions: np.ndarray) -> None:
        if len(self._steps) + self.num_envs > self.recorder.capacity:
            self.flush()
            raise ValueError(
                f"The recording is full at capacity={self.recorder.capacity}. "
                "Leave room for the last rollout, which can run past the steps given to learn."
            )
        self._actions = _recorded(actions, self.action_space)
        self._true_steps.step_async(actions)

    def step_wait(self) -> Any:
        observation, rewards, dones, infos = self._true_steps.step_wait()
        following = self._entries(observation)
        for index in np.flatnonzero(dones):
            for key, final in self._entries(infos[index]["terminal_observation"]).items():
                following[key][index] = final
        truncated = dones & np.array([info.get(_TIME_LIMIT_KEY, False) for info in infos])
        outcomes = zip(OUTCOMES, (rewards, dones, dones & ~truncated, truncated), strict=True)
        following |= {key: np.array(value)[:, None] for key, value in outcomes}
        if self._true_steps.has_masks:
            following[MASK_KEY] = self._true_steps.next_masks(dones, infos).numpy()
        following = self._info_entries(infos) | following
        for env, info in enumerate(infos):
            if "taken_action" in info:  # a ShieldedEnv may have replaced the proposed one
                self._actions[env] = _recorded(info["taken_action"], self.action_space)
        step = {**self._current, "action": self._actions}
        self._steps.add(step | {("next", key): value for key, value in following.items()})
        self._arrive(observation, dones)
        return observation, rewards, dones, infos

    def flush(self) -> None:
        """Write the steps that are still in memory, so that another process can read them."""
        self._steps.flush()

    def close(self) -> None:
        try:
            self.flush()
        finally:
            super().close()

    def _info_entries(self, infos: Sequence[dict[str, Any]]) -> dict[Any, np.ndarray]:
        if self._number_keys is None:
            taken = {*RESERVED, *self._spaces, *self.info_keys, _TIME_LIMIT_KEY, OBSERVED_KEY, MASK_KEY}
            found = {key for info in infos for key, value in info.items() if _is_number(value)}
            self._number_keys = sorted(key for key in found - taken if isinstance(key, str) and key)
        entries = {
            key: np.array([_as_number(info.get(key)) for info in infos], np.float32)
            for key in self._number_keys
        }
        entries[OBSERVED_KEY] = np.array([bool(info.get(OBSERVED_KEY, True)) for info in infos])
        for key in self.info_keys:
            if key == OBSERVED_KEY or (key == MASK_KEY and self._true_steps.has_masks):
                continue
            if lacking := [info for info in infos if key not in info]:
                raise ValueError(f"info_keys has {key!r}, but a step's info has only {list(lacking[0])}.")
            entries[key] = np.array([info[key] for info in infos])
            if entries[key].dtype.kind not in "biuf":
                raise TypeError(f"A recording holds numbers only, but info[{key!r}] is {infos[0][key]!r}.")
        return entries

    def _entries(self, observation: Any) -> dict[Any, np.ndarray]:
        parts = (
            observation if isinstance(self.observation_space, spaces.Dict) else {"observation": observation}
        )
        return {key: _recorded(parts[key], space) for key, space in self._spaces.items()}

    def _arrive(self, observation: Any, is_first: np.ndarray) -> None:
        fresh = self._trajectories.max() + is_first.cumsum()
        self._trajectories = np.where(is_first, fresh, self._trajectories)
        labels = {"is_init": is_first[:, None].copy(), ("collector", "traj_ids"): self._trajectories}
        self._current = self._entries(observation) | labels
        if (mask := self._true_steps.action_masks()) is not None:
            self._current[MASK_KEY] = mask.numpy()


def _is_number(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.size == 1 and value.dtype.kind in "biuf"
    return isinstance(value, int | float)


def _as_number(value: Any) -> float:
    return float(np.asarray(value).item()) if _is_number(value) else np.nan


def _recorded(value: Any, space: spaces.Space) -> np.ndarray:
    """A copy, since environments may reuse their arrays, counted from 0 as TorchRL's specs are."""
    copy = np.array(value, space.dtype)
    return copy - space.start if isinstance(space, spaces.Discrete | spaces.MultiDiscrete) else copy
