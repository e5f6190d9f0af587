"""DQN (Mnih et al. 2015) with its usual extensions, under SB3's defaults."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from rl_plugins._util.spaces import module_name
from rl_plugins.data.transitions import Sampling
from rl_plugins.functional import anneal, greedy_value
from rl_plugins.learner.gradients import prefer_fast_steps
from rl_plugins.learner.graph.cache import Mode
from rl_plugins.modules import Agent, noise_scale, q_network
from rl_plugins.modules.agents.values import GreedyAgent, NoisyAgent
from rl_plugins.modules.features import ObservationFeatures
from rl_plugins.modules.values.q_layout import ObservationLayout, QNetwork
from rl_plugins.objectives import DQNLoss
from rl_plugins.objectives.base.networks import LiveNetwork
from rl_plugins.recipes.base.networks import Networks, target_of
from rl_plugins.recipes.base.off_policy import OffPolicyRecipe, OffPolicySettings
from rl_plugins.recipes.base.run import Needs
from rl_plugins.recipes.base.settings import (
    COUNT,
    DISTANCE,
    FROM_0,
    SCALE,
    UNIT,
    WEIGHT,
    Default,
    MaskSettings,
    Schedule,
    one_of,
    setting,
)
from rl_plugins.recipes.constraints import ConstraintSettings, Limit, constraints_of

_MOST_CANDIDATES_IN_A_GRAPH = 2**17
_OFFLINE_TARGET_MOVES, _SHORTEST_OFFLINE_INTERVAL = 100, 10


@dataclass(kw_only=True)
class DQNSettings(ConstraintSettings, MaskSettings, OffPolicySettings):
    """SB3's settings for DQN, and the extensions.

    Attributes:
        target_update_interval: transitions, not updates, between moves of the target.
        n_steps: the length of the returns.
        exploration_fraction: the share of training over which ε falls from its initial to its final value.
        exploration_decay: ``"linear"`` or ``"exponential"``.
        double: choose the next action with the online network (van Hasselt et al. 2016).
        dueling: separate value and advantage streams (Wang et al. 2016).
        noisy: explore by noisy layers (Fortunato et al. 2018). ε is then 0 unless you set it.
        prioritized: sample by TD error (Schaul et al. 2016), with priority (|δ| + eps)^alpha.
        prioritized_beta: the importance weights' exponent at the start; it reaches 1 at the end of training.
        balanced: sample every distinct observation and action equally often, however often it was stored.
        loss_function: ``"smooth_l1"`` (Huber), ``"l2"`` or ``"l1"``.
        candidate_key: the part of a Dict observation that holds one row of features for each action. The same
            network scores each row.
    """

    learning_rate: Schedule = Default(1e-4)
    batch_size: int = 32
    tau: float = 1.0
    train_freq: int | tuple[int, str] = 4
    max_grad_norm: float | None = 10
    target_update_interval: int = setting(10_000, FROM_0)
    n_steps: int = setting(1, COUNT)
    exploration_fraction: float = setting(0.1, FROM_0)
    exploration_initial_eps: float = setting(Default(1.0), UNIT)
    exploration_final_eps: float = setting(Default(0.05), UNIT)
    exploration_decay: str = setting("linear", one_of("linear", "exponential"))
    double: bool = False
    dueling: bool = setting(False, fixed=True)
    noisy: bool = setting(False, fixed=True)
    prioritized: bool = False
    prioritized_alpha: float = setting(0.6, WEIGHT)
    prioritized_beta: float = setting(0.4, UNIT)
    prioritized_eps: float = setting(1e-6, SCALE)
    balanced: bool = False
    loss_function: str = setting("smooth_l1", DISTANCE)
    candidate_key: str | None = setting(None, fixed=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        names = ("prioritized_alpha", "prioritized_beta", "prioritized_eps")
        if not self.prioritized and any(getattr(self, name) != self.defaults()[name] for name in names):
            raise ValueError("prioritized_alpha, prioritized_beta and prioritized_eps need prioritized=True.")
        epsilons = (self.exploration_initial_eps, self.exploration_final_eps)
        if self.noisy and all(isinstance(epsilon, Default) for epsilon in epsilons):
            epsilons = (0.0, 0.0)
        self.exploration_initial_eps, self.exploration_final_eps = map(float, epsilons)


@dataclass(frozen=True)
class EpsilonSchedule:
    """ε as a function of the share of training that remains."""

    start: float
    end: float
    fraction: float
    decay: str

    def __post_init__(self) -> None:
        self(1.0)  # an exponential decay refuses an end point of 0

    def __call__(self, remaining: float) -> float:
        return anneal(
            self.start, self.end, (1 - remaining) / self.fraction if self.fraction else 1.0, self.decay
        )


class QNetworks(Networks):
    """``q_net`` and ``q_net_target``."""

    def __init__(self, q_net: nn.Module, noisy: bool) -> None:
        super().__init__()
        self.q_net, self.q_net_target, self.noisy = q_net, target_of(q_net), noisy
        self.optimizer = prefer_fast_steps(torch.optim.Adam(q_net.parameters()))

    @property
    def agent(self) -> Agent:
        return NoisyAgent(GreedyAgent(self.q_net), self.q_net) if self.noisy else GreedyAgent(self.q_net)


class DQN(OffPolicyRecipe):
    """DQN: double, dueling, noisy, prioritized and with n-step returns, as the settings say.

    Examples:
        >>> from torchrl.envs import GymEnv
        >>> recipe = DQN(GymEnv("CartPole-v1"), seed=0, double=True)
        >>> recipe.trainer(total_frames=120, progress_bar=False).train()
        >>> recipe.evaluate(GymEnv("CartPole-v1"), n_episodes=2).shape
        (2,)
    """

    Settings = DQNSettings
    settings: DQNSettings
    action_spaces = (spaces.Discrete,)
    loss_class: type[DQNLoss] = DQNLoss
    _reward_size = 1.0

    # Networks

    def build_networks(  # type: ignore[override]
        self,
        q_net: nn.Module | None = None,
        net_arch: Sequence[int] | None = None,
        activation_fn: type[nn.Module] = nn.ReLU,
    ) -> nn.Module:
        """The Q network, its target and Adam.

        Args:
            q_net: your own module, from a batch of observations to ``[batch, actions]`` values.
            net_arch: the sizes of the hidden layers; by default, two of 64, or none after a CNN.
        """
        settings = self.settings
        if q_net is None:
            layout = self.layout()
            features = None if layout.context_space is None else ObservationFeatures(layout.context_space)
            hidden = self.hidden_sizes(net_arch, features)
            shape = (layout.n_outputs, hidden, activation_fn)
            extensions: dict[str, Any] = {"dueling": settings.dueling, "noisy": settings.noisy}
            q_net = QNetwork(layout, features, lambda size: q_network(size, *shape, **extensions))
        elif net_arch is not None or settings.dueling:
            raise ValueError(
                "net_arch and dueling shape the default network, and would do nothing to your own."
            )
        return QNetworks(q_net, settings.noisy)

    def layout(self) -> ObservationLayout:
        """Which parts of the observation are the mask and the candidates."""
        candidate_key, mask_key = self.needs().padding
        return ObservationLayout(
            self.problem.observation_space, int(self.problem.action_space.n), mask_key, candidate_key
        )

    @staticmethod
    def hidden_sizes(net_arch: Sequence[int] | None, features: ObservationFeatures | None) -> Sequence[int]:
        """``net_arch``, or SB3's default."""
        if net_arch is not None:
            return net_arch
        return [] if features is not None and features.is_image else [64, 64]

    def check_settings(self) -> None:
        if self.settings.dueling and self.settings.candidate_key is not None:
            raise ValueError("A dueling head needs a fixed set of actions; drop dueling or candidate_key.")
        if self.settings.candidate_key and constraints_of(self.settings, Limit):
            raise ValueError("A Limit needs a fixed set of actions. GPBoundedDQN's shield judges candidates.")

    def needs(self) -> Needs:
        keys = (self.settings.candidate_key, self.settings.action_mask_key)
        candidates, mask = (key and module_name(key) for key in keys)
        return super().needs()._replace(padding=(candidates, mask))

    # Acting

    def exploration_schedule(self) -> Callable[[float], float]:
        settings = self.settings
        ends = (settings.exploration_initial_eps, settings.exploration_final_eps)
        return EpsilonSchedule(*ends, settings.exploration_fraction, settings.exploration_decay)

    def random_share(self) -> float | None:
        return self.progress.epsilon

    def on_step(self) -> None:
        """As in SB3, the target's interval counts steps of the environment."""
        super().on_step()
        interval = max(self.settings.target_update_interval // self.problem.n_envs, 1)
        if self.progress.vector_steps % interval == 0:
            self.learner.update_targets(self.settings.tau)

    # Training

    def sampling(self) -> Sampling:
        settings = self.settings
        priorities = (settings.prioritized_alpha, settings.prioritized_eps) if settings.prioritized else None
        return Sampling(settings.n_steps, settings.gamma, priorities, settings.balanced)

    def importance_exponent(self) -> float:
        if not self.settings.prioritized:
            return 1.0
        return anneal(self.settings.prioritized_beta, 1.0, 1 - self.progress.remaining)

    def next_value(self, values: Tensor, selector: Tensor | None, mask: Tensor | None) -> Tensor:
        """The next state's value in the target r + γ V(s'): that of the best valid action.

        Override it for another target. It may read ``self.settings``, and must be tensor operations alone.

        Args:
            values: the target network's action values at the next state, ``[*, actions]``.
            selector: with ``double=True`` the online network's, which choose the action; otherwise None.
            mask: which actions are valid there, in the same shape; or None if all are.

        Returns:
            The values, ``[*]``. Those of terminated states are not used.
        """
        return greedy_value(values, selector, mask)

    @property
    def has_own_target(self) -> bool:
        """Whether a subclass overrides ``next_value``."""
        return type(self).next_value is not DQN.next_value

    def loss_methods(self) -> dict[str, Callable[..., Any]]:
        return {"next_value_rule": self.next_value} if self.has_own_target else {}

    def loss_parts(self) -> dict[str, Any]:
        settings, networks = self.settings, self.networks
        return {
            "network": networks.q_net,
            "target": networks.q_net_target,
            "noisy": settings.noisy,
            "mask_key": settings.action_mask_key,
            "loss_function": settings.loss_function,
            "double_dqn": settings.double,
            "pessimism": self.pessimism,
            "reward_size": self._reward_size if self.pessimism else 1.0,
        }

    def make_loss(
        self, network: Any, target: Any, noisy: bool, mask_key: str | None, **options: Any
    ) -> DQNLoss:
        live = LiveNetwork(network, ["observation"], ["action_value"], target, noisy=noisy)
        return self.loss_class(live, action_mask_key=mask_in_batch(mask_key), **options)

    def compile_mode(self) -> Mode:
        settings = self.settings
        if not (settings.compile and settings.candidate_key):
            return settings.compile
        if settings.batch_size * self.problem.action_space.n <= _MOST_CANDIDATES_IN_A_GRAPH:
            return settings.compile
        warnings.warn(
            f"Updates on more than {_MOST_CANDIDATES_IN_A_GRAPH} candidates in a batch are not compiled: a "
            "graph would take several times the memory.",
            stacklevel=1,
        )
        return False

    def updates_per_target(self) -> int:
        """How many updates lie between two moves of the target, with one environment."""
        return max(round(self.settings.target_update_interval * self.updates_per_step()), 1)

    def response_steps(self) -> int:
        return max(super().response_steps(), 2 * self.settings.target_update_interval)

    def offline_updates(self, n_updates: int, pessimism: float) -> Iterator[int]:
        """Each move of the target carries values one step further, so it moves at least 100 times."""
        self.follow_units()
        rewards = abs(self.replay.stored_rewards())
        size, unit = float(rewards[rewards > 0].mean()) if (rewards > 0).any() else 1.0, self.reward_unit()
        self._reward_size = size if unit is None else size / float(unit)
        longest = max(n_updates // _OFFLINE_TARGET_MOVES, _SHORTEST_OFFLINE_INTERVAL)
        interval = min(self.updates_per_target(), longest)
        for done in super().offline_updates(n_updates, pessimism):
            yield done
            if self.progress.updates % interval == 0:
                self.learner.update_targets(self.settings.tau)

    def logs(self) -> dict[str, Any]:
        figures = super().logs() | {"rollout/exploration_rate": self.progress.epsilon}
        if self.settings.noisy:
            figures["train/noise_scale"] = noise_scale(self.networks.q_net)
        if self.settings.prioritized:
            figures["train/prioritized_beta"] = self.importance_exponent()
        return figures


def mask_in_batch(key: str | None) -> tuple[str, str] | None:
    """Where a loss finds a mask that is a part of the observation."""
    return None if key is None else ("observation", module_name(key))
