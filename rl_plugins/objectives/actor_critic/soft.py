"""What continuous and discrete SAC share."""

from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import dispatch
from torch import Tensor
from torchrl.objectives import distance_loss

from rl_plugins.functional.tensors import masked_reduce
from rl_plugins.objectives.base.contract import TemporalDifferenceLoss
from rl_plugins.objectives.base.networks import LiveNetwork, Role, frozen, policy_mask_key, run
from rl_plugins.objectives.base.time import PREVIOUS, along_time, memory_keys


class PolicyValue(NamedTuple):
    """log π and min Q at the policy's own action, both ``[*]``, its outputs by name, and its action mask."""

    log_prob: Tensor
    value: Tensor
    outputs: dict[str, Tensor]
    mask: Tensor | None = None


class SoftActorCritic(TemporalDifferenceLoss):
    """The three terms of SAC. Only the critics' passes gradients to the batch, a task latent included."""

    out_keys = ["loss_actor", "loss_qvalue", "loss_alpha", "alpha", "entropy"]  # noqa: RUF012
    _schedulable_buffers = frozenset({"reward_scale", "qvalue_coeff"})
    _network_names = ("actor_network", "qvalue_network")
    _mask_key: NestedKey | None = None

    def _set_up(self, **coefficients: float) -> None:
        if self.loss_function not in ("l2", "smooth_l1", "l1"):
            raise ValueError(f"loss_function must be 'l2', 'smooth_l1' or 'l1', got {self.loss_function!r}.")
        self._register_coefficients(**coefficients)
        self.log_alpha.data = self.log_alpha.data.to(next(self.actor_network.parameters()).dtype)
        self._critic_action_key = self.actor_network.dist_sample_keys[0]
        inputs = dict.fromkeys([*self.actor_network.in_keys, *self.qvalue_network.in_keys])
        # Selecting a group together with one of its entries would drop the others.
        whole = [key for key in inputs if isinstance(key, str) or key[0] not in inputs]
        self._state_keys = [key for key in whole if key != self._critic_action_key]
        self._mask_key = policy_mask_key(self.actor_network)
        self.make_value_estimator()
        self.target_entropy  # noqa: B018  (TorchRL creates it on first use, too late for a nested load)

    @property
    def in_keys(self) -> list[NestedKey]:
        return self._transition_keys(self._state_keys)

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        alpha = self._alpha.reshape(())
        policy = self._policy_value(self._states(tensordict).detach(), "fixed")
        with frozen(self.actor_network):
            following = self._policy_value(self._states(tensordict, following=True), "target")
        valid = self._read_valid(tensordict, policy.value.shape)
        soft_value = following.value - alpha * following.log_prob
        target = self._soft_returns(tensordict, soft_value[..., None], valid)
        values = self._stored_values(tensordict, policy)
        loss_qvalue = distance_loss(values, target.expand_as(values), self.loss_function).sum(-1)
        return self._terms(tensordict, policy, loss_qvalue, target - values.detach(), valid)

    def _soft_returns(self, data: TensorDictBase, next_value: Tensor, valid: Tensor | None) -> Tensor:
        """The scaled reward plus the discounted ``next_value``, ``[*, N]``."""
        reward = self._read_scalar(data, ("next", self.tensor_keys.reward), next_value.shape[:-1])
        reward = self.reward_scale * reward.detach().to(next_value)
        return self._returns(data, reward[..., None].expand_as(next_value), next_value, valid)

    def _terms(
        self,
        data: TensorDictBase,
        policy: PolicyValue,
        loss_qvalue: Tensor,
        error: Tensor,
        valid: Tensor | None,
    ) -> TensorDictBase:
        """The loss's outputs, given the critics' term and each critic's TD error."""
        alpha, weight = self._alpha.reshape(()), self._read_weight(data, policy.value.shape)
        loss_actor = alpha * policy.log_prob - policy.value + self._penalty(data, policy, valid)
        shortfall = policy.log_prob.detach() + self._entropy_target(policy)
        loss_alpha = 0 * shortfall if self.fixed_alpha else -self.log_alpha.reshape(()) * shortfall

        self._write_priority(data, error.abs().amax(-1), valid)
        return TensorDict(
            loss_actor=self._reduced(loss_actor, valid, weight),
            loss_qvalue=self._reduced(self.qvalue_coeff * loss_qvalue, valid, weight),
            loss_alpha=self._reduced(loss_alpha, valid, weight),
            alpha=alpha,
            entropy=masked_reduce(-policy.log_prob.detach(), valid),
        )

    def statistics(self, tensordict: TensorDictBase) -> dict[str, float]:
        """The mean, std, min and max of each critic's Q, of log π and of the policy's outputs on a batch.

        They are apart from ``forward`` so that they cost nothing between logs. No random state changes.
        """
        devices = [self.log_alpha.device] if self.log_alpha.is_cuda else []
        with torch.random.fork_rng(devices), frozen(self.actor_network), frozen(self.qvalue_network):
            policy = self._policy_value(self._states(tensordict), "online")
            values = self._stored_values(tensordict, policy)
        valid = self._read_valid(tensordict, policy.value.shape)
        named = {f"q{i}": q for i, q in enumerate(values.unbind(-1), 1)}
        found = {}
        for name, tensor in {**named, "log_prob": policy.log_prob, **policy.outputs}.items():
            kept = tensor if valid is None else tensor[valid]
            figures = {
                "mean": kept.mean(),
                "std": kept.std(correction=0),
                "min": kept.min(),
                "max": kept.max(),
            }
            found.update({f"{name}_{figure}": float(value) for figure, value in figures.items()})
        return found

    def _make_vmap(self) -> None:
        """TorchRL stores a closure here, which keeps its loss from being pickled."""

    def _policy_value(self, states: TensorDictBase, critics: Role) -> PolicyValue:
        raise NotImplementedError

    def _stored_values(self, data: TensorDictBase, policy: PolicyValue) -> Tensor:
        """Each critic's value of the stored action, ``[*, critics]``."""
        raise NotImplementedError

    def _penalty(self, data: TensorDictBase, policy: PolicyValue, valid: Tensor | None) -> Any:
        return 0.0

    def _entropy_target(self, policy: PolicyValue) -> Tensor:
        return self.target_entropy

    def _states(self, data: TensorDictBase, following: bool = False) -> TensorDictBase:
        inputs, memory = self._network_inputs(data, following), self._memory()
        states = inputs.select(*[key for key in self._state_keys if key not in memory])
        if memory:  # no collector stores a critic's hidden state
            states = inputs.select(*self._state_keys, PREVIOUS, strict=False)
        if (key := self._mask_key) is not None:
            mask = self._read_mask(data, key, states[key].shape, following=following)
            states = states.clone(False).set(key, mask)
        return states

    def _distribution_parameters(self, states: TensorDictBase) -> dict[str, Tensor]:
        """The arguments of the actor's distribution, by name."""
        *body, head = self.actor_network.module
        if isinstance(body[0], LiveNetwork):
            output = body[0].outputs(states, "online")
        else:
            actor = self.actor_network
            with self.actor_network_params.to_module(actor, preserve_module_state=False):
                output = along_time(actor.get_dist_params, states.clone(False), memory_keys(actor))
        named = zip(head.dist_keys, head.in_keys, strict=True)
        return {name: (states if key == self._mask_key else output)[key] for name, key in named}

    def _critic_outputs(self, inputs: TensorDictBase, role: Role, key: NestedKey) -> Tensor:
        if self.num_qvalue_nets is None:
            return self._run("qvalue_network", inputs, role).get(key)
        return self._each_critic(inputs, role, key)

    def _critics(self, inputs: TensorDictBase, role: Role, key: NestedKey, like: Tensor) -> Tensor:
        """For outputs shaped ``like`` ``[*, N]``, those of all critics as ``[*, critics, N]``."""
        values = self._critic_outputs(inputs, role, key)
        if values.ndim != like.ndim + 1 or values.shape[:-2] + values.shape[-1:] != like.shape:
            raise ValueError(
                f"The critics' {key!r} has shape {tuple(values.shape)}; expected {tuple(like.shape)} for "
                "each, which with num_qvalue_nets=None means a second-to-last dimension over the critics."
            )
        return values

    def _each_critic(self, inputs: TensorDictBase, role: Role, key: NestedKey) -> Tensor:
        """For the copies that TorchRL makes of a single critic."""

        def output(params: TensorDictBase) -> Tensor:
            return run(self.qvalue_network, params, inputs).get(key)

        params = self._params("qvalue_network", role)
        with frozen(self.qvalue_network) if role == "target" else nullcontext():
            if self.deactivate_vmap or memory_keys(self.qvalue_network):  # vmap cannot run PyTorch's RNNs
                return torch.stack([output(each) for each in params.unbind(0)], -2)
            return torch.vmap(output, randomness=self.vmap_randomness)(params).movedim(0, -2)


def checked_alpha(alpha_init: float) -> float:
    if not alpha_init > 0:
        raise ValueError(f"alpha_init must be positive, got {alpha_init}.")
    return alpha_init
