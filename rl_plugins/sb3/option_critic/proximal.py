"""The recipe ``ProximalOptionCritic`` as an SB3 on-policy algorithm."""

from typing import Any, Self

import torch
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule

from rl_plugins import recipes
from rl_plugins.recipes.proximal_option_critic import ProximalOptionCriticSettings
from rl_plugins.sb3.common.settings import arguments, takes_settings
from rl_plugins.sb3.option_critic.base import OptionOnPolicy
from rl_plugins.sb3.option_critic.policies import MlpPolicy


class ProximalOptionCritic(OptionOnPolicy):
    """Proximal Option-Critic (Klissarov et al. 2017): PPO within each option, with a deliberation cost.

    Actions are ``Discrete``, ``MultiDiscrete`` or a ``Box``.
    ``predict`` returns the active option as its state: pass that back in, with ``episode_start``.

    Args:
        **settings: the fields of ``recipes.ProximalOptionCritic.Settings``.
    """

    recipe_class = recipes.ProximalOptionCritic
    _name = "ProximalOptionCritic"

    @takes_settings(ProximalOptionCriticSettings)
    def __init__(
        self,
        policy: str | type[MlpPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule = ProximalOptionCriticSettings.learning_rate,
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
        log_interval: int = 1,
        tb_log_name: str = "ProximalOptionCritic",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        return super().learn(
            total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar
        )
