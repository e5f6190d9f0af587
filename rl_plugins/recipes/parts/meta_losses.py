"""The off-policy loss that PEARL's or VariBAD's wraps."""

from typing import Any

from torch import nn
from torch.distributions import Categorical
from torchrl.modules import MaskedCategorical, ProbabilisticActor
from torchrl.objectives import LossModule

from rl_plugins.objectives import DiscreteSACLoss, DQNLoss, SACLoss, XQCLoss
from rl_plugins.objectives.base.networks import LiveNetwork
from rl_plugins.recipes.sac import tanh_gaussian_actor


def make_base_loss(
    is_discrete: bool,
    base: str,
    actor: nn.Module | None,
    critic: nn.Module,
    critic_target: nn.Module,
    log_alpha: Any,
    has_auto_entropy: bool,
    mask_key: Any,
) -> LossModule:
    """Double DQN, discrete SAC, SAC or XQC, on networks that read ``task_latent``."""
    state = ["observation", "task_latent"]
    values = LiveNetwork(critic, state, ["action_value"], critic_target)
    if actor is None:
        return DQNLoss(values, double_dqn=True, action_mask_key=mask_key)
    options: Any = {"fixed_alpha": log_alpha is None, "target_entropy": 0.0}
    if is_discrete:
        keys = {"logits": "logits"} | ({} if mask_key is None else {"mask": mask_key})
        kind = Categorical if mask_key is None else MaskedCategorical
        policy = ProbabilisticActor(LiveNetwork(actor, state, ["logits"]), keys, distribution_class=kind)
        if has_auto_entropy:  # under a mask, the target then follows the number of valid actions
            options.update(target_entropy="auto", num_actions=2)
        loss: LossModule = DiscreteSACLoss(policy, values, num_qvalue_nets=None, **options)
    elif base == "xqc":
        values = LiveNetwork(critic, [*state, "action"], ["state_action_logits"], critic_target)
        loss = XQCLoss(tanh_gaussian_actor(actor, state), values, renormalizes=True, **options)
    else:
        values = LiveNetwork(critic, [*state, "action"], ["state_action_value"], critic_target)
        loss = SACLoss(tanh_gaussian_actor(actor, state), values, num_qvalue_nets=None, **options)
    if log_alpha is not None:
        loss.log_alpha = log_alpha
    return loss
