"""Intra-option Q-learning, and the discovery of options from the same transitions."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase, TensorDictParams
from tensordict.nn import TensorDictModuleBase, dispatch
from torch import Tensor, nn
from torchrl.objectives import ValueEstimators
from torchrl.objectives.value import TD0Estimator

from rl_plugins.data.layout import is_n_step
from rl_plugins.functional import arrival_values, eigenoption_rewards, masked_reduce, pick
from rl_plugins.functional.acting import mask_logits
from rl_plugins.functional.laplacian import representation_size
from rl_plugins.functional.options import Advice, all_choices
from rl_plugins.functional.q_learning import conservative_gap
from rl_plugins.functional.tensors import require_shape
from rl_plugins.objectives.base.networks import Role, as_module
from rl_plugins.objectives.options.advice import advice_keys, read_advice
from rl_plugins.objectives.options.laplacian import laplacian_losses
from rl_plugins.objectives.values.dqn import DQNLoss


class OptionDQNLoss(DQNLoss):
    """Intra-option Q-learning (Sutton, Precup and Singh 1999), over options and actions.

    Every option that would have taken the action learns from a transition, with its probability of that
    action as the weight, toward r + γ U(s', ω). With actions alone this is ``DQNLoss``. The batch holds
    single steps, from any policy; ``GivenOptions`` adds what the given options would do in them. A
    ``("next", "choice_cost")``, shaped like the values, is subtracted from those of the next state.

    With ``representation`` and ``eigenoptions`` it also discovers options (Machado et al. 2017; Klissarov and
    Machado 2023): it adds ``LaplacianLoss``'s terms, and ``loss_eigenoptions``, which trains one DQN head to
    raise each component and one to lower it.

    See "Between MDPs and semi-MDPs", https://doi.org/10.1016/S0004-3702(99)00052-1, and "Deep Laplacian-based
    Options for Temporally-Extended Exploration", https://arxiv.org/abs/2301.11181.

    Args:
        value_network: writes ``option_value``: Q of the given options, the discovered ones, and the actions.
        representation: writes ``representation``, with 1 + half as many components as there are eigenoptions.
        eigenoptions: writes ``eigenoption_value``, ``[*, discovered options, actions]``.
        n_given: the number of given options.
        discovered_termination: the discovered options' β, as in the actor.
        discovery_gamma: the discount of their own rewards.
        orthonormality: as for ``LaplacianLoss``.
        **kwargs: as for ``DQNLoss``. A plain module is given ``observation``.

    Examples:
        >>> from torchrl.envs import GymEnv, InitTracker
        >>> from torchrl.objectives import SoftUpdate
        >>> from rl_plugins.builders import build_option_dqn
        >>> env = GymEnv("CartPole-v1").append_transform(InitTracker())
        >>> actor, *networks = build_option_dqn(env, n_discovered=2)
        >>> loss = OptionDQNLoss(*networks)
        >>> updater = SoftUpdate(loss, tau=0.1)
        >>> steps = env.append_transform(actor.make_tensordict_primer()).rollout(5, actor)
        >>> sorted(key for key in loss(steps).keys() if key.startswith("loss"))
        ['loss', 'loss_eigenoptions', 'loss_orthonormality', 'loss_roughness']
    """

    @dataclass
    class _AcceptedKeys(DQNLoss._AcceptedKeys):
        action_value: NestedKey = "option_value"
        representation: NestedKey = "representation"
        eigenoption_value: NestedKey = "eigenoption_value"
        given_policy: NestedKey = "given_policy"
        given_termination: NestedKey = "given_termination"
        given_initiation: NestedKey = "given_initiation"
        choice_cost: NestedKey = "choice_cost"

    default_keys = _AcceptedKeys
    _estimators: ClassVar[dict[ValueEstimators, type]] = {ValueEstimators.TD0: TD0Estimator}
    _schedulable_buffers = frozenset({"discovered_termination", "discovery_gamma", "orthonormality"})

    representation: TensorDictModuleBase
    representation_params: TensorDictParams
    target_representation_params: TensorDictParams
    eigenoptions: TensorDictModuleBase
    eigenoptions_params: TensorDictParams
    target_eigenoptions_params: TensorDictParams

    def __init__(
        self,
        value_network: nn.Module,
        representation: nn.Module | None = None,
        eigenoptions: nn.Module | None = None,
        *,
        n_given: int = 0,
        discovered_termination: float = 0.1,
        discovery_gamma: float = 0.9,
        orthonormality: float = 0.3,
        **kwargs: Any,
    ) -> None:
        if (representation is None) != (eigenoptions is None):
            raise ValueError("Discovery needs both a representation and eigenoptions.")
        if max(discovered_termination, discovery_gamma) > 1 or n_given < 0:
            raise ValueError(
                "discovered_termination and discovery_gamma must be in [0, 1], and n_given >= 0."
            )
        super().__init__(as_module(value_network, "option_value"), **kwargs)
        self.n_given, self.discovers = n_given, eigenoptions is not None
        self._register_coefficients(
            discovered_termination=discovered_termination,
            discovery_gamma=discovery_gamma,
            orthonormality=orthonormality,
        )
        if representation is not None and eigenoptions is not None:
            self.convert_to_functional(as_module(representation, "representation"), "representation")
            heads = as_module(eigenoptions, "eigenoption_value")
            self.convert_to_functional(heads, "eigenoptions", create_target_params=self.delay_value)
            self.out_keys = [*self.out_keys, "loss_eigenoptions", "loss_roughness", "loss_orthonormality"]

    @property
    def in_keys(self) -> list[NestedKey]:
        networks = [self.value_network, *([self.representation, self.eigenoptions] if self.discovers else [])]
        mask = [] if self.tensor_keys.action_mask is None else [self.tensor_keys.action_mask]
        return self._transition_keys([key for x in networks for key in x.in_keys] + mask, *advice_keys(self))

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        if is_n_step(tensordict):
            raise ValueError(
                "An option may leave a path after one step, so OptionDQNLoss needs single steps."
            )
        arrival, own_next = self._arrival(tensordict)
        values, own_values = self._both_values(self._network_inputs(tensordict), "online")
        shape = values.shape[:-1]
        valid, weight = self._read_valid(tensordict, shape), self._read_weight(tensordict, shape)
        policies = self._choices(tensordict, values, own_values, following=False)[0].policy
        action = self._read_action(tensordict, shape, policies.shape[-1]).unsqueeze(-1)
        shares = pick(policies, action.expand_as(values))

        reward = self._read(tensordict, ("next", self.tensor_keys.reward), (*shape, 1)).detach().to(values)
        target = self._returns(tensordict, reward.expand_as(values), arrival, valid)
        losses, mean = self._distance(values, target), shares / shares.sum(-1, keepdim=True)
        self._write_priority(tensordict, (mean * (target - values.detach()).abs()).sum(-1), valid)
        output = TensorDict(
            loss=self._reduced((shares * losses).sum(-1), valid, weight),
            q_mean=masked_reduce((mean * values.detach()).sum(-1), valid),
        )
        if self._is_pessimistic:
            size = self.reward_size.to(values)
            gap = conservative_gap(values / size, (mean * values).sum(-1) / size)
            factor = self._weight_of_gap((mean * losses).sum(-1), valid)
            output.set("loss_pessimism", self._reduced(factor * gap, valid, weight))
        if own_values is not None:
            terms, (now, following) = laplacian_losses(self, tensordict)
            require_shape("representation", now, (*shape, representation_size(own_values.shape[-2])))
            own_reward = eigenoption_rewards(now, following)[..., : own_values.shape[-2]]
            error = (
                pick(own_values, action.expand_as(own_reward)) - own_reward - self.discovery_gamma * own_next
            )
            output.update(
                {"loss_eigenoptions": self._reduced(error.square().mean(-1), valid, weight), **terms}
            )
        return output

    def _both_values(self, data: TensorDictBase, role: Role) -> tuple[Tensor, Tensor | None]:
        """Q over options and actions, and the discovered options' own action values."""
        values = self._values(data, role).squeeze(-2)
        if not self.discovers:
            return values, None
        return values, self._run("eigenoptions", data, role)[self.tensor_keys.eigenoption_value]

    def _choices(
        self, data: TensorDictBase, values: Tensor, own_values: Tensor | None, following: bool
    ) -> tuple[Advice, Tensor | None]:
        """What each option and action would do, and the mask that they obey."""
        n_options = self.n_given + (0 if own_values is None else own_values.shape[-2])
        actions = values.detach()[..., n_options:]
        mask = self._read_action_mask(data, actions.shape, following)
        given = read_advice(self, data, values, actions.shape[-1], following)
        if own_values is not None:
            require_shape("eigenoption_value", own_values, (*own_values.shape[:-1], actions.shape[-1]))
        return all_choices(given, own_values, self.discovered_termination, actions, mask), mask

    def _arrival(self, data: TensorDictBase) -> tuple[Tensor, Any]:
        """U(s', ·), and the value of s' under each discovered option's own reward."""
        following = self._network_inputs(data, following=True)
        values, own_values = self._both_values(following, "target")
        selector = self._values(following, "frozen").squeeze(-2) if self.double_dqn else None
        if data.get(key := ("next", self.tensor_keys.choice_cost), None) is not None:
            cost = self._read(data, key, values.shape).to(values)
            values, selector = values - cost, None if selector is None else selector - cost
        choices, mask = self._choices(data, values, own_values, following=True)
        arrival = arrival_values(values, choices.termination, choices.initiation, selector)
        if own_values is None:
            return arrival, None
        terminated = self._read_per_item(data, ("next", self.tensor_keys.terminated), values.shape[:-1])
        own_next = mask_logits(own_values, mask).amax(-1)
        return arrival, torch.where(terminated.bool().unsqueeze(-1), 0, own_next)
