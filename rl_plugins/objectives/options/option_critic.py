"""The Option-Critic loss."""

from collections.abc import Sequence

from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase, dispatch
from torchrl.objectives import ValueEstimators

from rl_plugins.functional import masked_reduce
from rl_plugins.objectives.base.contract import Reduction, checked_reduction
from rl_plugins.objectives.options.base import OptionLoss, StateValue


class OptionCriticLoss(OptionLoss):
    """Option-Critic (Bacon, Harb and Precup 2017) with a deliberation cost (Harb et al. 2018).

    The batch is an on-policy rollout from an ``OptionCriticActor``, in time order along the dimension named
    "time", or else the last. Returns span the whole rollout unless ``make_value_estimator`` says otherwise.

    See "The Option-Critic Architecture", https://arxiv.org/abs/1609.05140, and "When Waiting is not an
    Option", https://arxiv.org/abs/1709.04571.

    Args:
        network: writes ``option_value`` and ``termination``, ``[*, options]``, and ``action_logits``,
            ``[*, options, actions]``. For continuous actions, ``loc`` and ``scale`` replace the logits.
        entropy_coeff: weight of the intra-option policies' entropy bonus.
        critic_coeff: weight of the critic's term.
        termination_margin: ξ, by which an option may trail the best and still be pushed to go on.
        deliberation_cost: taken from the reward wherever an option ended, and added to ξ.
        state_value: V in the termination advantage, ``"max"`` or ``"epsilon_greedy"`` (at the actor's ε).
        delay_value: whether Q(s', ·) comes from target parameters.
        action_sizes: the number of choices in each part, if an action has several. By default, those that an
            ``OptionCriticNetwork`` was built for.
        action_mask_key: the boolean mask of each step's valid actions, laid out as one option's logits. By
            default, ``action_mask`` if it is there.
        n_given: the number of given options, whose values follow the others'. By default, what an
            ``OptionCriticNetwork`` was built for.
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
    _schedulable_buffers = frozenset({"entropy_coeff", "critic_coeff"})

    def __init__(
        self,
        network: TensorDictModuleBase,
        *,
        entropy_coeff: float = 0.01,
        critic_coeff: float = 1.0,
        termination_margin: float = 0.0,
        deliberation_cost: float = 0.0,
        state_value: StateValue = "max",
        delay_value: bool = True,
        action_sizes: Sequence[int] | None = None,
        action_mask_key: NestedKey | None = None,
        n_given: int | None = None,
        reduction: Reduction | None = None,
    ) -> None:
        super().__init__()
        self.reduction = checked_reduction(reduction)
        self._init_options(network, delay_value, state_value, termination_margin, deliberation_cost)
        self._init_actions(action_sizes, action_mask_key, n_given)
        self._register_coefficients(entropy_coeff=entropy_coeff, critic_coeff=critic_coeff)
        self.make_value_estimator()

    @property
    def in_keys(self) -> list[NestedKey]:
        return self._option_keys()

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """The loss terms on a rollout, which gains each step's absolute error as ``td_error``.

        Returns:
            The four ``loss_*`` terms, to be summed, and the detached means of the entropy, β and Q.
        """
        # Targets come first: fresh noise is written in place, and backward needs the online pass's.
        returns = self._value_targets(tensordict)
        heads = self._heads(tensordict)
        value, log_prob, entropy = self._score(tensordict, heads)
        valid, weight = self._read_valid(tensordict, value.shape), self._read_weight(tensordict, value.shape)
        error = returns - value
        self._write_priority(tensordict, error.detach().abs(), valid)
        return TensorDict(
            loss_critic=self._reduced(self.critic_coeff * 0.5 * error.square(), valid, weight),
            loss_policy=self._reduced(-log_prob * error.detach(), valid, weight),
            loss_entropy=self._reduced(-self.entropy_coeff * entropy, valid, weight),
            **self._termination_terms(tensordict, heads, valid, weight),
            entropy=masked_reduce(entropy.detach(), valid),
            option_value=masked_reduce(value.detach(), valid),
        )
