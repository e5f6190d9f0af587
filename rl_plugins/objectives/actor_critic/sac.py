"""TorchRL's SAC loss, with a reward scale, policy penalties and critics that can train in place."""

from dataclasses import dataclass
from typing import Literal

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import ProbabilisticTensorDictSequential, TensorDictModuleBase, TensorDictSequential
from torch import Tensor
from torchrl import objectives
from torchrl.data import TensorSpec
from torchrl.modules import TanhNormal

from rl_plugins._util.plain import plain_arguments
from rl_plugins._util.spaces import WIDEST_ACTIONS
from rl_plugins.functional.soft_actor_critic import tanh_gaussian
from rl_plugins.functional.tensors import masked_reduce
from rl_plugins.objectives.actor_critic.soft import PolicyValue, SoftActorCritic, checked_alpha
from rl_plugins.objectives.base.contract import Distance, Reduction, checked_reduction
from rl_plugins.objectives.base.networks import Role
from rl_plugins.objectives.base.time import memory_keys


class SACLoss(SoftActorCritic, objectives.SACLoss):
    """Soft actor-critic (Haarnoja et al. 2018).

    It differs from TorchRL's in that the error is squared by default, weights give mean(w·ℓ), the actor's
    term sends no gradient into the batch, and log π is that of the action rescaled to [-1, 1], so the
    entropy target does not depend on the action's units.

    Args:
        actor_network: a ``ProbabilisticActor`` with a ``TanhNormal``, whose bounds may be asymmetric.
        qvalue_network: writes ``state_action_value``, ``[*, 1]``. As in TorchRL, the loss trains
            ``num_qvalue_nets`` copies of it, not the module itself.
        num_qvalue_nets: or None, for a module that holds all critics and writes ``[*, critics, 1]``, such as
            ``StackedCritics``. That is faster, and the module itself trains.
        reward_scale: multiplies the rewards.
        qvalue_coeff: weight of the critics' term.
        mean_penalty: weight of mean μ² in the actor's term.
        log_std_penalty: weight of mean (log σ)².
        pre_tanh_penalty: weight of ‖u‖², where the action is tanh(u).
        pessimism: for learning from a log, the weight of the squared distance from the logged action, in
            [-1, 1] and times the batch's mean |Q|, in the actor's term (Fujimoto and Gu 2021).

    The other arguments are TorchRL's. The weights above are buffers.

    Examples:
        >>> from tensordict.nn import NormalParamExtractor, TensorDictModule
        >>> from torchrl.envs import GymEnv
        >>> from torchrl.modules import ProbabilisticActor
        >>> from rl_plugins.modules import StackedCritics
        >>> env = GymEnv("Pendulum-v1")
        >>> layers = torch.nn.Sequential(torch.nn.Linear(3, 2), NormalParamExtractor())
        >>> actor = ProbabilisticActor(
        ...     TensorDictModule(layers, ["observation"], ["loc", "scale"]), ["loc", "scale"],
        ...     spec=env.action_spec, distribution_class=TanhNormal,
        ...     distribution_kwargs={"low": -2, "high": 2})
        >>> critics = TensorDictModule(StackedCritics(4), ["observation", "action"], ["state_action_value"])
        >>> loss = SACLoss(actor, critics, num_qvalue_nets=None)
        >>> updater = objectives.SoftUpdate(loss, tau=0.005)
        >>> sorted(loss(env.rollout(5, actor)).keys())
        ['alpha', 'entropy', 'loss_actor', 'loss_alpha', 'loss_qvalue']
    """

    @dataclass
    class _AcceptedKeys(objectives.SACLoss._AcceptedKeys):
        discount: NestedKey = "n_step_discount"

    default_keys = _AcceptedKeys
    _schedulable_buffers = frozenset({"mean_penalty", "log_std_penalty", "pre_tanh_penalty"})
    _is_pessimistic = False

    @plain_arguments
    def __init__(
        self,
        actor_network: ProbabilisticTensorDictSequential,
        qvalue_network: TensorDictModuleBase | list[TensorDictModuleBase],
        *,
        num_qvalue_nets: int | None = 2,
        reward_scale: float = 1.0,
        qvalue_coeff: float = 1.0,
        mean_penalty: float = 0.0,
        log_std_penalty: float = 0.0,
        pre_tanh_penalty: float = 0.0,
        pessimism: float = 0.0,
        loss_function: Distance = "l2",
        alpha_init: float = 1.0,
        min_alpha: float | None = None,
        max_alpha: float | None = None,
        fixed_alpha: bool = False,
        target_entropy: Literal["auto"] | float = "auto",
        action_spec: TensorSpec | None = None,
        delay_qvalue: bool = True,
        separate_losses: bool = False,
        deactivate_vmap: bool = False,
        reduction: Reduction | None = None,
        use_prioritized_weights: Literal["auto"] | bool = "auto",
    ) -> None:
        centre, radius = _centre_and_radius(actor_network)
        super().__init__(
            actor_network,
            qvalue_network,
            num_qvalue_nets=num_qvalue_nets,
            loss_function=loss_function,
            alpha_init=checked_alpha(alpha_init),
            min_alpha=min_alpha,
            max_alpha=max_alpha,
            fixed_alpha=fixed_alpha,
            target_entropy=0.0 if fixed_alpha and target_entropy == "auto" else target_entropy,
            action_spec=action_spec,
            delay_qvalue=delay_qvalue,
            separate_losses=separate_losses,
            deactivate_vmap=deactivate_vmap,
            reduction=checked_reduction(reduction),
            use_prioritized_weights=use_prioritized_weights,
            scalar_output_mode="exclude",
        )
        self._set_up(
            reward_scale=reward_scale,
            qvalue_coeff=qvalue_coeff,
            mean_penalty=mean_penalty,
            log_std_penalty=log_std_penalty,
            pre_tanh_penalty=pre_tanh_penalty,
        )
        if pessimism:
            self._register_coefficients(pessimism=pessimism)
            self._is_pessimistic = True
        if self._critic_action_key not in self.qvalue_network.in_keys:
            raise ValueError(f"The critic must read the actor's action, {self._critic_action_key!r}.")
        if self._critic_action_key in _remembered_keys(self.qvalue_network):
            raise ValueError(
                "The critic's recurrent module reads the action, so it would remember the policy's draws in "
                "place of what was done. Join the action to its output instead."
            )
        self.register_buffer("action_centre", centre.to(self.log_alpha))
        self.register_buffer("action_radius", radius.to(self.log_alpha))

    def _draw(self, states: TensorDictBase) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """An action of the policy, its log-probability, and the policy's outputs by name."""
        parameters = self._distribution_parameters(states)
        loc, scale = parameters["loc"], parameters["scale"]
        pre_tanh, log_prob = tanh_gaussian(loc, scale, torch.randn_like(loc))
        action = self.action_centre + self.action_radius * pre_tanh.tanh()
        return action, log_prob, {"mu": loc, "log_std": scale.log(), "pre_tanh": pre_tanh}

    def _policy_value(self, states: TensorDictBase, critics: Role) -> PolicyValue:
        action, log_prob, outputs = self._draw(states)
        return PolicyValue(log_prob, self._values(states, action, critics).amin(-1), outputs)

    def _stored_values(self, data: TensorDictBase, policy: PolicyValue) -> Tensor:
        like = policy.outputs["mu"]
        action = self._read(data, self.tensor_keys.action, like.shape).detach().to(like)
        return self._values(self._states(data), action, "online")

    def _values(self, states: TensorDictBase, action: Tensor, role: Role) -> Tensor:
        inputs = states.clone(False).set(self._critic_action_key, action)
        return self._critics(inputs, role, self.tensor_keys.state_action_value, action[..., :1]).squeeze(-1)

    def _penalty(self, data: TensorDictBase, policy: PolicyValue, valid: Tensor | None) -> Tensor:
        outputs = policy.outputs
        penalty = (
            self.mean_penalty * outputs["mu"].square().mean(-1)
            + self.log_std_penalty * outputs["log_std"].square().mean(-1)
            + self.pre_tanh_penalty * outputs["pre_tanh"].square().sum(-1)
        )
        if not self._is_pessimistic:
            return penalty
        logged = self._read(data, self.tensor_keys.action, outputs["mu"].shape).detach()
        distance = (
            (outputs["mu"].tanh() - (logged - self.action_centre) / self.action_radius).square().mean(-1)
        )
        return penalty + self.pessimism * masked_reduce(policy.value.detach().abs(), valid) * distance


