"""XQC (Palenicek et al. 2025): SAC with a normalized, categorical critic.

It goes as SAC does, but for these steps:

1. The networks measure the steps that are collected (``parts/units.py``). Observations are standardized, and
   rewards are divided so that returns lie among the critics' atoms (``reward_unit``, below).
2. ``XQCLoss`` (in ``objectives/actor_critic/xqc.py``) fits the critics by cross-entropy. The actor and α
   train at every ``policy_delay``-th update (``loss_weights``, below).
3. After each step of the optimizer, the ``Learner`` gives each unit's weights the norm 1.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rl_plugins.data.transitions import Transitions
from rl_plugins.learner import UpdateResult
from rl_plugins.learner.gradients import prefer_fast_steps
from rl_plugins.modules import Agent, NormalizedActor, NormalizedCritics, RewardScale
from rl_plugins.modules.agents.gaussian import TanhGaussianAgent
from rl_plugins.modules.features import Head, ObservationFeatures
from rl_plugins.modules.normalized import ACTOR_LAYERS, CRITIC_LAYERS, N_ATOMS
from rl_plugins.objectives import XQCLoss
from rl_plugins.objectives.actor_critic.xqc import ALPHA_INIT, ENTROPY_PER_ACTION
from rl_plugins.objectives.base.networks import LiveNetwork
from rl_plugins.recipes.base.networks import Networks, target_of
from rl_plugins.recipes.base.recipe import State
from rl_plugins.recipes.base.settings import COUNT, Default, Linear, Schedule, one_of, setting
from rl_plugins.recipes.constraints import ConstraintSettings
from rl_plugins.recipes.sac import SoftRecipe, SoftSettings, parse_ent_coef, tanh_gaussian_actor

NetArch = Sequence[int] | dict[str, Sequence[int]] | None
_CRITIC_ALONE = {"loss_actor": 0.0, "loss_alpha": 0.0}
_GAMMAS, _HORIZONS_PER_EPISODE = (0.95, 0.995), 5  # Hansen et al. (2024)


class Size(NamedTuple):
    """The defaults that ``size`` chooses: the networks', and then settings."""

    pi: Sequence[int]
    qf: Sequence[int]
    n_atoms: int
    learning_rate: Schedule
    batch_size: int
    gradient_steps: int
    policy_delay: int
    tau: float
    learning_starts: int


SIZES = {
    "small": Size(ACTOR_LAYERS, CRITIC_LAYERS, N_ATOMS, Linear(1e-3, 1e-4), 128, 1, 2, 0.01, 2000),
    "paper": Size((256,) * 4, (512,) * 4, 101, Linear(3e-4, 3e-5), 256, 2, 3, 0.005, 5000),
}


@dataclass(kw_only=True)
class XQCSettings(ConstraintSettings, SoftSettings):
    """SAC's settings but for ``reward_scale``, and these.

    Attributes:
        size: ``"small"``, the default, suits a CPU, and ``"paper"`` a GPU. It chooses the networks, and the
            defaults of the settings that suit them.
        gamma: by default 1 - 5 / T, between 0.95 and 0.995, where the episodes before the first update were
            cut at T steps. If none was cut, 0.995.
        policy_delay: the actor and α train at one in so many updates.
        n_steps: the length of the returns.
        ent_coef: with ``"auto"``, α starts at 0.01. It weighs entropy against the scaled returns.
        target_entropy: with ``"auto"``, minus half the action's size.
    """

    size: str = setting("small", one_of(*SIZES), fixed=True)
    learning_rate: Schedule = None  # type: ignore[assignment]
    gamma: float = Default(_GAMMAS[1])
    batch_size: int = None  # type: ignore[assignment]
    gradient_steps: int = None  # type: ignore[assignment]
    policy_delay: int = setting(None, COUNT)
    tau: float = None  # type: ignore[assignment]
    learning_starts: int = None  # type: ignore[assignment]
    n_steps: int = setting(1, COUNT)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.refuse_idle_rate()
        for name, default in SIZES[self.size]._asdict().items():
            if name in self.rules() and getattr(self, name) is None:
                setattr(self, name, default)


@dataclass
class XQCState(State):
    """``gamma`` is the discount, once the time limit has chosen it."""

    gamma: float | None = None


