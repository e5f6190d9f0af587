"""The loss that trains an ``ActionShield``."""

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torchrl.objectives import LossModule

from rl_plugins.functional.acting import mask_scores
from rl_plugins.functional.safety import safety_target
from rl_plugins.modules.safety.action_shield import ActionShield, with_backup_noise
from rl_plugins.objectives.base.networks import LiveNetwork, plain

_OVERESTIMATE_WEIGHT = 20.0
_SATURATION_PENALTY = 1e-3


class ShieldLoss(LossModule):
    """Safety Q-learning (Fisac et al. 2019) and, for continuous actions, a policy that maximizes its values.

    A squared error would learn the average of what follows a step. So on a step that ``led_to_violation``,
    too high a value weighs 20 times as much, as in expectile regression. On all steps, that would turn the
    critic's own noise into a bias, which each backup would add to.

    It reads ``observation``, ``action`` as ``shield.normalized`` gives it, ``led_to_violation`` and
    ``safety_discount``; and under ``next``, ``observation``, ``margin``, ``terminated`` and any
    ``action_mask``. Beside its terms, it returns each step's ``value`` and ``target``.
    """

    def __init__(self, shield: ActionShield, target: nn.Module) -> None:
        super().__init__()
        self.scale, self.backup = shield.scale, shield.backup
        inputs = ["observation"] if shield.backup is None else ["observation", "action"]
        self.critic = LiveNetwork(shield.critic, inputs, ["values"], target)

    def forward(self, steps: TensorDictBase) -> TensorDictBase:
        now, following = (self.scale(plain(x["observation"])) for x in (steps, steps["next"]))
        with torch.no_grad():
            best = self._best_value(following, steps.get(("next", "action_mask"), None))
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
        error = values - target.unsqueeze(-1)
        weight = torch.where(steps["led_to_violation"].unsqueeze(-1) & (error > 0), _OVERESTIMATE_WEIGHT, 1.0)
        terms["loss_critic"] = (weight * error.square()).sum(-1).mean()
        return TensorDict(**terms, value=values.detach().amin(-1), target=target)

    def _best_value(self, observation: Tensor, mask: Tensor | None) -> Tensor:
        critic: nn.Module = self.critic.target  # type: ignore[assignment]
        if self.backup is None:
            return mask_scores(critic(observation).amin(-2), mask).amax(-1)
        action = self.backup(observation).tanh()
        return critic(observation, action.unsqueeze(-2)).amin(-2).squeeze(-1)