def _remembered_keys(network: TensorDictModuleBase) -> list[NestedKey]:
    """The inputs that its hidden states depend on."""
    if not (memory := memory_keys(network)) or not isinstance(network, TensorDictSequential):
        return []
    return network.select_subsequence(out_keys=list(memory.values())).in_keys


def _centre_and_radius(actor: ProbabilisticTensorDictSequential) -> tuple[Tensor, Tensor]:
    """The loss samples by formula: a ``TanhNormal`` branches on its bounds, and so cannot be traced."""
    head = actor[-1] if isinstance(actor, ProbabilisticTensorDictSequential) else None
    settings = dict(getattr(head, "distribution_kwargs", {}))
    if (
        getattr(head, "distribution_class", None) is not TanhNormal
        or settings.get("tanh_loc")
        or settings.get("event_dims") not in (None, 1)
        or set(getattr(head, "dist_keys", ())) != {"loc", "scale"}
    ):
        raise TypeError(
            "SACLoss needs a ProbabilisticActor that gives loc and scale to a TanhNormal over one action "
            "vector, without tanh_loc. For discrete actions use DiscreteSACLoss; otherwise, TorchRL's loss."
        )
    low, high = (torch.as_tensor(settings.get(*bound), device="cpu") for bound in (("low", -1), ("high", 1)))
    radius = high / 2 - low / 2
    if not ((radius > 0) & (2 * radius <= WIDEST_ACTIONS)).all():
        raise ValueError(
            f"The action's bounds must be finite with low < high, got {low} and {high}. SAC spreads its "
            f"actions over the whole range, so one wider than {WIDEST_ACTIONS:.0e} is unbounded in practice. "
            "Give the bounds that the task really has."
        )
    return high / 2 + low / 2, radius
