"""Bootstrapped DQN with randomized priors."""

from typing import Any

from stable_baselines3.common.type_aliases import GymEnv, Schedule
from stable_baselines3.common.utils import LinearSchedule

from rl_plugins.recipes.base.settings import COUNT, WEIGHT
from rl_plugins.sb3.common.arguments import pass_on
from rl_plugins.sb3.common.settings import setting
from rl_plugins.sb3.dqn.ensemble import EnsembleDQN

_FALLING_RATE = LinearSchedule(3e-3, 2e-4, 1.0)


class BootstrappedDQN(EnsembleDQN):
    """Deep exploration by an ensemble with frozen random priors (Osband et al. 2016, 2018).

    Args:
        n_members: the size of the ensemble.
        prior_scale: ``"auto"`` follows the scale of observations and returns. A number is the weight of each
            member's prior on the observation as it is; 0 for none.
        index_dim: makes the members share one network, which spans this many directions of doubt
            (HyperAgent; Li et al. 2024). Weights and layers then do not grow with ``n_members``.
        optimism: with ``index_dim``, the number of standard deviations by which every member is raised.
        mask_probability: the chance that a member trains on a given transition.
        act: ``"member"`` follows one random member per episode and environment, and votes when
            deterministic; ``"vote"`` takes the majority's action; ``"mean"`` maximizes mean + κ·std.
        kappa: κ, for ``act="mean"``.
        loss_function: squared by default; with Huber's, Q diverged on CartPole.
        **kwargs: any other argument of ``DQN``.
    """

    _name = "BootstrappedDQN"
    _policy_settings = (*EnsembleDQN._policy_settings, "index_dim", "optimism")
    index_dim: int | None = setting(COUNT, fixed=True)
    optimism: float = setting(WEIGHT, fixed=True)

    def __init__(
        self,
        policy: Any,
        env: GymEnv | str,
        learning_rate: float | Schedule = _FALLING_RATE,
        *,
        n_members: int = 20,
        prior_scale: float | str = "auto",
        index_dim: int | None = None,
        optimism: float = 1.0,
        mask_probability: float = 0.9,
        act: str = "member",
        kappa: float = 0.0,
        buffer_size: int = 100_000,
        batch_size: int = 64,
        train_freq: int | tuple[int, str] = 4,
        target_update_interval: int = 60,
        loss_function: str = "l2",
        exploration_initial_eps: float = 0.0,
        exploration_final_eps: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**pass_on(BootstrappedDQN, locals()), **kwargs)

    def _policy_additions(self) -> dict[str, Any]:
        shared = {} if self.index_dim is None else {"index_dim": self.index_dim}
        raised = {} if self.optimism == 1 else {"optimism": self.optimism}
        return super()._policy_additions() | shared | raised

    def _loss_parts(self) -> dict[str, Any]:
        return {**super()._loss_parts(), "target_sharing": 0.0 if self.index_dim is None else 0.5}
