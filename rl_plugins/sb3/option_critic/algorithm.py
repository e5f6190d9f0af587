"""The recipe ``OptionCritic`` as an SB3 on-policy algorithm."""

from typing import Any, Self

import torch
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule

from rl_plugins import recipes
from rl_plugins.recipes.option_critic import OptionCriticSettings
from rl_plugins.sb3.common.settings import arguments, takes_settings
from rl_plugins.sb3.option_critic.base import OptionOnPolicy
from rl_plugins.sb3.option_critic.policies import MlpPolicy


class OptionCritic(OptionOnPolicy):
    """Option-Critic (Bacon, Harb and Precup 2017) with a deliberation cost (Harb et al. 2018).

    Actions are ``Discrete``, ``MultiDiscrete`` or a ``Box``.
    ``predict`` returns the active option as its state: pass that back in, with ``episode_start``.

    Args:
        **settings: the fields of ``recipes.OptionCritic.Settings``.
    """

    recipe_class = recipes.OptionCritic
    _name = "OptionCritic"

    @takes_settings(OptionCriticSettings)
    def __init__(
        self,
        policy: str | type[MlpPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule = OptionCriticSettings.learning_rate,
        *,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        _init_setup_model: bool = True,
        **settings: Any,
    ) -> None:
        super().__init__(**arguments(locals()))

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 10,
        tb_log_name: str = "OptionCritic",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        return super().learn(
            total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar
        )
