"""SB3's rollout buffers, with what the Option-Critic loss needs besides."""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from tensordict import TensorDict

from rl_plugins.learner.batch import FlatBatch, as_tensordict
from rl_plugins.sb3._bridge import Observation, as_tensor, observation_leaves, observation_tensors


class OptionRolloutBuffer(RolloutBuffer):
    """Also keeps options and true next observations. The loss computes values and returns itself."""

    def reset(self) -> None:
        super().reset()
        shape = (self.buffer_size, self.n_envs)
        self.options, self.previous_options = np.zeros((2, *shape), np.int64)
        self.switched, self.dones, self.terminated = np.zeros((3, *shape), bool)
        observations: Any = self.observations
        self.next_observations: Any = (
            {key: np.zeros_like(part) for key, part in observations.items()}
            if isinstance(observations, dict)
            else np.zeros_like(observations)
        )

    def add_step(
        self,
        observation: Observation,
        episode_start: np.ndarray,
        previous_option: np.ndarray,
        decision: tuple[np.ndarray, ...],
        outcome: tuple[Any, np.ndarray, np.ndarray, list[dict[str, Any]]],
    ) -> None:
        """Store a ``decision`` of (actions, options, switched) and its ``outcome``, from ``VecEnv.step``."""
        row = self.pos
        actions, self.options[row], self.switched[row] = decision
        following, self.rewards[row], self.dones[row], infos = outcome
        self.previous_options[row], self.episode_starts[row] = previous_option, episode_start
        _write(self.observations, row, observation)
        _write(self.actions, row, actions)
        _write(self.next_observations, row, following)
        for env in np.flatnonzero(self.dones[row]):
            self.terminated[row, env] = not infos[env].get("TimeLimit.truncated", False)
            if not self.terminated[row, env]:
                _write(self.next_observations, (row, env), infos[env]["terminal_observation"])
        self.pos += 1
        self.full = self.pos == self.buffer_size

    def as_batch(self, epsilon: float) -> FlatBatch:
        """The rollout, ``[time, env]``."""
        shape, space, device = (self.buffer_size, self.n_envs), self.observation_space, self.device
        arrays: dict[Any, Any] = {
            **observation_leaves(observation_tensors(self.observations, space, shape, device)),
            "action": self.actions if isinstance(self.action_space, spaces.Box) else self.actions[..., 0],
            "option": self.options,
            "previous_option": self.previous_options,
            "option_switched": self.switched,
            "option_epsilon": np.full(shape, epsilon, np.float32),
            "is_init": self.episode_starts > 0,
            **observation_leaves(observation_tensors(self.next_observations, space, shape, device), "next"),
            ("next", "reward"): self.rewards,
            ("next", "done"): self.dones,
            ("next", "terminated"): self.terminated,
        }
        leaves = {key: as_tensor(array, device) for key, array in arrays.items()}
        return FlatBatch(leaves, shape, ("time", None))

    def as_tensordict(self, epsilon: float) -> TensorDict:
        """The same, as a TensorDict."""
        return as_tensordict(self.as_batch(epsilon))

    def keep_estimates(self, rollout: TensorDict) -> None:
        """Fill SB3's usual arrays from a rollout to which the loss has added advantages."""
        self.values, self.returns, self.advantages, self.log_probs = (
            rollout[key].reshape(rollout.shape).cpu().numpy()
            for key in ("state_value", "value_target", "advantage", "action_log_prob")
        )


class DictOptionRolloutBuffer(OptionRolloutBuffer, DictRolloutBuffer):
    """For Dict observations."""


def _write(store: Any, index: Any, observation: Any) -> None:
    if isinstance(store, dict):
        for key, part in store.items():
            _write(part, index, observation[key])
    else:
        store[index] = np.reshape(observation, store[index].shape)
