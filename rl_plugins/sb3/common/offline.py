"""Learning from a dataset, with no environment."""

from collections.abc import Sequence
from contextlib import closing
from typing import Any, Self

import numpy as np
from stable_baselines3.common.utils import configure_logger
from tensordict import NestedKey

from rl_plugins._util.spaces import mask_size, module_name
from rl_plugins.recipes.offline.checking import Steps, checked_steps, require_observed_rewards
from rl_plugins.recipes.offline.reading import Dataset, DatasetReader
from rl_plugins.recipes.offline.storing import require_room, store_steps, trajectory_ends
from rl_plugins.recipes.offline.updates import LOG_INTERVAL, PESSIMISM, OfflinePlan
from rl_plugins.sb3.common.buffers import replay
from rl_plugins.sb3.common.env.spaces import parts_of, tidy_action, tidy_observation
from rl_plugins.sb3.common.off_policy import OffPolicy


class ModelReader(DatasetReader):
    """Reads a dataset of the environment's own spaces, which the model may have converted."""

    def __init__(self, model: OffPolicy) -> None:
        recipe, reads_masks = model.recipe, model.use_masking and model.action_mask_key is None
        super().__init__(recipe.problem, recipe.needs().info_keys, reads_masks)
        self.env_spaces = model._original_spaces

    def observation_keys(self, part: str | None) -> Sequence[NestedKey]:
        own = parts_of(self.env_spaces[0]) if self.env_spaces else None
        return super().observation_keys({module_name(key): str(key) for key in own or ()}.get(part, part))  # type: ignore[arg-type]

    def from_gymnasium(self, observations: Any) -> Any:
        if self.env_spaces is None:
            return observations
        parts = parts_of(self.env_spaces[0]) or {}
        found = observations.keys() if isinstance(observations, dict) else set()
        if bool(parts) != bool(found) or parts.keys() - found:
            raise ValueError(
                f"The dataset's observations have the parts {list(found)}; expected {self.env_spaces[0]}."
            )
        return tidy_observation(observations, self.env_spaces[0])

    def actions_from_gymnasium(self, actions: Any) -> Any:
        return actions if self.env_spaces is None else tidy_action(actions, self.env_spaces[1])


class Offline(OffPolicy):
    """An off-policy class that can also learn from a dataset."""

    def learn_offline(
        self,
        data: Any,
        gradient_steps: int,
        *,
        pessimism: float = PESSIMISM,
        log_interval: int | None = LOG_INTERVAL,
        tb_log_name: str | None = None,
        progress_bar: bool = False,
    ) -> Self:
        """Add a log to the replay buffer, take ``gradient_steps`` updates, and return the model.

        Schedules run from start to end over these updates. ``learn`` can follow, and keeps the log. A ``DQN``
        or ``SAC`` that was given no ``learning_rate`` uses 0.001 here. The DQN family's target moves as often
        as online, or about 100 times in the call if that is more often.

        Args:
            data: a TensorDict in TorchRL's layout, the folder of a recording or a Minari data set; or a dict
                of the arrays ``observations``, ``actions``, ``rewards``, ``next_observations``, and any
                ``terminated`` and ``infos``, such as ``{"cost": costs}``; or None to train on what the buffer
                holds. Values are in the environment's own units, but a TensorDict counts discrete ones from
                0. If any of it is malformed, none is stored.
            pessimism: how strongly to keep to the actions that the log took. It biases the values, so pass 0
                to estimate returns from a log that tries every action.
            log_interval: the updates between two logs.
        """
        plan = OfflinePlan(gradient_steps, pessimism, log_interval, progress_bar)
        self.recipe.check_offline(plan.gradient_steps)
        self._use_normalization()
        with self._interruptible():
            self._check_stored_rewards()
            if data is not None:
                steps = self._store_dataset(ModelReader(self).read(data))
                if (normalizer := self._vec_normalize_env) is not None and normalizer.training:
                    _update_statistics(normalizer, steps)
            elif not self._own_buffer().size():
                raise ValueError("The replay buffer is empty, so learn_offline needs a dataset.")
            if not self._custom_logger:
                name = tb_log_name or f"{self._name}_offline"
                self._logger = configure_logger(self.verbose, self.tensorboard_log, name)
            with closing(
                plan.follow(self.recipe.offline_updates(plan.gradient_steps, plan.pessimism))
            ) as updates:
                for logs_are_due in updates:
                    if self._interruption.is_pending:
                        raise KeyboardInterrupt
                    self.train(1, self.batch_size)
                    if logs_are_due:
                        self._record_diagnostics()
                        self.logger.dump(self._n_updates)
        return self

    def _store_dataset(self, dataset: Dataset) -> Steps:
        """Store all of ``dataset`` or, if any of it is malformed, none."""
        buffer, needs = self._own_buffer(), self.recipe.needs()
        if self.optimize_memory_usage or not buffer.handle_timeout_termination:
            raise ValueError(
                "With optimize_memory_usage=True or handle_timeout_termination=False, a buffer cannot hold "
                "separate steps."
            )
        steps = checked_steps(dataset, self.recipe.problem, needs, self._mask_key)
        require_observed_rewards(steps.get("reward_observed", True), needs, type(self).__name__, "dataset")
        require_room(buffer, steps, self._stores_masks)
        if "next_action_masks" in steps:
            replay.keep_action_masks(buffer, mask_size(self.action_space))
            self._masks_from_env = True
        replay.cut_trajectories(buffer := self._own_buffer())
        store_steps(buffer, steps)
        self.recipe.learn_constraints(steps)
        return steps


def _update_statistics(normalizer: Any, steps: Steps) -> None:
    """As if ``VecNormalize`` had seen the steps."""
    if normalizer.norm_obs and isinstance(normalizer.obs_rms, dict):
        for key, moments in normalizer.obs_rms.items():
            moments.update(steps["observations"][key])
    elif normalizer.norm_obs:
        normalizer.obs_rms.update(steps["observations"])
    if normalizer.norm_reward:
        returns, so_far = [], 0.0
        for reward, is_end in zip(steps["rewards"].tolist(), trajectory_ends(steps), strict=True):
            returns.append(reward + normalizer.gamma * so_far)
            so_far = 0.0 if is_end else returns[-1]
        normalizer.ret_rms.update(np.array(returns))
