"""Recording a ``VecEnv``'s transitions in TorchRL's layout."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from tensordict import TensorDict

from rl_plugins.data.layout import OUTCOMES, require_free_names
from rl_plugins.recording import Recorder
from rl_plugins.sb3.common.stepping import VecTrueSteps

_STEPS_PER_WRITE = 1000


class VecRecorder(VecEnvWrapper):
    """Records whatever steps the environments, in training or evaluation, for ``load_recording``.

    Call ``close`` or ``flush`` at the end. The entries are those of TorchRL's collectors: the parts of a
    Dict observation keep their names, discrete values are indices from 0, and an episode's last transition
    holds its final observation. Wrap ``VecNormalize`` around this, so that the data are raw.

    Args:
        folder: a new or empty folder.
        capacity: the most transitions to record. A step beyond it raises.
        info_keys: entries of every step's ``info`` to keep under ``next``, such as ``"reward_observed"``.
    """

    def __init__(
        self, venv: VecEnv, folder: str | Path, capacity: int, info_keys: Sequence[str] = ()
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
        self._true_steps = VecTrueSteps(venv)  # or a reset could overwrite a final observation
        self._steps: list[dict[Any, np.ndarray]] = []
        self._trajectories = np.full(self.num_envs, -1)

    def reset(self) -> Any:
        observation = self._true_steps.reset()
        self._arrive(observation, np.ones(self.num_envs, bool))
        return observation

    def step_async(self, actions: np.ndarray) -> None:
        if len(self.recorder) + (len(self._steps) + 1) * self.num_envs > self.recorder.capacity:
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
        truncated = dones & np.array([info.get("TimeLimit.truncated", False) for info in infos])
        outcomes = zip(OUTCOMES, (rewards, dones, dones & ~truncated, truncated), strict=True)
        following |= {key: np.array(value)[:, None] for key, value in outcomes}
        following |= {key: np.array([info[key] for info in infos]) for key in self.info_keys}
        step = {**self._current, "action": self._actions}
        self._steps.append(step | {("next", key): value for key, value in following.items()})
        self._arrive(observation, dones)
        if len(self._steps) >= _STEPS_PER_WRITE:
            self.flush()
        return observation, rewards, dones, infos

    def flush(self) -> None:
        """Write the steps that are still in memory."""
        if self._steps:
            stacked = {key: np.stack([step[key] for step in self._steps], 1) for key in self._steps[0]}
            tensors = {key: torch.from_numpy(value) for key, value in stacked.items()}
            self.recorder.extend(TensorDict(tensors, [self.num_envs, len(self._steps)]))
            self._steps = []

    def close(self) -> None:
        self.flush()
        super().close()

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


def _recorded(value: Any, space: spaces.Space) -> np.ndarray:
    """A copy, since environments may reuse their arrays, counted from 0 as TorchRL's specs are."""
    copy = np.array(value, space.dtype)
    return copy - space.start if isinstance(space, spaces.Discrete | spaces.MultiDiscrete) else copy
