"""What the algorithms with many Q heads share."""

from typing import Any, ClassVar

import numpy as np

from rl_plugins.modules import Agent
from rl_plugins.objectives import EnsembleDQNLoss
from rl_plugins.sb3.common.arguments import by_name
from rl_plugins.sb3.common.replay_buffers import IndexedReplayBuffer
from rl_plugins.sb3.common.settings import COUNT, FINITE, SHARE, WEIGHT, setting
from rl_plugins.sb3.common.sizes import check_replay_sizes
from rl_plugins.sb3.dqn.algorithm import DQN
from rl_plugins.sb3.dqn.ensemble_policies import CnnPolicy, MlpPolicy, MultiInputPolicy


class EnsembleDQN(DQN):
    """Trains ``n_members`` members, of ``heads_per_member`` heads each, from one buffer with masks."""

    policy_aliases = by_name(MlpPolicy, CnnPolicy, MultiInputPolicy)
    heads_per_member: ClassVar[int] = 1
    n_members: int = setting(COUNT, fixed=True)
    prior_scale: float = setting(WEIGHT, on_change="_rescale_priors")
    mask_probability: float = setting(SHARE)
    act: str = setting()
    kappa: float = setting(FINITE)

    def _policy_additions(self) -> dict[str, Any]:
        return {
            **super()._policy_additions(),
            "n_members": self.n_members,
            "prior_scale": self.prior_scale,
            "bounded": self.heads_per_member > 1,
            "rule": self.act,
            "kappa": self.kappa,
        }

    def _rescale_priors(self, scale: float) -> None:
        if not (scale and self.prior_scale):
            raise AttributeError(
                "prior_scale=0 means no prior networks, so a live model cannot change to or from it."
            )
        self.policy.prior_scale = self.policy.q_net.scale = self.policy.q_net_target.scale = scale

    def _loss_parts(self) -> dict[str, Any]:
        return {**super()._loss_parts(), "kind": EnsembleDQNLoss}

    def _agent(self) -> Agent:
        self._pass_on_rule()
        return self.policy.agent

    def predict(self, *args: Any, **kwargs: Any) -> tuple[np.ndarray, Any]:
        """As ``DQN.predict``, by the rule that ``act`` names. The ``state`` is the episode's member."""
        self._pass_on_rule()
        return super().predict(*args, **kwargs)

    def _pass_on_rule(self) -> None:
        """Not as each is assigned, since ``act`` and ``kappa`` are only valid together."""
        if (self.act, self.kappa) != (self.policy.rule, self.policy.kappa):
            self.policy.set_rule(self.act, self.kappa)

    def _acts_at_every_step(self) -> bool:
        return True

    def _check_sizes(self) -> None:
        check_replay_sizes(self, self.n_members, f" with n_members={self.n_members}")

    def _buffer_settings(self) -> tuple[Any, ...]:
        return self.n_members, self.mask_probability

    def _declare_columns(self, buffer: IndexedReplayBuffer) -> None:
        buffer.keep_masks(self.n_members, self.mask_probability)
