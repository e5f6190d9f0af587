"""SB3's A2C, trained by ``A2CLoss``."""

import math
from typing import Any

import stable_baselines3
import torch
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from rl_plugins.learner.graph.cache import Mode
from rl_plugins.objectives import A2CLoss
from rl_plugins.recipes.base.settings import DISTANCE
from rl_plugins.sb3.actor_critic.logs import TrainingLog
from rl_plugins.sb3.actor_critic.policies import PolicyView
from rl_plugins.sb3.actor_critic.rollouts import ActorCritic
from rl_plugins.sb3.common.arguments import pass_on
from rl_plugins.sb3.common.settings import setting


class A2C(ActorCritic, stable_baselines3.A2C):
    """SB3's ``A2C``: the same arguments, defaults and meanings, and these keyword additions.

    ``n_steps=1`` gives the online one-step actor-critic.

    Args:
        loss_function: the critic's, ``"l2"``, ``"l1"`` or ``"smooth_l1"`` (Huber).
        action_mask_key: the part of a Dict observation that marks the valid actions.
        use_masking: whether to obey the environment's ``action_masks()``, if it has that.
        max_grad_value: the largest gradient entry, or None.
        compile: True runs updates and acting as compiled graphs, and ``"trace"`` as traced ones.
            ``"background"`` trains eagerly while it compiles.

    ``policy_kwargs={"state_dependent_std": True}`` makes a Gaussian policy's σ depend on the state.
    """

    _name = "A2C"
    _added_policy_kwargs = ("optimizer_class", "optimizer_kwargs")
    loss_function: str = setting(DISTANCE)

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule = 7e-4,
        n_steps: int = 5,
        gamma: float = 0.99,
        gae_lambda: float = 1.0,
        ent_coef: float = 0.0,
        vf_coef: float = 0.5,
        max_grad_norm: float = 0.5,
        rms_prop_eps: float = 1e-5,
        use_rms_prop: bool = True,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        rollout_buffer_class: type[RolloutBuffer] | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        normalize_advantage: bool = False,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        loss_function: str = "l2",
        action_mask_key: str | None = None,
        use_masking: bool = True,
        max_grad_value: float | None = None,
        compile: Mode = False,
    ) -> None:
        super().__init__(**pass_on(A2C, locals()))

    def _loss_parts(self) -> dict[str, Any]:
        return {"policy": self.policy, "distance": self.loss_function, "normalize": self.normalize_advantage}

    @staticmethod
    def _build_loss(policy: ActorCriticPolicy, distance: Any, normalize: bool) -> A2CLoss:  # type: ignore[override]
        view = PolicyView(policy)
        return A2CLoss(view, view, loss_critic_type=distance, normalize_advantage=normalize)

    def train(self) -> None:
        """One update on the whole rollout."""
        with self._updating():
            log = TrainingLog(self)
            for batch in self._batches(None):
                outputs = self._update(batch).outputs
            self._log = log.summarize(
                self,
                policy_loss=outputs["loss_objective"].item(),
                value_loss=outputs["value_error"].item(),
                entropy_loss=-outputs["entropy"].item(),
                epochs=1,
                samples=math.prod(batch.shape),
            )
