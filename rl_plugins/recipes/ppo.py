"""Proximal policy optimization (Schulman et al. 2017), under SB3's defaults."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDictBase

from rl_plugins._util.batch import FlatBatch, as_tensordict
from rl_plugins.learner.result import is_loss
from rl_plugins.objectives import ClipPPOLoss
from rl_plugins.objectives.base.networks import frozen
from rl_plugins.recipes.base.actor_critic import ActorCriticRecipe
from rl_plugins.recipes.base.on_policy import OnPolicySettings
from rl_plugins.recipes.base.settings import COUNT, FROM_0, Schedule, setting, value_at
from rl_plugins.recipes.constraints import ConstraintSettings
from rl_plugins.recipes.parts.training_log import TrainingLog

_KL_TOLERANCE = 1.5
_SOME_CLIP = 1.0  # gives the loss a buffer, which loss_coefficients fills


@dataclass(kw_only=True)
class PPOSettings(ConstraintSettings, OnPolicySettings):
    """SB3's settings for PPO.

    Attributes:
        batch_size: steps in a minibatch.
        n_epochs: passes over each rollout.
        clip_range: how far from 1 the probability ratio is rewarded for moving; a number or a schedule.
        clip_range_vf: the same for the value, in the units of the return. None leaves it unclipped.
        normalize_advantage: whether to standardize the advantages of each minibatch.
        target_kl: training on a rollout stops once the policy has moved by 1.5 times this.
    """

    batch_size: int = setting(64, COUNT)
    n_epochs: int = setting(10, COUNT)
    clip_range: Schedule = setting(0.2, FROM_0)
    clip_range_vf: Schedule | None = setting(None, FROM_0)
    normalize_advantage: bool = True
    target_kl: float | None = setting(None, FROM_0)


class PPO(ActorCriticRecipe):
    """Epochs of minibatches on each rollout, under a clipped objective.

    As in SB3, ``progress.updates`` counts epochs.

    Examples:
        >>> from torchrl.envs import GymEnv
        >>> recipe = PPO(GymEnv("Pendulum-v1"), seed=0, n_steps=16, n_epochs=3)
        >>> recipe.trainer(total_frames=32, progress_bar=False).train()
        >>> recipe.progress.updates
        6

    Attributes:
        stopping_kl: the KL at which ``target_kl`` stopped the last ``update``, if it did.
    """

    Settings = PPOSettings
    settings: PPOSettings
    stopping_kl: float | None = None

    def check_settings(self) -> None:
        super().check_settings()
        if min((ranges := self.clip_ranges(1.0)).values()) < 0:
            raise ValueError(f"A clip range cannot be negative, got {ranges}.")

    # The loss

    def clip_ranges(self, remaining: float) -> dict[str, float]:
        """Their values when that share of training remains."""
        ranges = {"clip_range": self.settings.clip_range, "clip_range_vf": self.settings.clip_range_vf}
        return {name: value_at(x, remaining) for name, x in ranges.items() if x is not None}

    def clipping_options(self) -> dict[str, Any]:
        """The loss's arguments that give the settings SB3's meanings."""
        return {
            "clip_value": None if self.settings.clip_range_vf is None else _SOME_CLIP,
            "pessimistic_value": False,
            "loss_critic_type": "l2",
            "normalize_advantage": self.settings.normalize_advantage,
        }

    def loss_parts(self) -> dict[str, Any]:
        return {"actor_critic": self.networks.actor_critic, **self.clipping_options()}

    def make_loss(self, actor_critic: Any, **options: Any) -> Any:
        return ClipPPOLoss(actor_critic, actor_critic, **options)

    def loss_coefficients(self) -> dict[str, float]:
        ranges = self.clip_ranges(self.progress.remaining).values()
        return super().loss_coefficients() | dict(zip(("clip_epsilon", "clip_value"), ranges, strict=False))

    # Training

    def update(self) -> dict[str, float]:
        outputs: list[Any] = []
        updates_before, samples, self.stopping_kl = self.progress.updates, 0, None
        with self.updating() as take_update:
            rollout, log = self.rollout_with_advantages(), TrainingLog(self.networks.optimizer)
            for epoch in range(1, self.settings.n_epochs + 1):
                epoch_start = len(outputs)
                for batch in self.minibatches(rollout, self.settings.batch_size):
                    if (too_far := self.outputs_if_too_far(batch)) is not None:
                        outputs.append(too_far)
                        self.stopping_kl = float(too_far["kl_approx"])
                        break
                    self.after_update(result := take_update(batch), rollout)
                    outputs.append(result.outputs)
                    samples += math.prod(batch.shape)
                self.progress.updates = updates_before + epoch
                if self.stopping_kl is not None:
                    break

        def mean(name: str, start: int = 0) -> float:
            return torch.stack([output[name] for output in outputs[start:]]).mean().item()

        self.training_log = log
        return log.finish(
            rollout,
            loss=sum(value.item() for name, value in outputs[-1].items() if is_loss(name)),
            policy_gradient_loss=mean("loss_objective"),
            value_loss=mean("value_error"),
            entropy_loss=-mean("entropy"),
            approx_kl=mean("kl_approx", epoch_start),
            clip_fraction=mean("clip_fraction"),
            epochs=epoch,
            samples=samples,
            **self.clip_ranges(self.progress.remaining),
        )

    def outputs_if_too_far(self, batch: FlatBatch) -> TensorDictBase | None:
        """The loss's outputs, if the policy has moved too far to train on ``batch``."""
        if (target := self.settings.target_kl) is None:
            return None
        with frozen(loss := self.loss):
            outputs = loss(as_tensordict(batch))
        return outputs if outputs["kl_approx"] > _KL_TOLERANCE * target else None
