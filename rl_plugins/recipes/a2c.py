"""Advantage actor-critic (Mnih et al. 2016), under SB3's defaults."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from rl_plugins.objectives import A2CLoss
from rl_plugins.recipes.base.actor_critic import ActorCriticRecipe
from rl_plugins.recipes.base.on_policy import OnPolicySettings
from rl_plugins.recipes.base.settings import DISTANCE, WEIGHT, Schedule, setting
from rl_plugins.recipes.parts.training_log import TrainingLog


@dataclass(kw_only=True)
class A2CSettings(OnPolicySettings):
    """SB3's settings for A2C, and the critic's loss. ``n_steps=1`` gives the online one-step actor-critic.

    Attributes:
        use_rms_prop: whether the optimizer is RMSprop, with ε = ``rms_prop_eps``. If not, it is Adam.
        normalize_advantage: whether to standardize the rollout's advantages.
        loss_function: the critic's: ``"l2"``, ``"l1"`` or ``"smooth_l1"`` (Huber).
    """

    learning_rate: Schedule = 7e-4
    n_steps: int = 5
    gae_lambda: float = 1.0
    rms_prop_eps: float = setting(1e-5, WEIGHT, fixed=True)
    use_rms_prop: bool = setting(True, fixed=True)
    normalize_advantage: bool = False
    loss_function: str = setting("l2", DISTANCE)


class A2C(ActorCriticRecipe):
    """One update on each short rollout.

    Examples:
        >>> from torchrl.envs import GymEnv
        >>> recipe = A2C(GymEnv("CartPole-v1"), seed=0)
        >>> recipe.trainer(total_frames=20, progress_bar=False).train()
        >>> recipe.progress.updates
        4
    """

    Settings = A2CSettings
    settings: A2CSettings

    def make_optimizer(self, parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
        if self.settings.use_rms_prop:
            return torch.optim.RMSprop(parameters, eps=self.settings.rms_prop_eps)
        return super().make_optimizer(parameters)

    def loss_parts(self) -> dict[str, Any]:
        return {
            "actor_critic": self.networks.actor_critic,
            "loss_critic_type": self.settings.loss_function,
            "normalize_advantage": self.settings.normalize_advantage,
        }

    def make_loss(self, actor_critic: Any, **options: Any) -> A2CLoss:
        return A2CLoss(actor_critic, actor_critic, **options)

    def update(self) -> dict[str, float]:
        with self.updating() as take_update:
            rollout, log = self.rollout_with_advantages(), TrainingLog(self.networks.optimizer)
            for batch in self.minibatches(rollout, None):
                self.after_update(result := take_update(batch), rollout)
        self.training_log, outputs = log, result.outputs
        return log.finish(
            rollout,
            policy_loss=outputs["loss_objective"].item(),
            value_loss=outputs["value_error"].item(),
            entropy_loss=-outputs["entropy"].item(),
            epochs=1,
            samples=math.prod(batch.shape),
        )
