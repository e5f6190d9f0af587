"""Bootstrapped DQN with randomized priors (Osband et al. 2016, 2018)."""

from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from rl_plugins.modules import Agent
from rl_plugins.recipes.base.ensemble import EnsembleDQN, EnsembleSettings
from rl_plugins.recipes.base.settings import COUNT, FINITE, WEIGHT, Linear, Schedule, one_of, setting
from rl_plugins.recipes.parts.ensemble import MEMBER_RULES, check_rule

_FALLING_RATE = Linear(3e-3, 2e-4)
_TARGET_SHARING = 0.5

DEEP_EXPLORATION = MappingProxyType(
    {
        "index_dim": 8,
        "n_members": 16,
        "optimism": 3.0,
        "mask_probability": 1.0,
        "balanced": True,
        "batch_size": 1024,
        "train_freq": 10,
        "target_update_interval": 10,
        "learning_rate": 5e-4,
    }
)
"""Settings for ``BootstrappedDQN``, in either host, for a reward that is very hard to find."""


@dataclass(kw_only=True)
class BootstrappedDQNSettings(EnsembleSettings):
    """An ensemble's settings, with ε = 0: the members explore by disagreeing.

    Attributes:
        index_dim: makes the members share one network, which spans this many directions of doubt
            (HyperAgent; Li et al. 2024). Weights and layers then do not grow with ``n_members``.
        optimism: with ``index_dim``, the number of standard deviations by which every member is raised.
        act: ``"member"`` follows one random member per episode and environment, and votes when
            deterministic; ``"vote"`` takes the majority's action; ``"mean"`` maximizes mean + κ·std.
        kappa: κ, for ``act="mean"``. A negative one is cautious.
    """

    learning_rate: Schedule = _FALLING_RATE
    batch_size: int = 64
    target_update_interval: int = 60
    exploration_initial_eps: float = 0.0
    exploration_final_eps: float = 0.0
    index_dim: int | None = setting(None, COUNT, fixed=True)
    optimism: float = setting(1.0, WEIGHT, fixed=True)
    act: str = setting("member", one_of(*MEMBER_RULES))
    kappa: float = setting(0.0, FINITE)


class BootstrappedDQN(EnsembleDQN):
    """Deep exploration by an ensemble with frozen random priors.

    Each step is stored with a mask that says which members train on it. Before the updates, the network
    measures the new steps and sets its units. Each member then trains as a DQN, against its own target.

    Examples:
        >>> from torchrl.envs import GymEnv
        >>> recipe = BootstrappedDQN(GymEnv("CartPole-v1"), seed=0, n_members=3)
        >>> recipe.trainer(total_frames=120, progress_bar=False).train()
        >>> mean, std = recipe.q_mean_std(GymEnv("CartPole-v1").reset())
        >>> std.shape
        torch.Size([1, 2])
    """

    Settings = BootstrappedDQNSettings
    settings: BootstrappedDQNSettings
    acting_settings = ("kappa",)

    def check_settings(self) -> None:
        super().check_settings()
        check_rule(self.settings.act, self.settings.kappa, self.bounded)

    def sharing(self) -> dict[str, Any]:
        return {"index_dim": self.settings.index_dim, "optimism": self.settings.optimism}

    # Acting

    def agent(self) -> Agent:
        chooser = self.networks.chooser(self.settings.act, self.settings.kappa)
        return self.with_noise(chooser, chooser)

    def members_act_in_warm_up(self) -> bool:
        """Among candidates, an untrained member prefers some features, and keeps to them for an episode.

        That finds rewards which random picks never would, before small ones have set the priors' scale.
        """
        settings = self.settings
        return (
            settings.candidate_key is not None and settings.act == "member" and settings.prior_scale == "auto"
        )

    def is_warming_up(self) -> bool:
        if not super().is_warming_up():
            return False
        return not (self.members_act_in_warm_up() and (self.progress.steps or self.calibration.has_measured))

    def on_step(self) -> None:
        if super().is_warming_up() and self.members_act_in_warm_up():
            self.calibrate()
        super().on_step()

    # Training

    def loss_parts(self) -> dict[str, Any]:
        """Members that share a network take half of their next value from the mean over members."""
        share = 0.0 if self.settings.index_dim is None else _TARGET_SHARING
        return super().loss_parts() | {"target_sharing": share}
