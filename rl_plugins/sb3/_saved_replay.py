"""Saving and loading SB3's replay buffers, and resuming into one."""

import pickle
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.preprocessing import get_action_dim, get_obs_shape
from stable_baselines3.her import HerReplayBuffer

from rl_plugins.sb3._files import BUFFER, FORMAT_VERSION, check_format, damaged, name_of, reading, replacing
from rl_plugins.sb3._sizes import stores_plain_arrays


class SavedReplay(OffPolicyAlgorithm):
    """Apart from ``SavedAlgorithm``, since RL Zoo saves the buffer of whatever has these methods."""

    def save_replay_buffer(self, path: Any) -> None:
        """As in SB3. If this fails or is cut short, a file that was at ``path`` is still whole."""
        vars(self.replay_buffer)["format_version"] = FORMAT_VERSION
        with replacing(path, "pkl") as file:
            super().save_replay_buffer(file)

    def load_replay_buffer(self, path: Any, truncate_last_traj: bool = True) -> None:
        with reading(path, "pkl", BUFFER) as file:
            try:
                super().load_replay_buffer(file, truncate_last_traj)
            except (EOFError, pickle.UnpicklingError) as error:
                raise damaged(file, str(error)) from error
            except AssertionError as error:
                raise ValueError(f"{name_of(file)} cannot be used: {error}.") from error
        buffer: Any = self.replay_buffer
        check_format(file, getattr(buffer, "format_version", 1))
        if _layout(buffer) != _layout(self):
            raise ValueError(
                f"{name_of(file)} holds transitions of {buffer.observation_space} and {buffer.action_space}, "
                f"but this model is for {self.observation_space} and {self.action_space}."
            )
        if not self._stands_at_the_end_of(buffer):
            self._last_obs = None  # the next learn() resets the environments, and joins nothing to this data

    def _stands_at_the_end_of(self, buffer: ReplayBuffer) -> bool:
        """Whether the environments are where the buffer's newest transitions left them."""
        if not buffer.size():
            return True
        now = self._last_obs if self._vec_normalize_env is None else self._last_original_obs
        if now is None or buffer.n_envs != self.n_envs or not stores_plain_arrays(type(buffer)):
            return False
        shared = buffer.optimize_memory_usage
        store, row = (
            (buffer.observations, buffer.pos) if shared else (buffer.next_observations, buffer.pos - 1)
        )
        pairs = [(store[key], part) for key, part in now.items()] if isinstance(now, dict) else [(store, now)]
        going_on = buffer.dones[buffer.pos - 1] == 0
        return all(
            np.array_equal(stored[row][going_on].ravel(), part[going_on].astype(stored.dtype).ravel())
            for stored, part in pairs
        )

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: Any = None,
        reset_num_timesteps: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        buffer = self.replay_buffer
        if buffer is not None and buffer.n_envs != self.n_envs:
            raise ValueError(
                f"The replay buffer is for {buffer.n_envs} environments, but there are {self.n_envs}."
            )
        if buffer is not None and buffer.size() and (reset_num_timesteps or self._last_obs is None):
            if isinstance(buffer, HerReplayBuffer):  # or goals would be drawn from across the reset
                buffer.truncate_last_trajectory()
            elif buffer.optimize_memory_usage:  # the reset overwrites the newest next observation
                buffer.dones[buffer.pos - 1] = True
        return super()._setup_learn(total_timesteps, callback, reset_num_timesteps, *args, **kwargs)


def _layout(owner: Any) -> tuple[Any, ...]:
    actions = owner.action_space
    return get_obs_shape(owner.observation_space), get_action_dim(actions), hasattr(actions, "n")
