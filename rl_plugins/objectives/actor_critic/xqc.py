"""The XQC loss."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import ProbabilisticTensorDictSequential, TensorDictModuleBase, dispatch
from torch import Tensor
from torchrl.objectives import ValueEstimators
from torchrl.objectives.value import TD0Estimator

from rl_plugins.functional.categorical import atoms_like, categorical_mean, categorical_projection
from rl_plugins.modules.normalized import batch_statistics, normalized_parts
from rl_plugins.modules.units import RETURN_BOUND
from rl_plugins.objectives.actor_critic.sac import SACLoss
from rl_plugins.objectives.base.networks import Role, frozen, live_networks

ALPHA_INIT = 0.01
ENTROPY_PER_ACTION = -0.5


class XQCLoss(SACLoss):
    """XQC (Palenicek et al. 2025, https://arxiv.org/abs/2509.25174): SAC with a well-conditioned critic.

    Each critic is a distribution on atoms in [-5, 5], and learns by cross-entropy. So the scaled returns must
    lie there: ``RewardScale.for_returns`` is what to divide the rewards by. Call ``normalize_weights`` after
    each step of the optimizer, as a ``Learner`` does.

    Args:
        actor_network: as for ``SACLoss``; in the paper, around a ``NormalizedActor``.
        qvalue_network: holds all critics, as ``NormalizedCritics`` does, and writes ``state_action_logits``,
            ``[*, critics, atoms]``. The module itself trains.
        alpha_init: α at the start, in the units of the scaled returns.
        target_entropy: with ``"auto"``, half of SAC's: minus half the action's size.
        renormalizes: use batch renormalization (Ioffe 2017). Pass it where a batch holds only a few tasks or
            episodes, whose statistics are then too noisy to normalize by.
        **kwargs: as for ``SACLoss``, but for ``num_qvalue_nets`` and ``loss_function``.

    Examples:
        >>> from tensordict.nn import TensorDictModule
        >>> from torchrl.envs import GymEnv
        >>> from torchrl.modules import ProbabilisticActor, TanhNormal
        >>> from torchrl.objectives import SoftUpdate
        >>> from rl_plugins.modules import NormalizedActor, NormalizedCritics
        >>> env = GymEnv("Pendulum-v1")
        >>> actor = ProbabilisticActor(
        ...     TensorDictModule(NormalizedActor(3, 1), ["observation"], ["loc", "scale"]), ["loc", "scale"],
        ...     spec=env.action_spec, distribution_class=TanhNormal,
        ...     distribution_kwargs={"low": -2, "high": 2})
        >>> critics = TensorDictModule(
        ...     NormalizedCritics(3 + 1), ["observation", "action"], ["state_action_logits"])
        >>> loss = XQCLoss(actor, critics, reward_scale=1 / 200)
        >>> updater = SoftUpdate(loss, tau=0.01)
        >>> sorted(loss(env.rollout(5, actor)).keys())
        ['alpha', 'entropy', 'loss_actor', 'loss_alpha', 'loss_qvalue']
    """

    @dataclass
    class _AcceptedKeys(SACLoss._AcceptedKeys):
        state_action_logits: NestedKey = "state_action_logits"

    default_keys = _AcceptedKeys
    _estimators: ClassVar[dict[ValueEstimators, type]] = {ValueEstimators.TD0: TD0Estimator}

    def __init__(
        self,
        actor_network: ProbabilisticTensorDictSequential,
        qvalue_network: TensorDictModuleBase,
        *,
        alpha_init: float = ALPHA_INIT,
        target_entropy: Any = "auto",
        renormalizes: bool = False,
        **kwargs: Any,
    ) -> None:
        if refused := sorted(kwargs.keys() & {"num_qvalue_nets", "loss_function"}):
            raise TypeError(f"XQCLoss takes no {refused[0]}: one module holds its categorical critics.")
        options: Any = {"num_qvalue_nets": None, "alpha_init": alpha_init, "target_entropy": target_entropy}
        super().__init__(actor_network, qvalue_network, **options, **kwargs)
        self.renormalizes = renormalizes
        if self._memory():
            raise TypeError(
                "XQCLoss joins present and next states in one batch, and takes no recurrent module."
            )
        if isinstance(target_entropy, str):
            self.target_entropy.mul_(-ENTROPY_PER_ACTION)

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        states, following = self._states(tensordict), self._states(tensordict, following=True).detach()
        with frozen(self.actor_network):
            next_action, next_log_prob, _ = self._draw(following)
        shape = next_log_prob.shape
        valid = self._read_valid(tensordict, shape)
        statistics = partial(batch_statistics, renormalizes=self.renormalizes)
        with statistics(self.actor_network, tracks=True, valid=valid):
            policy = self._policy_value(states.detach(), "fixed")  # the critics use running statistics

        # (s, a) and (s', a') are one batch, so that batch norm treats both alike (Bhatt et al. 2024).
        action = self._read(tensordict, self.tensor_keys.action, next_action.shape).detach().to(next_action)
        both, actions = torch.stack([states, following]), torch.stack([action, next_action])  # type: ignore[list-item]
        is_real = None if valid is None else torch.stack([valid, valid])
        with statistics(self.qvalue_network, tracks=False, valid=is_real):
            next_logits = self._logits(both, actions, "target")[1]
        with statistics(self.qvalue_network, tracks=True, valid=is_real):
            logits = self._logits(both, actions, "online")[0]

        # The critic with the lower mean gives the target.
        lower = categorical_mean(next_logits, RETURN_BOUND).argmin(-1)
        next_logits = next_logits.take_along_dim(lower[..., None, None], -2).squeeze(-2)
        atoms = atoms_like(logits, RETURN_BOUND)
        returns = self._soft_returns(tensordict, atoms - self._alpha * next_log_prob[..., None], valid)
        target = categorical_projection(next_logits.softmax(-1), returns, RETURN_BOUND).unsqueeze(-2)
        loss_qvalue = -(target * logits.log_softmax(-1)).sum((-2, -1))
        error = (target * atoms).sum(-1) - categorical_mean(logits.detach(), RETURN_BOUND)
        return self._terms(tensordict, policy, loss_qvalue, error, valid)

    def normalize_weights(self) -> None:
        """Give each unit of the actor's and the critics' normalized networks weights of norm 1."""
        for keyed in (self.actor_network, self.qvalue_network):
            for network in [live.network for live in live_networks(keyed)] or [keyed]:
                for part in normalized_parts(network):
                    part.normalize_weights()

    def _logits(self, states: Any, action: Tensor, role: Role) -> Tensor:
        key = self.tensor_keys.state_action_logits
        logits = self._critic_outputs(states.clone(False).set(self._critic_action_key, action), role, key)
        if logits is None or logits.shape[:-2] != action.shape[:-1] or logits.shape[-1] < 2:
            found = "nothing" if logits is None else f"the shape {tuple(logits.shape)}"
            raise ValueError(f"The critics must write {key!r} as [*, critics, atoms]; got {found}.")
        return logits

    def _values(self, states: TensorDictBase, action: Tensor, role: Role) -> Tensor:
        return categorical_mean(self._logits(states, action, role), RETURN_BOUND)
