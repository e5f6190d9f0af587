"""The proximal form of the Option-Critic loss."""

from collections.abc import Sequence
from dataclasses import dataclass

from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase, dispatch

from rl_plugins.functional import masked_reduce
from rl_plugins.functional.option_critic import option_policy
from rl_plugins.objectives.base.advantage import CLIPPED_OUTPUTS, ClippedLoss
from rl_plugins.objectives.base.contract import Distance, Reduction
from rl_plugins.objectives.options.base import OptionLoss, StateValue


class ProximalOptionCriticLoss(OptionLoss, ClippedLoss):
    """Proximal Option-Critic (Klissarov et al. 2017): PPO within each option, and Option-Critic between them.

    The advantage is G - Q(s, ω), where G is the λ-return that bootstraps from the arrival value. Call
    ``add_advantages`` on each rollout of an ``OptionCriticActor``, and then train on minibatches of it.
    With one option and no deliberation cost or margin, this is ``ClipPPOLoss``.

    See "Learnings Options End-to-End for Continuous Action Tasks", https://arxiv.org/abs/1712.00004.

    ``network``, ``termination_margin``, ``deliberation_cost``, ``state_value``, ``action_sizes``, ``n_given``
    and ``action_mask_key`` are as for ``OptionCriticLoss``, and the other arguments as for ``ClipPPOLoss``.
    The coefficients are buffers: assigning to one takes effect in a compiled update too.

    Examples:
        >>> from torchrl.envs import GymEnv, InitTracker
        >>> from rl_plugins.modules import OptionCriticActor, OptionCriticNetwork
        >>> network = OptionCriticNetwork(in_features=3, n_actions=1, n_options=2, continuous=True)
        >>> env = GymEnv("Pendulum-v1").append_transform(InitTracker())
        >>> actor = OptionCriticActor(network, env.action_spec)
        >>> env = env.append_transform(actor.make_tensordict_primer())
        >>> loss = ProximalOptionCriticLoss(network, deliberation_cost=0.01)
        >>> rollout = loss.add_advantages(env.rollout(8, actor))
        >>> sorted(key for key in loss(rollout[:4]).keys() if key.startswith("loss"))
        ['loss_critic', 'loss_entropy', 'loss_objective', 'loss_termination']
    """

    @dataclass
    class _AcceptedKeys(OptionLoss._AcceptedKeys):
        advantage: NestedKey = "advantage"
        value_target: NestedKey = "value_target"
        value: NestedKey = "state_value"
        sample_log_prob: NestedKey = "action_log_prob"

    default_keys = _AcceptedKeys
    out_keys = [*CLIPPED_OUTPUTS, "loss_termination", "termination_probability", "option_value"]  # noqa: RUF012

    def __init__(
        self,
        network: TensorDictModuleBase,
        *,
        clip_epsilon: float = 0.2,
        entropy_coeff: float = 0.01,
        critic_coeff: float = 1.0,
        loss_critic_type: Distance = "smooth_l1",
        normalize_advantage: bool = False,
        clip_value: float | None = None,
        pessimistic_value: bool = True,
        termination_margin: float = 0.0,
        deliberation_cost: float = 0.0,
        state_value: StateValue = "max",
        action_sizes: Sequence[int] | None = None,
        action_mask_key: NestedKey | None = None,
        n_given: int | None = None,
        reduction: Reduction | None = None,
    ) -> None:
        super().__init__()
        self._init_options(network, False, state_value, termination_margin, deliberation_cost)
        self._init_actions(action_sizes, action_mask_key, n_given)
        self._init_clipping(clip_epsilon, clip_value, pessimistic_value)
        self._init_terms(loss_critic_type, normalize_advantage, reduction, entropy_coeff, critic_coeff)

    @property
    def in_keys(self) -> list[NestedKey]:
        return self._option_keys(*self._old_keys())

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        target = self._missing_targets(tensordict)
        heads = self._heads(tensordict)
        value, log_prob, entropy = self._score(tensordict, heads)
        valid, weight = self._read_valid(tensordict, value.shape), self._read_weight(tensordict, value.shape)
        return TensorDict(
            **self._terms(tensordict, target, value, log_prob, entropy),
            **self._termination_terms(tensordict, heads, valid, weight),
            option_value=masked_reduce(value.detach(), valid),
        )

    def add_advantages(self, rollout: TensorDictBase) -> TensorDictBase:
        """Write ``advantage``, ``value_target`` and ``state_value``, Q(s, ω), into a time-ordered rollout.

        The policies' parameters go in too, for ``diagnostics``, and ``action_log_prob`` if it is missing.
        """
        keys = self.tensor_keys
        heads = self._heads(rollout, "frozen")
        value, log_prob, _ = self._score(rollout, heads)
        rollout.setdefault(keys.sample_log_prob, log_prob)
        if heads.scale is None:
            rollout.set(keys.action_logits, heads.policy)
        else:
            rollout.set(keys.loc, heads.policy).set(keys.scale, heads.scale)
        return self._write_advantages(rollout, value)

    def diagnostics(self, rollout: TensorDictBase) -> dict[str, float]:
        """As ``ClipPPOLoss.diagnostics``, for the options that acted, since ``add_advantages(rollout)``."""
        heads = self._heads(rollout, "frozen")
        value = self._score(rollout, heads)[0]
        option = self._read_scalar(rollout, self.tensor_keys.option, value.shape)
        old, new = (
            option_policy(self._allowed(rollout, policy, scale), option, scale, self.action_sizes)
            for policy, scale in (self._read_policies(rollout, heads.values.shape), heads[2:4])
        )
        return self._compare(rollout, value, old, new)
