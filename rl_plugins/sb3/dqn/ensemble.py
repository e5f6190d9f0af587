"""What the SB3 classes with many Q heads share."""

import weakref
from typing import Any

import numpy as np

from rl_plugins.modules import Agent
from rl_plugins.sb3.common.arguments import by_name
from rl_plugins.sb3.common.buffers.sizes import check_replay_sizes
from rl_plugins.sb3.common.policy import Observation
from rl_plugins.sb3.dqn.algorithm import DQN
from rl_plugins.sb3.dqn.ensemble_policies import CnnPolicy, MlpPolicy, MultiInputPolicy


class EnsembleDQN(DQN):
    """Its policy holds the ensemble, and acts as the recipe says."""

    policy_aliases = by_name(MlpPolicy, CnnPolicy, MultiInputPolicy)
    n_members: int
    prior_scale: float | str
    act: str
    kappa = 0.0
    _has_scales = False  # it stays so if a number takes the place of "auto"

    def _setup_model(self) -> None:
        super()._setup_model()
        self._link_policy()

    def _policy_additions(self) -> dict[str, Any]:
        self._has_scales = self._has_scales or self.prior_scale == "auto"
        return {
            **super()._policy_additions(),
            **({"has_scales": True} if self._has_scales else {}),
            "n_members": self.n_members,
            "prior_scale": self.prior_scale,
            "bounded": self.recipe.bounded,
            "rule": self.act,
            "kappa": self.kappa,
        }

    def _check_sizes(self) -> None:
        check_replay_sizes(self, self.n_members, f" with n_members={self.n_members}")

    def _change_prior_scale(self, scale: Any) -> None:
        if scale == "auto":
            raise AttributeError("A live model cannot change to prior_scale='auto'. Build a new model.")
        if not (scale and self.prior_scale):
            raise AttributeError(
                "prior_scale=0 means no prior networks, so a live model cannot change to or from it."
            )
        self.policy.prior_scale = self.policy.q_net.scale = self.policy.q_net_target.scale = scale

    def _link_policy(self) -> None:
        """A copied policy has lost its model. ``act`` and ``kappa`` are only valid together."""
        policy = self.policy
        if (self.act, self.kappa) != (policy.rule, policy.kappa):
            policy.set_rule(self.act, self.kappa)
        vars(policy)["find_model"] = weakref.ref(self)

    def _recipe_agent(self) -> Agent:
        """What the policy's ``agent`` is, unless a subclass of the policy has its own."""
        return self.recipe.agent()

    def _agent(self) -> Agent:
        self._link_policy()
        return self.policy.agent

    def predict(self, *args: Any, **kwargs: Any) -> tuple[np.ndarray, Any]:
        """As ``DQN.predict``, by the rule that ``act`` names. The ``state`` is the episode's member."""
        self._link_policy()
        return super().predict(*args, **kwargs)

    def q_mean_std(self, observations: Observation) -> tuple[np.ndarray, np.ndarray]:
        """The mean and standard deviation of Q over the members, each ``[n_obs, n_actions]``.

        With reward bounds, they are those of the middle heads. Nothing is masked, and any noise is off.
        """
        mean, std = self.recipe.q_mean_std(self._as_tensors(observations))
        return mean.cpu().numpy(), std.cpu().numpy()

    def _as_tensors(self, observation: Observation) -> Any:
        return self.policy.obs_to_tensor(self._tidy(observation))[0]
