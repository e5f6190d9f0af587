"""The loss that trains a shield: an ``ActionShield``, or the head of a ``SafetyCritic``."""

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torchrl.objectives import LossModule

from rl_plugins.functional.acting import mask_scores
from rl_plugins.functional.safety import safety_target, safety_values
from rl_plugins.modules.safety.action_shield import with_backup_noise
from rl_plugins.objectives.base.networks import LiveNetwork, plain

_OVERESTIMATE_WEIGHT = 20.0
_SATURATION_PENALTY = 1e-3


class ShieldLoss(LossModule):
    """Safety Q-learning (Fisac et al. 2019) and, for continuous actions, a policy that maximizes its values.

    A squared error would learn the average of what follows a step. So on a step that ``led_to_violation``,
    too high a value weighs 20 times as much, as in expectile regression. On all steps, that would turn the
    critic's own noise into a bias, which each backup would add to.

    It reads ``observation``, ``action`` as an index or in [-1, 1], ``led_to_violation`` and
    ``safety_discount``; and under ``next``, ``observation``, ``margin``, ``terminated``, any ``action_mask``,
    and any ``action_margins``, which cap the values there. Beside its terms, it returns each step's
    ``value`` and ``target``.

    Args:
        scale: what observations pass through before ``critic`` and ``backup``.
        backup: that policy, before a tanh. Without one, actions are discrete.
    """

    def __init__(
        self,
        critic: nn.Module,
        target: nn.Module,
        scale: nn.Module | None = None,
        backup: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.scale, self.backup = nn.Identity() if scale is None else scale, backup
        inputs = ["observation"] if backup is None else ["observation", "action"]
        self.critic = LiveNetwork(critic, inputs, ["values"], target)

    def forward(self, steps: TensorDictBase) -> TensorDictBase:
        now, following = (self.scale(plain(x["observation"])) for x in (steps, steps["next"]))
        with torch.no_grad():
            best = self._best_value(following, steps["next"])
            margin, terminated = steps["next", "margin"], steps["next", "terminated"]
            target = safety_target(margin, best, terminated, steps["safety_discount"])
        terms = {}
        if self.backup is None:
            taken = steps["action"][:, None, None]
            values = self.critic.network(now).take_along_dim(taken, -1).squeeze(-1)
        else:
            values = self.critic.network(now, steps["action"].unsqueeze(-2)).squeeze(-1)
            before_tanh = self.backup(now)  # the noise below keeps it off narrow peaks of the critic
            inputs = TensorDict(observation=now, action=with_backup_noise(before_tanh.tanh()).unsqueeze(-2))
            safest = self.critic.outputs(inputs, "fixed")["values"].amin(-2)
            terms["loss_backup"] = _SATURATION_PENALTY * before_tanh.square().mean() - safest.mean()
        errors = self.squared_errors(values, target.unsqueeze(-1), steps["led_to_violation"].unsqueeze(-1))
        terms["loss_critic"] = errors.sum(-1).mean()
        return TensorDict(**terms, **self.figures(values.detach(), target))

    def figures(self, values: Tensor, target: Tensor) -> dict[str, Tensor]:
        """What the reserve follows."""
        return {"value": values.amin(-1), "target": target}

    def squared_errors(self, values: Tensor, target: Tensor, led_to_violation: Tensor) -> Tensor:
        """The weighted error of each member's value, ``[steps, members]``."""
        error = values - target
        return torch.where(led_to_violation & (error > 0), _OVERESTIMATE_WEIGHT, 1.0) * error.square()

    def _best_value(self, observation: Tensor, following: TensorDictBase) -> Tensor:
        critic: nn.Module = self.critic.target  # type: ignore[assignment]
        if self.backup is None:
            members, margins = critic(observation), following.get("action_margins", None)
            values = members.amin(-2) if margins is None else safety_values(members, margins)
            return mask_scores(values, following.get("action_mask", None)).amax(-1)
        action = self.backup(observation).tanh()
        return critic(observation, action.unsqueeze(-2)).amin(-2).squeeze(-1)


class SafetyHeadLoss(ShieldLoss):
    """For the head of a ``SafetyCritic``, whose reserve grows with its error.

    Fitting the steps that led to violations would raise that error everywhere, until no action passes. So
    such a step counts only while a member gives it a positive value although its target is negative.
    """

    def figures(self, values: Tensor, target: Tensor) -> dict[str, Tensor]:
        return {"error": (values - target.unsqueeze(-1)).abs().mean(-1)}

    def squared_errors(self, values: Tensor, target: Tensor, led_to_violation: Tensor) -> Tensor:
        false_promise = torch.where(target < 0, values.relu(), 0)
        return torch.where(
            led_to_violation, _OVERESTIMATE_WEIGHT * false_promise.square(), (values - target).square()
        )
