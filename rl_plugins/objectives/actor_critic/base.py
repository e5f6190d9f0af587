"""Running a TorchRL actor and critic, for the losses that train such a pair."""

from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import CompositeDistribution, TensorDictModuleBase, dispatch
from torch import Tensor
from torch.distributions import Categorical, Distribution
from torchrl.modules import MaskedCategorical, OneHotCategorical
from torchrl.modules.distributions.utils import has_analytic_entropy

from rl_plugins.functional import pick
from rl_plugins.functional.policy_gradient import categorical_entropy, joint
from rl_plugins.functional.tensors import require_shape
from rl_plugins.modules.agents.adapter import keys_named
from rl_plugins.objectives.base.advantage import AdvantageLoss
from rl_plugins.objectives.base.networks import frozen, policy_mask_key
from rl_plugins.objectives.base.time import PREVIOUS, along_time, memory_keys


class ActorCriticLoss(AdvantageLoss):
    """An advantage loss over a probabilistic actor and a state-value critic.

    An actor may instead have ``evaluate_actions(tensordict)``, which returns the value, the stored action's
    log-probability and the entropy in one pass. If that entropy is None, -log π stands in for it.
    """

    actor_network: TensorDictModuleBase
    critic_network: TensorDictModuleBase
    _network_names = ("actor_network", "critic_network")
    _mask_key: NestedKey | None = None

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
            self.set_keys(value=_value_key(critic))
        self._mask_key = policy_mask_key(actor)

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
        actor, inputs = self.actor_network, self._inputs(rollout)
        with frozen(actor):
            old = actor.build_dist_from_params(rollout.clone(False).update(inputs))
            new = along_time(actor.get_dist, inputs, memory_keys(actor))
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

    def _inputs(self, data: TensorDictBase, following: bool = False) -> TensorDictBase:
        states = self._network_inputs(data, following)
        inputs = states.select(*self._network_keys(), PREVIOUS, strict=False).clone(False)
        if (key := self._mask_key) is not None and not following:
            inputs.set(key, self._read_mask(data, key, data[key].shape))
        return inputs

    def _value(self, outputs: TensorDictBase) -> Tensor:
        value = outputs[self.tensor_keys.value]
        require_shape(self.tensor_keys.value, value, (*value.shape[:-1], 1))
        return value.squeeze(-1)

    def _frozen_value(self, data: TensorDictBase, following: bool = False) -> Tensor:
        actor, critic, needs_actor = self.actor_network, self.critic_network, self._critic_reads_actor()

        def outputs(inputs: TensorDictBase) -> TensorDictBase:
            if needs_actor:
                with frozen(actor):  # no distribution is built, since a final state may allow no action
                    getattr(actor, "get_dist_params", actor.get_dist)(inputs)
            with frozen(critic):
                return critic(inputs)

        memory = self._memory() if needs_actor else memory_keys(critic)
        return self._value(along_time(outputs, self._inputs(data, following), memory))

    def _value_targets(self, data: TensorDictBase) -> Tensor:
        next_value = self._frozen_value(data, following=True)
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
            value = self._value(self.critic_network(inputs))
            log_prob, entropy = self._log_prob(data, policy), _entropy(policy)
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


def _value_key(critic: TensorDictModuleBase) -> NestedKey:
    """The output named ``state_value``, or else the only one that is neither a feature nor a hidden state."""
    parts = [part for part in critic.modules() if isinstance(part, TensorDictModuleBase)]
    # A part that overwrites its input does not use that output up.
    used = {key for part in parts for key in part.in_keys if key not in part.out_keys}
    finals = [key for key in critic.out_keys if key not in {"_", *used, *memory_keys(critic).values()}]
    found = keys_named(critic.out_keys, "state_value") or finals
    if len(found) != 1:
        raise ValueError(f"The critic writes {critic.out_keys}. Name just one of them 'state_value'.")
    return found[0]


def _entropy(policy: Distribution) -> Tensor:
    if isinstance(policy, MaskedCategorical):  # the gradient of its own entropy can overflow
        return categorical_entropy(policy.logits)
    if has_analytic_entropy(policy):
        return policy.entropy()
    return -policy.log_prob(policy.rsample())
