"""SB3's PPO, on the recipe of the same name."""

from typing import Any

import stable_baselines3
import torch
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from rl_plugins import recipes
from rl_plugins.recipes.ppo import PPOSettings
from rl_plugins.sb3.actor_critic.algorithm import ActorCritic
from rl_plugins.sb3.common.settings import arguments, takes_settings

Settings = PPOSettings


class PPO(ActorCritic, stable_baselines3.PPO):
    """SB3's ``PPO``: the same arguments, defaults, policies and files.

    ``policy_kwargs={"state_dependent_std": True}`` makes a Gaussian policy's σ depend on the state.

    Args:
        **settings: the other fields of ``recipes.PPO.Settings``, such as ``action_mask_key`` and ``compile``.
    """

    recipe_class = recipes.PPO
    _name = "PPO"

    @takes_settings(Settings)
    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule = Settings.learning_rate,
        n_steps: int = Settings.n_steps,
        batch_size: int = Settings.batch_size,
        n_epochs: int = Settings.n_epochs,
        gamma: float = Settings.gamma,
        gae_lambda: float = Settings.gae_lambda,
        clip_range: float | Schedule = Settings.clip_range,
        clip_range_vf: float | Schedule | None = Settings.clip_range_vf,
        normalize_advantage: bool = Settings.normalize_advantage,
        ent_coef: float | Schedule = Settings.ent_coef,
        vf_coef: float = Settings.vf_coef,
        max_grad_norm: float | None = Settings.max_grad_norm,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        rollout_buffer_class: type[RolloutBuffer] | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        target_kl: float | None = Settings.target_kl,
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
