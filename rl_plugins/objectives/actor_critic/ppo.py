"""TorchRL's clipped PPO loss, in a form that compiles."""

from dataclasses import dataclass

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torchrl import objectives

from rl_plugins._util.plain import plain_arguments
from rl_plugins.functional.policy_gradient import joint
from rl_plugins.objectives.actor_critic.base import ActorCriticLoss
from rl_plugins.objectives.base.advantage import CLIPPED_OUTPUTS, ClippedLoss
from rl_plugins.objectives.base.contract import Distance, Reduction


class ClipPPOLoss(ActorCriticLoss, ClippedLoss, objectives.ClipPPOLoss):
    """PPO (Schulman et al. 2017), which clips the probability ratio of the whole action.

    Call ``add_advantages`` on each rollout, or TorchRL's ``GAE``, and then train on minibatches of it.
    Unlike TorchRL's loss, this traces as one graph and leaves padding out of the advantages' statistics.

    Args:
        actor_network: a ``ProbabilisticActor`` that writes one action tensor, with ``return_log_prob=True``.
        critic_network: writes ``state_value``, ``[*, 1]``.
        clip_epsilon: how far from 1 the ratio is rewarded for moving.
        entropy_coeff: weight of the entropy bonus.
        critic_coeff: weight of the critic's term.
        loss_critic_type: ``"smooth_l1"`` (Huber), ``"l2"`` or ``"l1"``.
        normalize_advantage: whether to standardize the advantages of each minibatch.
        clip_value: how far the value may move from the batch's ``state_value``, or None.
        pessimistic_value: with ``clip_value``, take the larger of the clipped and the unclipped error, as
            TorchRL does. False takes the clipped one, as Stable-Baselines3 does.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``.

    The four numbers are buffers: assigning to one takes effect in a compiled update too.

    Examples:
        >>> from torch import nn
        >>> from tensordict.nn import TensorDictModule
        >>> from torchrl.envs import GymEnv
        >>> from torchrl.modules import OneHotCategorical, ProbabilisticActor, ValueOperator
        >>> logits = TensorDictModule(nn.Linear(4, 2), ["observation"], ["logits"])
        >>> actor = ProbabilisticActor(
        ...     logits, ["logits"], distribution_class=OneHotCategorical, return_log_prob=True)
        >>> loss = ClipPPOLoss(actor, ValueOperator(nn.Linear(4, 1)), normalize_advantage=True)
        >>> rollout = loss.add_advantages(GymEnv("CartPole-v1").rollout(5, actor))
        >>> float(loss(rollout[:3])["clip_fraction"])
        0.0
        >>> sorted(loss.diagnostics(rollout))
        ['advantage_abs', 'kl']
    """

    @dataclass
    class _AcceptedKeys(objectives.ClipPPOLoss._AcceptedKeys):
        discount: NestedKey = "n_step_discount"
        priority: NestedKey = "td_error"
        priority_weight: NestedKey = "priority_weight"

    default_keys = _AcceptedKeys
    out_keys = list(CLIPPED_OUTPUTS)  # noqa: RUF012

    @plain_arguments
    def __init__(
        self,
        actor_network: TensorDictModuleBase,
        critic_network: TensorDictModuleBase,
        *,
        clip_epsilon: float = 0.2,
        entropy_coeff: float = 0.01,
        critic_coeff: float = 1.0,
        loss_critic_type: Distance = "smooth_l1",
        normalize_advantage: bool = False,
        clip_value: float | None = None,
        pessimistic_value: bool = True,
        reduction: Reduction | None = None,
    ) -> None:
        super().__init__(actor_network, critic_network)
        clip_value = clip_epsilon if clip_value is True else None if clip_value is False else clip_value
        self._init_clipping(clip_epsilon, clip_value, pessimistic_value)
        self._init_terms(loss_critic_type, normalize_advantage, reduction, entropy_coeff, critic_coeff)

    @property
    def in_keys(self) -> list[NestedKey]:
        return self._actor_critic_keys(*self._old_keys())

    def _read_old_log_prob(self, data: TensorDictBase, shape: torch.Size) -> Tensor:
        """A distribution without ``Independent`` stores one log-probability per action dimension."""
        keys = self.tensor_keys
        old = self._read(data, keys.sample_log_prob, shape, (*shape, 1), data[keys.action].shape)
        return joint(old, shape)
