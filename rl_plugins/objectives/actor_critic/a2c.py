"""TorchRL's advantage actor-critic loss, in a form that compiles."""

from dataclasses import dataclass

from tensordict import NestedKey
from tensordict.nn import TensorDictModuleBase
from torchrl import objectives

from rl_plugins.objectives.actor_critic.base import ActorCriticLoss
from rl_plugins.objectives.base.advantage import ADVANTAGE_OUTPUTS
from rl_plugins.objectives.base.contract import Distance, Reduction


class A2CLoss(ActorCriticLoss, objectives.A2CLoss):
    """Advantage actor-critic (Mnih et al. 2016). With the ``TD0`` estimator it is the one-step actor-critic.

    Unless the batch has an ``advantage`` and a ``value_target``, it must be in time order, and the loss
    estimates both. Unlike in TorchRL's loss, that traces as part of one graph, and padding is left out of it.

    The arguments are those of ``ClipPPOLoss``, but the actor need not return its log-probability. The two
    weights are buffers: assigning to one takes effect in a compiled update too.

    Examples:
        >>> from torchrl.envs import GymEnv
        >>> from torchrl.objectives import ValueEstimators
        >>> from rl_plugins.builders import build_actor_critic
        >>> actor, critic = build_actor_critic(GymEnv("CartPole-v1"))
        >>> loss = A2CLoss(actor, critic, loss_critic_type="l2")
        >>> loss = loss.make_value_estimator(ValueEstimators.TD0, gamma=0.99)
        >>> step = GymEnv("CartPole-v1").rollout(1, actor)
        >>> sorted(key for key in loss(step).keys() if key.startswith("loss"))
        ['loss_critic', 'loss_entropy', 'loss_objective']
    """

    @dataclass
    class _AcceptedKeys(objectives.A2CLoss._AcceptedKeys):
        discount: NestedKey = "n_step_discount"
        priority: NestedKey = "td_error"
        priority_weight: NestedKey = "priority_weight"

    default_keys = _AcceptedKeys
    out_keys = list(ADVANTAGE_OUTPUTS)  # noqa: RUF012

    def __init__(
        self,
        actor_network: TensorDictModuleBase,
        critic_network: TensorDictModuleBase,
        *,
        entropy_coeff: float = 0.01,
        critic_coeff: float = 1.0,
        loss_critic_type: Distance = "smooth_l1",
        normalize_advantage: bool = False,
        reduction: Reduction | None = None,
    ) -> None:
        super().__init__(actor_network, critic_network)
        self._init_terms(loss_critic_type, normalize_advantage, reduction, entropy_coeff, critic_coeff)

    @property
    def in_keys(self) -> list[NestedKey]:
        return self._actor_critic_keys()
