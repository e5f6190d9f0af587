"""TorchRL's side of a recipe that learns from a replay buffer."""

from typing import Any

import numpy as np
from tensordict import TensorDictBase

from rl_plugins._util.spaces import mask_size
from rl_plugins.data.transitions import NEXT_MASK
from rl_plugins.recipes.adapter.buffer import StoredTransitions
from rl_plugins.recipes.adapter.host import Host

_STEPS_PER_EPISODIC_BATCH = 16


class OffPolicyHost(Host):
    """Gives the recipe one step at a time, so that it trains as often under any collector's batch size."""

    _transitions: StoredTransitions | None = None
    _configured: tuple[Any, ...] = ()
    _new_steps = _new_episodes = 0  # since the last update

    @property
    def buffer(self) -> Any:  # type: ignore[override]
        return self.replay().buffer

    def replay(self) -> StoredTransitions:
        """The buffer, on the recipe's present settings."""
        recipe, replay = self.recipe, self._transitions
        if replay is None or replay.n_envs != self.problem.n_envs:
            replay = self._transitions = StoredTransitions(recipe.settings.buffer_size, self.problem)
        if self._configured != (wanted := (replay, recipe.sampling(), recipe.column_settings())):
            self._configured = wanted
            replay.configure(recipe.sampling())
            if self.problem.has_masks:
                replay.keep_action_masks(mask_size(self.problem.action_space))
            recipe.declare_columns(replay)
        return replay

    def _train_freq(self) -> tuple[int, str]:
        frequency = self.recipe.settings.train_freq
        count, unit = frequency if isinstance(frequency, tuple) else (frequency, "step")
        if unit not in ("step", "episode"):
            raise ValueError(f"The unit of train_freq must be 'step' or 'episode', got {unit!r}.")
        return count, unit

    def steps_per_batch(self) -> int:
        count, unit = self._train_freq()
        return count if unit == "step" else _STEPS_PER_EPISODIC_BATCH

    def learn(self, steps: TensorDictBase) -> None:
        recipe, replay, n_envs = self.recipe, self.replay(), self.problem.n_envs
        info_keys = [key for key in (*recipe.needs().info_keys, "reward_observed") if ("next", key) in steps]
        for step in steps.unbind(0):
            arrays = step.numpy()
            following = arrays["next"]
            reward, done, terminated = (following[key][:, 0] for key in ("reward", "done", "terminated"))
            if arrays["is_cut"].any():
                replay.cut_windows(arrays["is_cut"])
                recipe.on_reset()
            infos = [
                {
                    "TimeLimit.truncated": done[i] and not terminated[i],
                    **{k: following[k][i].item() for k in info_keys},
                }
                for i in range(n_envs)
            ]
            replay.add(arrays["observation"], following["observation"], arrays["action"], reward, done, infos)
            replay.complete_newest(columns := {key: step[key] for key in self._column_keys()})
            if self.policy.column_keys:
                recipe.on_choice(columns, arrays["is_init"])
            self.advance(reward, done, arrays["is_init"])
            recipe.on_step()
            self.update_if_due(done)

    def _column_keys(self) -> list[Any]:
        return [*self.policy.column_keys, *["action_mask", NEXT_MASK] * self.problem.has_masks]

    def update_if_due(self, done: np.ndarray) -> None:
        """After each step."""
        self._new_steps, self._new_episodes = self._new_steps + 1, self._new_episodes + int(done.sum())
        count, unit = self._train_freq()
        if (self._new_steps if unit == "step" else self._new_episodes) < count:
            return
        n_updates = self.recipe.updates_due(self._new_steps * self.problem.n_envs)
        self._new_steps = self._new_episodes = 0
        if n_updates > 0:
            self.set_learning_rates()
            self.recipe.update(n_updates, self.recipe.settings.batch_size)

    def finish(self) -> None:
        self.recipe.on_training_end()

    def logs(self) -> dict[str, float]:
        return super().logs() | {"rollout/buffer_size": len(self.buffer)}

    def state_dict(self) -> dict[str, Any]:
        pending = [self._new_steps, self._new_episodes]
        return super().state_dict() | {"pending": pending, "buffer": self.replay().state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._new_steps, self._new_episodes = state["pending"]
        self.replay().load_state_dict(state["buffer"])
