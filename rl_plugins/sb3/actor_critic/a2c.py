"""SB3's A2C, on the recipe of the same name."""

from typing import Any

import stable_baselines3
import torch
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from rl_plugins import recipes
from rl_plugins.recipes.a2c import A2CSettings
from rl_plugins.sb3.actor_critic.algorithm import ActorCritic
from rl_plugins.sb3.common.settings import arguments, takes_settings

Settings = A2CSettings


class A2C(ActorCritic, stable_baselines3.A2C):
    """SB3's ``A2C``: the same arguments, defaults, policies and files.

    ``policy_kwargs={"state_dependent_std": True}`` makes a Gaussian policy's σ depend on the state.

    Args:
        **settings: the other fields of ``recipes.A2C.Settings``, such as ``loss_function`` and ``compile``.
    """

    recipe_class = recipes.A2C
    _name = "A2C"
    _added_policy_kwargs = ("optimizer_class", "optimizer_kwargs")

    @takes_settings(Settings)
    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule = Settings.learning_rate,
        n_steps: int = Settings.n_steps,
        gamma: float = Settings.gamma,
        gae_lambda: float = Settings.gae_lambda,
        ent_coef: float | Schedule = Settings.ent_coef,
        vf_coef: float = Settings.vf_coef,
        max_grad_norm: float | None = Settings.max_grad_norm,
        rms_prop_eps: float = Settings.rms_prop_eps,
        use_rms_prop: bool = Settings.use_rms_prop,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        rollout_buffer_class: type[RolloutBuffer] | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        normalize_advantage: bool = Settings.normalize_advantage,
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
