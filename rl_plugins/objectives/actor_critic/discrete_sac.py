"""TorchRL's discrete SAC loss, with the additions of ``SACLoss``."""

import math
from dataclasses import dataclass
from typing import Literal

from tensordict import NestedKey, TensorDictBase
from tensordict.nn import ProbabilisticTensorDictSequential, TensorDictModuleBase
from torch import Tensor
from torchrl import objectives

from rl_plugins._util.plain import plain_arguments
from rl_plugins.functional.acting import mask_scores
from rl_plugins.functional.policy_gradient import categorical_entropy
from rl_plugins.functional.tensors import pick
from rl_plugins.objectives.actor_critic.soft import PolicyValue, SoftActorCritic, checked_alpha
from rl_plugins.objectives.base.contract import Distance, Reduction, checked_reduction
from rl_plugins.objectives.base.networks import Role


class DiscreteSACLoss(SoftActorCritic, objectives.DiscreteSACLoss):
    """SAC for discrete actions (Christodoulou 2019): expectations over the actions replace the sample.

    Args:
        actor_network: a ``ProbabilisticActor`` over ``logits`` and, for a ``MaskedCategorical``, a ``mask``.
            Actions may be indices or one-hot.
        qvalue_network: writes ``action_value``, ``[*, actions]``.
        num_qvalue_nets: how many copies of it train; or None, if it writes ``[*, critics, actions]``.
        num_actions: needed for the automatic entropy target, ``target_entropy_weight`` · log(actions). Under
            a mask, each state's valid actions count.
        reward_scale: multiplies the rewards.
        qvalue_coeff: weight of the critics' term.

    The other arguments are TorchRL's.

    Examples:
        >>> import torch
        >>> from tensordict.nn import TensorDictModule
        >>> from torchrl.envs import GymEnv
        >>> from torchrl.modules import OneHotCategorical, ProbabilisticActor
        >>> logits = TensorDictModule(torch.nn.Linear(4, 2), ["observation"], ["logits"])
        >>> actor = ProbabilisticActor(logits, ["logits"], distribution_class=OneHotCategorical)
        >>> critic = TensorDictModule(torch.nn.Linear(4, 2), ["observation"], ["action_value"])
        >>> loss = DiscreteSACLoss(actor, critic, num_actions=2)
        >>> updater = objectives.SoftUpdate(loss, tau=0.005)
        >>> loss(GymEnv("CartPole-v1").rollout(5, actor))["loss_qvalue"].shape
        torch.Size([])
    """

    @dataclass
    class _AcceptedKeys(objectives.DiscreteSACLoss._AcceptedKeys):
        discount: NestedKey = "n_step_discount"

    default_keys = _AcceptedKeys
    _has_automatic_target = False

    @plain_arguments
    def __init__(
        self,
        actor_network: ProbabilisticTensorDictSequential,
        qvalue_network: TensorDictModuleBase,
        *,
        num_actions: int | None = None,
        num_qvalue_nets: int | None = 2,
        reward_scale: float = 1.0,
        qvalue_coeff: float = 1.0,
        loss_function: Distance = "l2",
        alpha_init: float = 1.0,
        min_alpha: float | None = None,
        max_alpha: float | None = None,
        fixed_alpha: bool = False,
        target_entropy: Literal["auto"] | float = "auto",
        target_entropy_weight: float = 0.98,
        delay_qvalue: bool = True,
        separate_losses: bool = False,
        deactivate_vmap: bool = False,
        reduction: Reduction | None = None,
        use_prioritized_weights: Literal["auto"] | bool = "auto",
    ) -> None:
        is_actor = isinstance(actor_network, ProbabilisticTensorDictSequential)
        if not is_actor or set(getattr(actor_network[-1], "dist_keys", ())) - {"mask"} != {"logits"}:
            raise TypeError(
                "DiscreteSACLoss needs a ProbabilisticActor whose distribution takes 'logits', "
                "and at most a 'mask' beside them."
            )
        super().__init__(
            actor_network,
            qvalue_network,
            action_space="categorical",
            num_actions=num_actions,
            num_qvalue_nets=num_qvalue_nets,
            loss_function=loss_function,
            alpha_init=checked_alpha(alpha_init),
            min_alpha=min_alpha,
            max_alpha=max_alpha,
            fixed_alpha=fixed_alpha,
            target_entropy=0.0 if fixed_alpha and target_entropy == "auto" else target_entropy,
            target_entropy_weight=target_entropy_weight,
            delay_qvalue=delay_qvalue,
            separate_losses=separate_losses,
            deactivate_vmap=deactivate_vmap,
            reduction=checked_reduction(reduction),
            use_prioritized_weights=use_prioritized_weights,
            scalar_output_mode="exclude",
        )
        self._set_up(reward_scale=reward_scale, qvalue_coeff=qvalue_coeff)
        self.set_keys(action=self._critic_action_key)
        self._has_automatic_target = target_entropy == "auto"

    def _policy_value(self, states: TensorDictBase, critics: Role) -> PolicyValue:
        parameters = self._distribution_parameters(states)
        mask = parameters.get("mask")
        log_probs = mask_scores(parameters["logits"], mask).log_softmax(-1)
        probs = log_probs.exp()
        values = self._critics(states, critics, self.tensor_keys.action_value, probs).amin(-2)
        value = (probs * values).sum(-1)
        return PolicyValue(-categorical_entropy(log_probs, probs), value, {"probability": probs}, mask)

    def _entropy_target(self, policy: PolicyValue) -> Tensor:
        """A share of the most that the valid actions allow. Short of a target, α would grow without end."""
        if policy.mask is None or not self._has_automatic_target:
            return self.target_entropy
        n_valid = policy.mask.sum(-1).to(policy.log_prob.dtype)
        return self.target_entropy * n_valid.log() / math.log(max(policy.mask.shape[-1], 2))

    def _stored_values(self, data: TensorDictBase, policy: PolicyValue) -> Tensor:
        like = policy.outputs["probability"]
        action = self._read_action(data, like.shape[:-1], like.shape[-1])
        values = self._critics(self._states(data), "online", self.tensor_keys.action_value, like)
        return pick(values, action.unsqueeze(-1).expand(values.shape[:-1]))
