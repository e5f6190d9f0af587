"""The Option-Critic loss."""

from dataclasses import dataclass

from tensordict import NestedKey, TensorDict, TensorDictBase, TensorDictParams
from tensordict.nn import TensorDictModuleBase, dispatch
from torch import Tensor
from torchrl.objectives import ValueEstimators

from rl_plugins.functional import (
    arrival_value,
    log_prob_and_entropy,
    masked_reduce,
    pick,
    termination_advantage,
)
from rl_plugins.objectives._contract import TemporalDifferenceLoss, checked_reduction, frozen, run


class OptionCriticLoss(TemporalDifferenceLoss):
    """Option-Critic (Bacon, Harb and Precup 2017) with a deliberation cost (Harb et al. 2018).

    The batch is an on-policy rollout from an ``OptionCriticActor``, in time order along the dimension named
    "time", or else the last. Returns span the whole rollout unless ``make_value_estimator`` says otherwise.

    Args:
        network: writes ``option_value`` and ``termination``, ``[*, options]``, and ``action_logits``,
            ``[*, options, actions]``.
        entropy_coeff: weight of the intra-option policies' entropy bonus.
        critic_coeff: weight of the critic's term.
        termination_margin: ξ, by which an option may trail the best and still be pushed to go on.
        deliberation_cost: taken from the reward wherever an option ended, and added to ξ.
        state_value: V in the termination advantage, ``"max"`` or ``"epsilon_greedy"`` (at the actor's ε).
        delay_value: whether Q(s', ·) comes from target parameters.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``.

    The four numbers are buffers: assigning to one takes effect in a compiled update too.

    Examples:
        >>> from torchrl.envs import GymEnv, InitTracker
        >>> from torchrl.objectives import SoftUpdate
        >>> from rl_plugins.modules import OptionCriticActor, OptionCriticNetwork
        >>> network = OptionCriticNetwork(in_features=4, n_actions=2, n_options=3)
        >>> env = GymEnv("CartPole-v1").append_transform(InitTracker())
        >>> actor = OptionCriticActor(network, env.action_spec)
        >>> env = env.append_transform(actor.make_tensordict_primer())
        >>> loss = OptionCriticLoss(network)
        >>> updater = SoftUpdate(loss, tau=0.1)
        >>> sorted(key for key in loss(env.rollout(5, actor)).keys() if key.startswith("loss"))
        ['loss_critic', 'loss_entropy', 'loss_policy', 'loss_termination']
    """

    @dataclass
    class _AcceptedKeys:
        option_value: NestedKey = "option_value"
        termination: NestedKey = "termination"
        action_logits: NestedKey = "action_logits"
        action: NestedKey = "action"
        option: NestedKey = "option"
        previous_option: NestedKey = "previous_option"
        switched: NestedKey = "option_switched"
        epsilon: NestedKey = "option_epsilon"
        is_init: NestedKey = "is_init"
        reward: NestedKey = "reward"
        done: NestedKey = "done"
        terminated: NestedKey = "terminated"
        discount: NestedKey = "n_step_discount"
        priority: NestedKey = "td_error"
        priority_weight: NestedKey = "priority_weight"

    default_keys = _AcceptedKeys
    default_value_estimator = ValueEstimators.TD1
    out_keys = [  # noqa: RUF012
        "loss_critic",
        "loss_policy",
        "loss_entropy",
        "loss_termination",
        "entropy",
        "termination_probability",
        "option_value",
    ]
    _schedulable_buffers = frozenset(
        {"entropy_coeff", "critic_coeff", "termination_margin", "deliberation_cost"}
    )

    network: TensorDictModuleBase
    network_params: TensorDictParams
    target_network_params: TensorDictParams

    def __init__(
        self,
        network: TensorDictModuleBase,
        *,
        entropy_coeff: float = 0.01,
        critic_coeff: float = 1.0,
        termination_margin: float = 0.0,
        deliberation_cost: float = 0.0,
        state_value: str = "max",
        delay_value: bool = True,
        reduction: str | None = None,
    ) -> None:
        if state_value not in ("max", "epsilon_greedy"):
            raise ValueError(f"state_value must be 'max' or 'epsilon_greedy', got {state_value!r}.")
        super().__init__()
        self.convert_to_functional(network, "network", create_target_params=delay_value)
        self.state_value = state_value
        self.reduction = checked_reduction(reduction)
        device = next(network.parameters()).device
        for name, value in (
            ("entropy_coeff", entropy_coeff),
            ("critic_coeff", critic_coeff),
            ("termination_margin", termination_margin),
            ("deliberation_cost", deliberation_cost),
        ):
            if not value >= 0:
                raise ValueError(f"{name} cannot be negative, got {value}.")
            self.register_coeff_buffer(name, float(value), device=device)
        self.make_value_estimator()

    @property
    def in_keys(self) -> list[NestedKey]:
        keys = self.tensor_keys
        acted = [keys.option, keys.previous_option, keys.switched, keys.is_init]
        if self.state_value == "epsilon_greedy":
            acted.append(keys.epsilon)
        return self._transition_keys(self.network.in_keys, *acted)

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        keys = self.tensor_keys
        next_values, next_termination = self._next_heads(tensordict.get("next"))
        values, termination, logits = self._heads(self.network_params, tensordict)
        shape = values.shape[:-1]
        action = self._read_action(tensordict, shape, logits.shape[-1])
        option, previous, switched, is_first, reward = (
            self._read_scalar(tensordict, key, shape)
            for key in (keys.option, keys.previous_option, keys.switched, keys.is_init, ("next", keys.reward))
        )
        valid, weight = self._read_valid(tensordict, shape), self._read_weight(tensordict, shape)
        continuing = ~is_first.bool()

        reward = reward.detach().to(values.dtype) - self.deliberation_cost * (switched.bool() & continuing)
        arrival = arrival_value(next_values, next_termination, option)
        returns = self._returns(tensordict, reward.unsqueeze(-1), arrival.unsqueeze(-1), valid).squeeze(-1)
        value = pick(values, option)
        error = returns - value
        log_prob, entropy = log_prob_and_entropy(logits, option, action)

        previous = previous * continuing  # there is none on a first step, whatever the entry holds
        epsilon = 0.0 if self.state_value == "max" else self._read_scalar(tensordict, keys.epsilon, shape)
        margin = self.termination_margin + self.deliberation_cost
        advantage = termination_advantage(values.detach(), previous, margin, epsilon)
        beta = pick(termination, previous)

        self._write_priority(tensordict, error, valid)
        return TensorDict(
            loss_critic=self._reduce(self.critic_coeff * 0.5 * error.square(), valid, weight),
            loss_policy=self._reduce(-log_prob * error.detach(), valid, weight),
            loss_entropy=self._reduce(-self.entropy_coeff * entropy, valid, weight),
            loss_termination=self._reduce(beta * advantage * continuing, valid, weight),
            entropy=masked_reduce(entropy.detach(), valid),
            termination_probability=masked_reduce(
                beta.detach(), continuing if valid is None else continuing & valid
            ),
            option_value=masked_reduce(value.detach(), valid),
        )

    def _heads(self, params: TensorDictBase, data: TensorDictBase) -> tuple[Tensor, Tensor, Tensor]:
        keys = self.tensor_keys
        output = run(self.network, params, data)
        values, logits = output[keys.option_value], output[keys.action_logits]
        return (
            values,
            self._read(output, keys.termination, values.shape),
            self._read(output, keys.action_logits, (*values.shape, logits.shape[-1])),
        )

    def _next_heads(self, following: TensorDictBase) -> tuple[Tensor, Tensor]:
        """Q̄(s', ·) from the target, and β(s', ·) from the network that acts."""
        with frozen(self.network):
            values = self._heads(self.target_network_params, following)[0]
            return values, self._heads(self.network_params, following)[1]
