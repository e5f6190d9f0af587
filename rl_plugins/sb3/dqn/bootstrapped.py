"""Bootstrapped DQN with randomized priors."""

from typing import Any

from stable_baselines3.common.type_aliases import GymEnv, Schedule

from rl_plugins.sb3.common.arguments import pass_on
from rl_plugins.sb3.dqn.ensemble import EnsembleDQN


class BootstrappedDQN(EnsembleDQN):
    """Deep exploration by an ensemble with frozen random priors (Osband et al. 2016, 2018).

    Args:
        n_members: the size of the ensemble.
        prior_scale: the weight of each member's prior; 0 for none. It should be of the order of the returns.
        mask_probability: the chance that a member trains on a given transition.
        act: ``"member"`` follows one random member per episode and environment, and votes when
            deterministic; ``"vote"`` takes the majority's action; ``"mean"`` maximizes mean + κ·std.
        kappa: κ, for ``act="mean"``.
        loss_function: squared by default; with Huber's, Q diverged on CartPole.
        **kwargs: any other argument of ``DQN``.
    """

    _name = "BootstrappedDQN"

    def __init__(
        self,
        policy: Any,
        env: GymEnv | str,
        learning_rate: float | Schedule = 1e-3,
        *,
        n_members: int = 20,
        prior_scale: float = 5.0,
        mask_probability: float = 0.5,
        act: str = "member",
        kappa: float = 0.0,
        buffer_size: int = 100_000,
        batch_size: int = 128,
        train_freq: int | tuple[int, str] = 4,
        target_update_interval: int = 100,
        loss_function: str = "l2",
        exploration_initial_eps: float = 0.0,
        exploration_final_eps: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**pass_on(BootstrappedDQN, locals()), **kwargs)
