"""TorchRL's side of a recipe that learns from a replay buffer."""

from contextlib import closing
from typing import Any

import numpy as np
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from rl_plugins._util.spaces import mask_size
from rl_plugins.data.sizes import check_batch_size, check_buffer_size, observation_bytes, transition_bytes
from rl_plugins.data.transitions import NEXT_MASK
from rl_plugins.recipes.adapter.buffer import StoredTransitions
from rl_plugins.recipes.adapter.datasets import EntryReader
from rl_plugins.recipes.adapter.host import Host
from rl_plugins.recipes.adapter.specs import read_withheld_rewards
from rl_plugins.recipes.offline.checking import checked_steps, require_observed_rewards
from rl_plugins.recipes.offline.storing import require_room, store_steps
from rl_plugins.recipes.offline.updates import OfflinePlan

_STEPS_PER_EPISODIC_BATCH = 16


class OffPolicyHost(Host):
    """Gives the recipe one step at a time, so that it trains as often under any collector's batch size."""

    _transitions: StoredTransitions | None = None
    _configured: tuple[Any, ...] = ()
    _new_steps = _new_episodes = 0  # since the last update

    def __init__(self, env: EnvBase, *args: Any) -> None:
        read_withheld_rewards(env)
        super().__init__(env, *args)

    @property
    def buffer(self) -> Any:  # type: ignore[override]
        (replay := self.replay()).publish()
        return replay.buffer

    def check_sizes(self) -> None:
        settings, observations, actions = (
            self.recipe.settings,
            self.problem.observation_space,
            self.problem.action_space,
        )
        check_batch_size(settings.batch_size, observations, actions)
        stored, largest = transition_bytes(observations, actions), max(observation_bytes(observations))
        check_buffer_size(settings.buffer_size, stored, largest)

    def replay(self) -> StoredTransitions:
        """The buffer, on the recipe's present settings."""
        recipe, replay = self.recipe, self._transitions
        if replay is None or replay.n_envs != self.problem.n_envs:
            if replay is not None and replay.size():
                raise ValueError(
                    f"The buffer holds steps for {replay.n_envs} environments, and this batch has "
                    f"{self.problem.n_envs}. Build the recipe on as many as the collector has in all."
                )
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
        recipe, replay = self.recipe, self.replay()
        replay.require_unedited()
        for step in steps.unbind(0):
            arrays = step.numpy()
            following = arrays["next"]
            reward, done = (following[key][:, 0] for key in ("reward", "done"))
            if arrays["is_cut"].any():
                replay.cut_windows(arrays["is_cut"])
                recipe.on_reset()
            self.keep_constraints(arrays, infos := self.infos_of(arrays))
            replay.add(arrays["observation"], following["observation"], arrays["action"], reward, done, infos)
            replay.complete_newest(columns := {key: step[key] for key in self._column_keys()})
            if self.policy.column_keys:
                recipe.on_choice(columns, arrays["is_init"])
            self.advance(reward, done, arrays["is_init"])
            recipe.on_step()
            self.update_if_due(done)
        replay.publish()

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
            self.update(n_updates)

    def update(self, n_updates: int) -> None:
        """The recipe's ``update``, at the scheduled learning rate."""
        self.set_learning_rates()
        self.recipe.update(n_updates, self.recipe.settings.batch_size)

    def learn_offline(self, data: Any, plan: OfflinePlan, logger: Any) -> None:
        recipe, replay = self.recipe, self.replay()
        if not isinstance(replay, StoredTransitions):
            return super().learn_offline(data, plan, logger)
        recipe.check_offline(plan.gradient_steps)
        if data is not None:
            self._store_dataset(replay, data)
        elif not replay.size():
            raise ValueError("The replay buffer is empty, so learn_offline needs a dataset.")
        try:
            with closing(plan.follow(recipe.offline_updates(plan.gradient_steps, plan.pessimism))) as updates:
                for logs_are_due in updates:
                    self.update(1)
                    for name, value in self.logs().items() if logs_are_due and logger is not None else ():
                        logger.log_scalar(name, value, step=recipe.progress.updates)
        finally:
            self.policy.publish_progress()

    def _store_dataset(self, replay: StoredTransitions, data: Any) -> None:
        """Store all of ``data`` or, if any of it is malformed, none."""
        recipe, needs = self.recipe, self.recipe.needs()
        dataset = EntryReader(recipe, self.entries).read(data)
        steps = checked_steps(dataset, self.problem, needs, self.entries.mask_part)
        require_observed_rewards(steps.get("reward_observed", True), needs, type(recipe).__name__, "dataset")
        require_room(replay, steps, self.problem.has_masks)
        if "next_action_masks" in steps and not self.problem.has_masks:
            raise ValueError(
                "The dataset has action masks, and the recipe's environment has none. To ignore the "
                "dataset's, pass use_masking=False."
            )
        replay.require_unedited()
        replay.cut_windows()
        store_steps(replay, steps)
        replay.publish()
        recipe.learn_constraints(steps)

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
