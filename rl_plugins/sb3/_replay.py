"""From SB3's replay buffer to the learner's batches."""

from typing import Any

from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.her import HerReplayBuffer

from rl_plugins.functional import anneal
from rl_plugins.learner.batch import FlatBatch
from rl_plugins.sb3._base import LearnerAlgorithm
from rl_plugins.sb3._bridge import as_tensor, observation_leaves, observation_tensors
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
        normalizer = self._vec_normalize_env
        with self._updating():
            for _ in range(gradient_steps):
                if not isinstance(buffer, IndexedReplayBuffer):
                    self._update(self._as_batch(buffer.sample(batch_size, env=normalizer), {}))
                    continue
                draw = buffer.draw(batch_size, self._importance_exponent())
                batch = self._as_batch(buffer.samples_at(draw, normalizer), self._extra_entries(buffer, draw))
                buffer.update_priorities(draw, self._update(batch).priority)  # type: ignore[arg-type]

    def _can_run_ahead(self) -> bool:
        return super()._can_run_ahead() and not self.prioritized  # the next draw needs the errors

    def _importance_exponent(self) -> float:
        return anneal(self.prioritized_beta, 1.0, 1 - self._current_progress_remaining)

    def _extra_entries(self, buffer: IndexedReplayBuffer, draw: Draw) -> dict[Any, Any]:
        return {} if draw.importance is None else {"priority_weight": draw.importance}

    def _as_batch(self, samples: Any, extra: dict[Any, Any]) -> FlatBatch:
        shape, space, device = (len(samples.actions),), self.observation_space, self.device
        terminated, actions = samples.dones.bool(), samples.actions
        leaves = {
            **observation_leaves(observation_tensors(samples.observations, space, shape, device)),
            "action": actions.long() if isinstance(self.action_space, spaces.Discrete) else actions,
            **observation_leaves(
                observation_tensors(samples.next_observations, space, shape, device), "next"
            ),
            ("next", "reward"): samples.rewards,
            ("next", "done"): terminated,
            ("next", "terminated"): terminated,
        }
        if getattr(samples, "discounts", None) is not None:
            leaves["n_step_discount"] = samples.discounts
        for key, value in extra.items():
            leaves[key] = as_tensor(value, device)
        return FlatBatch(leaves, shape)

    def _record_diagnostics(self) -> None:
        super()._record_diagnostics()
        buffer = self._own_buffer()
        self.logger.record("rollout/buffer_size", buffer.size() * buffer.n_envs)
        if self.prioritized:
            self.logger.record("train/prioritized_beta", self._importance_exponent())

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_adopted"]