class XQCNetworks(nn.Module):
    """``actor``, ``critic``, ``critic_target``, ``log_alpha`` and ``reward_units``, for either host."""

    actor: nn.Module
    critic: nn.Module

    def build(
        self,
        make_features: Callable[[], Any],
        action_space: spaces.Space,
        size: str,
        net_arch: NetArch,
        activation_fn: type[nn.Module],
        n_critics: int,
        n_atoms: int | None,
        actor: nn.Module | None = None,
        critic: nn.Module | None = None,
    ) -> list[dict[str, Any]]:
        """Each network that is not given gets features of its own. Returns the optimizer's groups."""
        defaults, n_actions = SIZES[size], spaces.flatdim(action_space)
        hidden = {"pi": defaults.pi, "qf": defaults.qf}
        if net_arch is not None:
            hidden |= net_arch if isinstance(net_arch, dict) else dict.fromkeys(hidden, net_arch)
        if unknown := sorted(hidden.keys() - {"pi", "qf"}):
            raise ValueError(f"net_arch takes 'pi' and 'qf', not {unknown}.")
        if actor is None:
            features = make_features()
            actor = Head(
                features,
                NormalizedActor(features.size, n_actions, hidden=hidden["pi"], activation=activation_fn),
            )
        if critic is None:
            features = make_features()
            shape = (features.size + n_actions, defaults.n_atoms if n_atoms is None else n_atoms, n_critics)
            critic = Head(features, NormalizedCritics(*shape, hidden=hidden["qf"], activation=activation_fn))
        self.actor, self.critic, self.critic_target = actor, critic, target_of(critic)
        self.log_alpha, self.reward_units = nn.Parameter(torch.zeros(())), RewardScale()
        groups = {"actor": actor.parameters(), "critic": critic.parameters(), "ent_coef": [self.log_alpha]}
        return [{"params": parameters, "name": name} for name, parameters in groups.items()]

    def start_alpha(self, ent_coef: str | float) -> None:
        self.log_alpha.data.fill_(parse_ent_coef(ent_coef, ALPHA_INIT)[0]).log_()

    @property
    def agent(self) -> Agent:
        return TanhGaussianAgent(self.actor)


class _DefaultNetworks(XQCNetworks, Networks):
    """Under TorchRL."""


class XQC(SoftRecipe):
    """XQC: learns continuous control in a fraction of SAC's steps, in any units.

    Examples:
        >>> from torchrl.envs import GymEnv
        >>> recipe = XQC(GymEnv("Pendulum-v1"), seed=0, learning_starts=20, batch_size=8)
        >>> recipe.trainer(total_frames=25, progress_bar=False).train()
        >>> recipe.progress.updates
        5
    """

    Settings, State = XQCSettings, XQCState
    settings: XQCSettings
    entropy_per_action, scales_units = ENTROPY_PER_ACTION, True

    def build_networks(  # type: ignore[override]
        self,
        actor: nn.Module | None = None,
        critic: nn.Module | None = None,
        net_arch: NetArch = None,
        activation_fn: type[nn.Module] = nn.ReLU,
        n_critics: int = 2,
        n_atoms: int | None = None,
    ) -> nn.Module:
        """The actor, the critics, their target and Adam.

        Args:
            actor: your own module, from observations to the Gaussian's mean and σ, before the tanh.
            critic: your own module, from observations and actions in [-1, 1], with any leading dimensions, to
                ``[*, critics, atoms]`` logits. End it in ``NormalizedCritics``.
            net_arch: one list of layer sizes, or a dict of those for ``pi`` and ``qf``.
        """
        networks, problem = _DefaultNetworks(), self.problem
        groups = networks.build(
            lambda: ObservationFeatures(problem.observation_space, scaled=True),
            *(problem.action_space, self.settings.size, net_arch, activation_fn, n_critics, n_atoms),
            actor=actor,
            critic=critic,
        )
        networks.start_alpha(self.settings.ent_coef)
        networks.optimizer = prefer_fast_steps(torch.optim.Adam(groups))
        return networks

    def loss_parts(self) -> dict[str, Any]:
        networks, is_learned = self.networks, parse_ent_coef(self.settings.ent_coef)[1]
        return {name: getattr(networks, name) for name in ("actor", "critic", "critic_target")} | {
            "log_alpha": networks.log_alpha if is_learned else None,
            "pessimism": self.pessimism,
        }

    def make_loss(
        self,
        actor: nn.Module,
        critic: nn.Module,
        critic_target: nn.Module,
        log_alpha: Tensor | None,
        pessimism: float,
    ) -> XQCLoss:
        loss = XQCLoss(
            tanh_gaussian_actor(actor, ["observation"]),
            LiveNetwork(critic, ["observation", "action"], ["state_action_logits"], critic_target),
            fixed_alpha=log_alpha is None,
            target_entropy=0.0,  # loss_coefficients sets it
            pessimism=pessimism,
        )
        if log_alpha is not None:
            loss.log_alpha = log_alpha
        return loss

    def loss_coefficients(self) -> dict[str, float]:
        alpha, is_learned = parse_ent_coef(self.settings.ent_coef)
        return super().loss_coefficients() | (
            {} if is_learned else {"log_alpha": float(torch.tensor(alpha).log())}
        )

    def reward_unit(self) -> Tensor:
        return self.networks.reward_units.for_returns

    def update(self, n_updates: int, batch_size: int) -> list[UpdateResult]:
        if not self.progress.updates and self.state.has_default_gamma and self.settings.gamma == _GAMMAS[1]:
            self.choose_gamma()
        return super().update(n_updates, batch_size)

    def choose_gamma(self) -> None:
        """A horizon far beyond the time limit only slows learning down."""
        if isinstance(replay := self.replay, Transitions) and (limit := replay.longest_cut_episode()):
            self.settings.gamma = self.state.gamma = float(
                np.clip(1 - _HORIZONS_PER_EPISODE / limit, *_GAMMAS)
            )
            self.networks.reward_units.reset()  # it has measured returns under the other discount

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        if self.state.gamma is not None and isinstance(self.settings.gamma, Default):
            self.settings.gamma = self.state.gamma

    def loss_weights(self) -> dict[str, float]:
        return _CRITIC_ALONE if self.progress.updates % self.settings.policy_delay else {}
