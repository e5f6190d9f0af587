"""Soft actor-critic (Haarnoja et al. 2018), under SB3's defaults."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from gymnasium import spaces
from torch import Tensor, nn
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal

from rl_plugins._util.batch import as_tensordict
from rl_plugins.learner import UpdateResult
from rl_plugins.learner.gradients import prefer_fast_steps
from rl_plugins.modules import Agent, StackedCritics
from rl_plugins.modules.agents.gaussian import TanhGaussianAgent
from rl_plugins.modules.features import GaussianHead, Head, ObservationFeatures
from rl_plugins.objectives import SACLoss
from rl_plugins.objectives.base.networks import LiveNetwork
from rl_plugins.recipes.base.networks import Networks, target_of
from rl_plugins.recipes.base.off_policy import OffPolicyRecipe, OffPolicySettings
from rl_plugins.recipes.base.recipe import in_group
from rl_plugins.recipes.base.settings import (
    COUNT,
    FINITE_OR_TEXT,
    WEIGHT,
    Default,
    Schedule,
    setting,
    value_at,
)
from rl_plugins.recipes.constraints import ConstraintSettings

NET_ARCH = (256, 256)
PENALTIES = ("mean_penalty", "log_std_penalty", "pre_tanh_penalty")


@dataclass(kw_only=True)
class SoftSettings(OffPolicySettings):
    """The settings of every algorithm that builds on SAC.

    Attributes:
        ent_coef: α: a number, or ``"auto"`` to learn it, or like ``"auto_0.1"`` to learn it from there.
        target_entropy: the entropy toward which α is learned; with ``"auto"``, minus the action's size.
        critic_learning_rate: a number or a schedule; by default, ``learning_rate``.
        ent_coef_learning_rate: the same, for α.
        mean_penalty: weight of the policy's mean μ² in its loss.
        log_std_penalty: weight of its mean (log σ)².
        pre_tanh_penalty: weight of ‖u‖², where the action is tanh(u).
    """

    ent_coef: str | float = setting("auto", FINITE_OR_TEXT)
    target_entropy: str | float = setting("auto", FINITE_OR_TEXT)
    critic_learning_rate: Schedule | None = setting(None, WEIGHT)
    ent_coef_learning_rate: Schedule | None = setting(None, WEIGHT)
    mean_penalty: float = setting(0.0, WEIGHT)
    log_std_penalty: float = setting(0.0, WEIGHT)
    pre_tanh_penalty: float = setting(0.0, WEIGHT)

    def refuse_idle_rate(self) -> None:
        if not parse_ent_coef(self.ent_coef)[1] and self.ent_coef_learning_rate is not None:
            raise ValueError(
                f"ent_coef={self.ent_coef!r} is fixed, so ent_coef_learning_rate would do nothing."
            )


@dataclass(kw_only=True)
class SACSettings(ConstraintSettings, SoftSettings):
    """SB3's settings for SAC, and a few more.

    Attributes:
        n_steps: the length of the returns.
        reward_scale: multiplies the rewards in the critics' target.
    """

    learning_rate: Schedule = Default(3e-4)
    n_steps: int = setting(1, COUNT)
    reward_scale: float = setting(1.0, WEIGHT)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.refuse_idle_rate()


class SACNetworks(Networks):
    """``actor``, ``critic``, ``critic_target`` and ``log_alpha``, which is a parameter if it is learned.

    ``call_actor`` and ``call_critic`` are for a host whose networks give their outputs in another form.
    """

    call_actor = call_critic = None

    def __init__(self, actor: nn.Module, critic: nn.Module, ent_coef: str | float) -> None:
        super().__init__()
        self.actor, self.critic, self.critic_target = actor, critic, target_of(critic)
        alpha, is_learned = parse_ent_coef(ent_coef)
        self.log_alpha = (nn.Parameter if is_learned else nn.Buffer)(torch.tensor(alpha).log())
        groups = {"actor": actor.parameters(), "critic": critic.parameters()}
        groups |= {"ent_coef": iter([self.log_alpha])} if is_learned else {}  # type: ignore[list-item]
        self.optimizer = prefer_fast_steps(
            torch.optim.Adam({"params": x, "name": k} for k, x in groups.items())
        )

    @property
    def agent(self) -> Agent:
        return TanhGaussianAgent(self.actor)


class SoftRecipe(OffPolicyRecipe):
    """What SAC and XQC share."""

    settings: Any
    action_spaces = (spaces.Box,)
    squashes_actions = True
    entropy_per_action: ClassVar[float] = -1.0  # the automatic target

    def loss_coefficients(self) -> dict[str, float]:
        own = {name: getattr(self.settings, name) for name in ("target_entropy", *PENALTIES)}
        if own["target_entropy"] == "auto":
            own["target_entropy"] = self.entropy_per_action * spaces.flatdim(self.problem.action_space)
        return super().loss_coefficients() | own

    def target_schedule(self) -> tuple[float, int]:
        return self.settings.tau, self.settings.target_update_interval

    def learning_rates(self, rate: float) -> dict[str, float]:
        own = {"critic": self.settings.critic_learning_rate, "ent_coef": self.settings.ent_coef_learning_rate}
        return {name: value_at(x, self.progress.remaining) for name, x in own.items() if x is not None}

    def update(self, n_updates: int, batch_size: int) -> list[UpdateResult]:
        results = super().update(n_updates, batch_size)
        if self.settings.tau == 0:  # the targets still follow running statistics, as in SB3
            self.learner.update_targets(0.0)
        return results

    def logs(self) -> dict[str, Any]:
        if self.last_batch is None:
            return super().logs()
        return super().logs() | in_group("train", self.loss.statistics(as_tensordict(self.last_batch)))


class SAC(SoftRecipe):
    """SAC, with twin critics and a learned temperature.

    Examples:
        >>> from torchrl.envs import GymEnv
        >>> recipe = SAC(GymEnv("Pendulum-v1"), seed=0, batch_size=8, policy_kwargs={"net_arch": [8]})
        >>> recipe.trainer(total_frames=105, progress_bar=False).train()
        >>> recipe.progress.updates
        5
    """

    Settings = SACSettings
    settings: SACSettings

    def build_networks(  # type: ignore[override]
        self,
        actor: nn.Module | None = None,
        critic: nn.Module | None = None,
        net_arch: Sequence[int] = NET_ARCH,
        activation_fn: type[nn.Module] = nn.ReLU,
        n_critics: int = 2,
    ) -> nn.Module:
        """The actor, the critics, their target and Adam.

        Args:
            actor: your own module, from observations to the Gaussian's mean and σ, before the tanh.
            critic: your own module, from observations and actions in [-1, 1] to ``[batch, critics, 1]``.
            net_arch: the sizes of the hidden layers.
        """
        space, n_actions = self.problem.observation_space, spaces.flatdim(self.problem.action_space)
        if actor is None:
            features = ObservationFeatures(space)
            layers = MLP(
                features.size, 2 * n_actions, num_cells=list(net_arch), activation_class=activation_fn
            )
            actor = GaussianHead(features, layers)
        if critic is None:
            features = ObservationFeatures(space)
            size = features.size + n_actions
            critic = Head(
                features, StackedCritics(size, 1, n_critics, hidden=net_arch, activation=activation_fn)
            )
        return SACNetworks(actor, critic, self.settings.ent_coef)

    def loss_parts(self) -> dict[str, Any]:
        networks = self.networks
        names = ("actor", "critic", "critic_target", "call_actor", "call_critic")
        log_alpha = networks.log_alpha if isinstance(networks.log_alpha, nn.Parameter) else None
        return {name: getattr(networks, name) for name in names} | {
            "log_alpha": log_alpha,
            "pessimism": self.pessimism,
        }

    def make_loss(
        self,
        actor: nn.Module,
        critic: nn.Module,
        critic_target: nn.Module,
        call_actor: Callable[..., Any] | None,
        call_critic: Callable[..., Any] | None,
        log_alpha: Tensor | None,
        pessimism: float,
    ) -> SACLoss:
        inputs = ["observation", "action"]
        loss = SACLoss(
            tanh_gaussian_actor(actor, ["observation"], call_actor),
            LiveNetwork(critic, inputs, ["state_action_value"], critic_target, call=call_critic),
            num_qvalue_nets=None,
            qvalue_coeff=0.5,
            fixed_alpha=log_alpha is None,
            target_entropy=0.0,  # loss_coefficients sets it
            pessimism=pessimism,
        )
        if log_alpha is not None:
            del loss.log_alpha
            loss.log_alpha = log_alpha
        return loss

    def loss_coefficients(self) -> dict[str, float]:
        own = {"reward_scale": self.settings.reward_scale}
        if not isinstance(log_alpha := self.networks.log_alpha, nn.Parameter):
            own["log_alpha"] = float(log_alpha)
        return super().loss_coefficients() | own


def tanh_gaussian_actor(
    network: nn.Module, in_keys: Sequence[str], call: Callable[..., Any] | None = None
) -> ProbabilisticActor:
    """``network``, which returns μ and σ, as an actor in [-1, 1]."""
    module = LiveNetwork(network, in_keys, ["loc", "scale"], call=call)
    return ProbabilisticActor(module, ["loc", "scale"], distribution_class=TanhNormal)


def parse_ent_coef(ent_coef: str | float, default: float = 1.0) -> tuple[float, bool]:
    """``ent_coef`` as the first α, and whether it is learned."""
    learned = isinstance(ent_coef, str) and ent_coef.startswith("auto")
    try:
        alpha = default if ent_coef == "auto" else float(str(ent_coef).removeprefix("auto_"))
    except ValueError:
        alpha = -1.0
    if not (alpha > 0 or (alpha == 0 and not learned)):
        raise ValueError(
            f"ent_coef must be 'auto', like 'auto_0.1', or a number from 0 up; got {ent_coef!r}."
        )
    return alpha, learned
