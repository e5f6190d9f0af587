"""From SB3's replay buffer to the learner's batches."""

from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.her import HerReplayBuffer
from tensordict import TensorDict

from rl_plugins.functional import anneal
from rl_plugins.sb3._base import LearnerAlgorithm
from rl_plugins.sb3._bridge import observation_tensors
from rl_plugins.sb3._replay_buffers import Draw, IndexedDictReplayBuffer, IndexedReplayBuffer, as_indexed
from rl_plugins.sb3._saved_replay import SavedReplay


class ReplayTraining(LearnerAlgorithm, SavedReplay):
    """Owns the replay buffer, and trains on uniform or prioritized samples of it."""

    prioritized = False
    prioritized_alpha: float
    prioritized_beta = 1.0
    prioritized_eps: float

    def _make_buffer(self) -> ReplayBuffer:
        is_dict = isinstance(self.observation_space, spaces.Dict)
        kind: Any = self.replay_buffer_class or (IndexedDictReplayBuffer if is_dict else IndexedReplayBuffer)
        return kind(
            self.buffer_size,
            self.observation_space,
            self.action_space,
            device=self.device,
            n_envs=self.n_envs,
            optimize_memory_usage=self.optimize_memory_usage,
            **self.replay_buffer_kwargs,
            **({"env": self.env} if issubclass(kind, HerReplayBuffer) else {}),
        )

    def _adopt_buffer(self, buffer: ReplayBuffer) -> None:
        """Make a new or loaded buffer this model's. It may come from SB3, or from other settings."""
        window = (self.n_steps, self.gamma)
        if isinstance(buffer, NStepReplayBuffer) and self.n_steps == 1 and self.replay_buffer_class:
            window = (buffer.n_steps, buffer.gamma)
        if type(buffer) in (ReplayBuffer, DictReplayBuffer, NStepReplayBuffer):
            buffer = as_indexed(buffer)
        if isinstance(buffer, IndexedReplayBuffer):
            self._complete_buffer(buffer)
            buffer.configure(
                *window, (self.prioritized_alpha, self.prioritized_eps) if self.prioritized else None
            )
        elif self._needs_own_buffer() or self.n_steps not in (1, getattr(buffer, "n_steps", 1)):
            raise TypeError(
                f"A {type(buffer).__name__} cannot give {type(self).__name__} priorities, n-step returns or "
                "bootstrap masks. Do without those (n_steps=1), or leave replay_buffer_class unset."
            )
        self.replay_buffer = buffer
        self._adopted = (buffer, self.n_steps, self.gamma, self.prioritized)

    def _own_buffer(self) -> Any:
        """The replay buffer, adopted again if it or the settings were changed on the live model."""
        assert self.replay_buffer is not None
        if self._adopted != (self.replay_buffer, self.n_steps, self.gamma, self.prioritized):
            self._adopt_buffer(self.replay_buffer)
        return self.replay_buffer

    def _needs_own_buffer(self) -> bool:
        return self.prioritized

    def _complete_buffer(self, buffer: IndexedReplayBuffer) -> None:
        """Add what this algorithm needs and the buffer lacks."""

    def load_replay_buffer(self, path: Any, truncate_last_traj: bool = True) -> None:
        """Load a buffer saved by this package or by SB3. If it does not fit, the current one is kept."""
        current = self.replay_buffer
        try:
            super().load_replay_buffer(path, truncate_last_traj)
            loaded: Any = self.replay_buffer
        finally:
            self.replay_buffer = current
        self._adopt_buffer(loaded)

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Take ``gradient_steps`` updates, each on a new sample."""
        buffer = self._own_buffer()
        with self._timed("optimizing"):
            self._prepare_updates()
            for _ in range(gradient_steps):
                if not isinstance(buffer, IndexedReplayBuffer):
                    self._update(
                        self._as_tensordict(buffer.sample(batch_size, env=self._vec_normalize_env), {})
                    )
                    continue
                draw = buffer.draw(batch_size, self._importance_exponent())
                samples = buffer.samples_at(draw, self._vec_normalize_env)
                result = self._update(self._as_tensordict(samples, self._extra_entries(buffer, draw)))
                buffer.update_priorities(draw, result.priority)  # type: ignore[arg-type]

    def _importance_exponent(self) -> float:
        return anneal(self.prioritized_beta, 1.0, 1 - self._current_progress_remaining)

    def _extra_entries(self, buffer: IndexedReplayBuffer, draw: Draw) -> dict[Any, Any]:
        return {} if draw.importance is None else {"priority_weight": draw.importance}

    def _as_tensordict(self, samples: Any, extra: dict[Any, Any]) -> TensorDict:
        shape, space = samples.actions.shape[:1], self.observation_space
        terminated = samples.dones > 0
        following = {
            "observation": observation_tensors(samples.next_observations, space, shape, self.device),
            "reward": samples.rewards,
            "done": terminated,
            "terminated": terminated,
        }
        observation = observation_tensors(samples.observations, space, shape, self.device)
        action = samples.actions.long() if isinstance(self.action_space, spaces.Discrete) else samples.actions
        batch = TensorDict({"observation": observation, "action": action, "next": following}, shape)
        if getattr(samples, "discounts", None) is not None:
            batch.set("n_step_discount", samples.discounts)
        for key, value in extra.items():
            batch.set(key, torch.as_tensor(value, device=self.device))
        return batch

    def _record_diagnostics(self) -> None:
        super()._record_diagnostics()
        buffer = self._own_buffer()
        self.logger.record("rollout/buffer_size", buffer.size() * buffer.n_envs)
        if self.prioritized:
            self.logger.record("train/prioritized_beta", self._importance_exponent())

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_adopted"]
