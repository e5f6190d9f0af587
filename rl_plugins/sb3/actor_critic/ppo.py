"""SB3's PPO, trained by ``ClipPPOLoss``."""

from typing import Any

import stable_baselines3
import torch
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from rl_plugins.learner.graph.cache import Mode
from rl_plugins.objectives import ClipPPOLoss
from rl_plugins.sb3.actor_critic.policies import PolicyView
from rl_plugins.sb3.actor_critic.proximal import Proximal
from rl_plugins.sb3.actor_critic.rollouts import ActorCritic


class PPO(Proximal, ActorCritic, stable_baselines3.PPO):
    """SB3's ``PPO``: the same arguments, defaults and meanings, and these keyword additions.

    Args:
        max_grad_value: the largest gradient entry, or None.
        compile: True runs updates and acting as compiled graphs, and ``"trace"`` as traced ones.

    ``policy_kwargs={"state_dependent_std": True}`` makes a Gaussian policy's σ depend on the state.
    """

    _name = "PPO"

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule = 3e-4,
        n_steps: int = 2048,
        batch_size: int = 64,
        n_epochs: int = 10,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        clip_range: float | Schedule = 0.2,
        clip_range_vf: float | Schedule | None = None,
        normalize_advantage: bool = True,
        ent_coef: float = 0.0,
        vf_coef: float = 0.5,
        max_grad_norm: float = 0.5,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        rollout_buffer_class: type[RolloutBuffer] | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        target_kl: float | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        max_grad_value: float | None = None,
        compile: Mode = False,
    ) -> None:
        super().__init__(
            policy,
            env,
            learning_rate=learning_rate,
            n_steps=n_steps,
            batch_size=batch_size,
            n_epochs=n_epochs,
            gamma=gamma,
            gae_lambda=gae_lambda,
            clip_range=clip_range,
            clip_range_vf=clip_range_vf,
            normalize_advantage=normalize_advantage,
            ent_coef=ent_coef,
            vf_coef=vf_coef,
            max_grad_norm=max_grad_norm,
            use_sde=use_sde,
            sde_sample_freq=sde_sample_freq,
            rollout_buffer_class=rollout_buffer_class,
            rollout_buffer_kwargs=rollout_buffer_kwargs,
            target_kl=target_kl,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            policy_kwargs=policy_kwargs,
            verbose=verbose,
            seed=seed,
            device=device,
            _init_setup_model=_init_setup_model,
            compile=compile,
            max_grad_value=max_grad_value,
        )

    def _loss_parts(self) -> dict[str, Any]:
        return {"policy": self.policy, **self._clipping_arguments()}

    @staticmethod
    def _build_loss(policy: ActorCriticPolicy, **clipping: Any) -> ClipPPOLoss:  # type: ignore[override]
        view = PolicyView(policy)
        return ClipPPOLoss(view, view, **clipping)

    def train(self) -> None:
        """``n_epochs`` passes over the rollout, or fewer if ``target_kl`` stops them."""
        with self._updating():
            self._train_epochs(lambda: self._batches(self.batch_size))
