"""The procedure of an algorithm that learns from each rollout once, and then drops it."""

from dataclasses import dataclass

from rl_plugins.data.rollouts import Rollout
from rl_plugins.learner import UpdateResult
from rl_plugins.recipes.adapter.on_policy import OnPolicyHost
from rl_plugins.recipes.base.recipe import Recipe
from rl_plugins.recipes.base.settings import (
    COUNT,
    FINITE,
    UNIT,
    WEIGHT,
    MaskSettings,
    Schedule,
    Settings,
    setting,
    value_at,
)

_ROLLOUTS_TO_RESPOND = 10


@dataclass(kw_only=True)
class OnPolicySettings(MaskSettings, Settings):
    """What every algorithm that learns from rollouts has.

    Attributes:
        n_steps: the steps of each environment in a rollout. Under TorchRL, a rollout is the fewest whole
            batches of the collector that have so many.
        gae_lambda: λ of the returns; 1 gives plain n-step returns.
        ent_coef: weight of the entropy bonus, a number or a schedule.
        vf_coef: weight of the critic's loss.
    """

    max_grad_norm: float | None = 0.5
    n_steps: int = setting(2048, COUNT)
    gae_lambda: float = setting(0.95, UNIT)
    ent_coef: Schedule = setting(0.0, FINITE)
    vf_coef: float = setting(0.5, WEIGHT)


class OnPolicyRecipe(Recipe):
    """The host calls ``on_rollout_start``, collects a ``Rollout`` into ``replay``, and calls ``update``."""

    Settings = OnPolicySettings
    host_class = OnPolicyHost

    def rollout_length(self) -> int:
        """How many steps each environment takes between two calls of ``update``."""
        return self.settings.n_steps

    def response_steps(self) -> int:
        return _ROLLOUTS_TO_RESPOND * self.rollout_length() * self.problem.n_envs

    def on_rollout_start(self) -> None:
        """Runs before the agent takes a rollout's first step."""

    def loss_coefficients(self) -> dict[str, float]:
        settings = self.settings
        return super().loss_coefficients() | {
            "value_estimator.lmbda": settings.gae_lambda,
            "entropy_coeff": value_at(settings.ent_coef, max(self.progress.remaining, 0.0)),
            "critic_coeff": settings.vf_coef,
        }

    def update(self) -> dict[str, float]:
        """Train on the rollout. Returns the figures that SB3's callbacks expect at once."""
        raise NotImplementedError

    def after_update(self, result: UpdateResult, rollout: Rollout) -> None:
        """Runs after each gradient step on ``rollout``."""
