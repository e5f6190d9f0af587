"""Learning from a log, with no environment."""

from collections.abc import Iterable
from contextlib import closing
from typing import Any, TypeVar

import numpy as np
from stable_baselines3.common.utils import configure_logger

from rl_plugins._plain import plain_scalars
from rl_plugins._util.spaces import action_sizes, mask_size
from rl_plugins.recipes.base.settings import COUNT, WEIGHT, WHOLE_FROM_0, require
from rl_plugins.sb3.common.datasets import Log, read_log
from rl_plugins.sb3.common.log_storage import checked_steps, store_steps, trajectory_ends
from rl_plugins.sb3.common.off_policy import OffPolicy
from rl_plugins.sb3.common.replay import check_stored_rewards, keep_action_masks, require_observed_rewards

Self = TypeVar("Self", bound="Offline")


class Offline(OffPolicy):
    """An off-policy class that can also learn from a log."""

    def learn_offline(
        self: Self,
        data: Any,
        gradient_steps: int,
        *,
        pessimism: float = 1.0,
        log_interval: int | None = 1000,
        tb_log_name: str | None = None,
        progress_bar: bool = False,
    ) -> Self:
        """Add a log to the replay buffer, take ``gradient_steps`` updates, and return the model.

        Schedules run from start to end over these updates. ``learn`` can follow, and keeps the log. A ``DQN`` or
        ``SAC`` that was given no ``learning_rate`` uses 0.001 here. The DQN family's target moves as often as
        online, or about 100 times in the call if that is more often.

        Args:
            data: a TensorDict in TorchRL's layout, the folder of a recording or a Minari data set; or None to
                train on what the buffer holds. Values are in the environment's own units, but a TensorDict counts
                discrete ones from 0. If any of it is malformed, none is stored.
            pessimism: how strongly to keep to the actions that the log took. It biases the values, so pass 0
                to estimate returns from a log that tries every action.
            log_interval: the updates between two logs.
        """
        gradient_steps, pessimism, log_interval = plain_scalars((gradient_steps, pessimism, log_interval))
        require("gradient_steps", gradient_steps, WHOLE_FROM_0)
        require("pessimism", pessimism, WEIGHT)
        if log_interval is not None:
            require("log_interval", log_interval, COUNT)
        self._use_normalization()
        with self._interruptible():
            check_stored_rewards(self)
            if data is not None:
                steps = store_log(self, read_log(self, data, self._log_extras()))
                if (normalizer := self._vec_normalize_env) is not None and normalizer.training:
                    _update_statistics(normalizer, steps)
            elif not self._own_buffer().size():
                raise ValueError("The replay buffer is empty, so learn_offline needs a log.")
            if not self._custom_logger:
                name = tb_log_name or f"{self._name}_offline"
                self._logger = configure_logger(self.verbose, self.tensorboard_log, name)
            with closing(self.recipe.offline_updates(gradient_steps, pessimism)) as updates:
                for done in with_progress_bar(updates, gradient_steps) if progress_bar else updates:
                    if self._interruption.is_pending:
                        raise KeyboardInterrupt
                    self.train(1, self.batch_size)
                    if log_interval and (done % log_interval == 0 or done == gradient_steps):
                        self._record_diagnostics()
                        self.logger.dump(self._n_updates)
        return self

    def _log_extras(self) -> dict[str, str]:
        """What a log may have beside the transitions: its name here, and its key in a step's info."""
        extras = {"reward_observed": "reward_observed"} | dict(
            zip(["costs"], self.recipe.needs().info_keys, strict=False)
        )
        has_masks = self.use_masking and self.action_mask_key is None and action_sizes(self.action_space)
        return extras | ({"next_action_masks": "action_mask"} if has_masks else {})


def with_progress_bar(updates: Iterable[int], total: int) -> Iterable[int]:
    from tqdm.auto import tqdm

    return tqdm(updates, total=total)


def store_log(model: Offline, log: Log) -> dict[str, Any]:
    """Store all of ``log`` or, if any of it is malformed, none."""
    steps = checked_steps(model, log)
    require_observed_rewards(model, steps.get("reward_observed", True), "log")
    if "next_action_masks" in steps:
        keep_action_masks(model._own_buffer(), mask_size(model.action_space))
        model._masks_from_env = True
    elif model._stores_masks:
        raise ValueError(
            "This model learns with action masks, and the log has no ('next', 'action_mask'). Give the log "
            "its masks, or set model.use_masking = False."
        )
    store_steps(model, steps)
    return steps


def _update_statistics(normalizer: Any, steps: dict[str, Any]) -> None:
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
