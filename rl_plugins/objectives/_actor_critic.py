"""Running a TorchRL actor and critic, for the losses that train such a pair."""

from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import CompositeDistribution, TensorDictModuleBase, dispatch
from torch import Tensor
from torch.distributions import Categorical, Distribution
from torchrl.modules import OneHotCategorical
from torchrl.modules.distributions.utils import has_analytic_entropy

from rl_plugins.functional import pick
from rl_plugins.functional.policy_gradient import joint
from rl_plugins.functional.tensors import require_shape
from rl_plugins.objectives._advantage import AdvantageLoss
from rl_plugins.objectives._networks import frozen


class ActorCriticLoss(AdvantageLoss):
    """An advantage loss over a probabilistic actor and a state-value critic.

    An actor may instead have ``evaluate_actions(tensordict)``, which returns the value, the stored action's
    log-probability and the entropy in one pass. If that entropy is None, -log π stands in for it.
    """

    actor_network: TensorDictModuleBase
    critic_network: TensorDictModuleBase

    def __init__(self, actor: TensorDictModuleBase, critic: TensorDictModuleBase) -> None:
        if not (hasattr(actor, "get_dist") or hasattr(actor, "evaluate_actions")):
            raise TypeError(f"The actor must be a ProbabilisticActor, not a {type(actor).__name__}.")
        if len(actor.dist_sample_keys) != 1:
            raise TypeError(
                f"The actor must write one action, not {actor.dist_sample_keys}. Stack the parts in one "
                "tensor, or use TorchRL's own loss for a CompositeDistribution."
            )
        super().__init__(actor, critic, functional=False)
        if self.tensor_keys.value not in critic.out_keys:  # the estimator insists on one of those
            self.set_keys(value=critic.out_keys[-1])

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        target = self._missing_targets(tensordict)
        return TensorDict(self._terms(tensordict, target, *self._evaluate(tensordict)))

    def add_advantages(self, rollout: TensorDictBase) -> TensorDictBase:
        """Write ``advantage``, ``value_target`` and ``state_value`` into a rollout that is in time order.

        Call this before shuffling the rollout into minibatches, or training on it more than once.
        """
        return self._write_advantages(rollout, self._frozen_value(rollout))

    def diagnostics(self, rollout: TensorDictBase) -> dict[str, float]:
        """How the policy now stands on a collected ``rollout``, which holds the old policy's parameters.

        Gives ``kl``, the exact KL(old‖new), and ``advantage_abs``. For a Gaussian it also gives
        ``policy_variance``, ``policy_mean_rms`` and ``policy_mean_max``.
        """
        with frozen(self.actor_network):
            old = self.actor_network.build_dist_from_params(rollout)
            new = self.actor_network.get_dist(self._inputs(rollout))
        return self._compare(rollout, self._frozen_value(rollout), old, new)

    def _network_keys(self) -> list[NestedKey]:
        """What the networks read from the batch."""
        from_batch = [key for key in self.critic_network.in_keys if key not in self.actor_network.out_keys]
        return list(dict.fromkeys([*self.actor_network.in_keys, *from_batch]))

    def _actor_critic_keys(self, *others: NestedKey) -> list[NestedKey]:
        """Only the critic looks at the next state, unless it needs the actor to run first."""
        valued = self._network_keys() if self._critic_reads_actor() else self.critic_network.in_keys
        return self._transition_keys(valued, *self.actor_network.in_keys, *others)

    def _critic_reads_actor(self) -> bool:
        """As when the critic is a head on the actor's features."""
        return any(key not in self._network_keys() for key in self.critic_network.in_keys)

    def _inputs(self, data: TensorDictBase) -> TensorDictBase:
        return data.select(*self._network_keys(), strict=False).clone(False)

    def _value(self, inputs: TensorDictBase) -> Tensor:
        value = self.critic_network(inputs)[self.tensor_keys.value]
        require_shape(self.tensor_keys.value, value, (*value.shape[:-1], 1))
        return value.squeeze(-1)

    def _frozen_value(self, data: TensorDictBase) -> Tensor:
        inputs = self._inputs(data)
        if self._critic_reads_actor():
            with frozen(self.actor_network):
                self.actor_network.get_dist(inputs)
        with frozen(self.critic_network):
            return self._value(inputs)

    def _value_targets(self, data: TensorDictBase) -> Tensor:
        next_value = self._frozen_value(data.get("next"))
        reward = self._read_scalar(data, ("next", self.tensor_keys.reward), next_value.shape)
        reward, valid = reward.detach().to(next_value.dtype), self._read_valid(data, next_value.shape)
        return self._returns(data, reward.unsqueeze(-1), next_value.unsqueeze(-1), valid).squeeze(-1)

    def _evaluate(self, data: TensorDictBase) -> tuple[Tensor, Tensor, Tensor]:
        """V(s), and the log-probability and entropy of the whole action."""
        if hasattr(self.actor_network, "evaluate_actions"):
            value, log_prob, entropy = self.actor_network.evaluate_actions(data)
            entropy = -log_prob if entropy is None else entropy
        else:
            inputs = self._inputs(data)
            policy = self.actor_network.get_dist(inputs)
            value, log_prob, entropy = self._value(inputs), self._log_prob(data, policy), _entropy(policy)
        return value, joint(log_prob, value.shape), joint(entropy, value.shape)

    def _log_prob(self, data: TensorDictBase, policy: Distribution) -> Tensor:
        if isinstance(policy, CompositeDistribution):
            raise TypeError(
                f"{type(self).__name__} does not take a CompositeDistribution; TorchRL's own does."
            )
        shape = policy.batch_shape
        if isinstance(policy, Categorical) and type(policy) in (Categorical, OneHotCategorical):
            return pick(policy.logits, self._read_action(data, shape, policy.logits.shape[-1]))
        # TorchRL's masked one-hot distribution declares no event shape.
        expected = policy.mode.shape if isinstance(policy, Categorical) else shape + policy.event_shape
        return policy.log_prob(self._read(data, self.tensor_keys.action, expected).detach())


def _entropy(policy: Distribution) -> Tensor:
    if has_analytic_entropy(policy):
        return policy.entropy()
    return -policy.log_prob(policy.rsample())
