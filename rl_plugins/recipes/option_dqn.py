"""Q-learning over the actions and over given or discovered options (Sutton, Precup and Singh 1999)."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rl_plugins._util.batch import FlatBatch
from rl_plugins._util.tensors import observation_tensors
from rl_plugins.data.transitions import Column, Draw, Transitions
from rl_plugins.functional.acting import mask_logits
from rl_plugins.functional.laplacian import representation_size
from rl_plugins.functional.options import ADVICE_KEYS
from rl_plugins.learner.gradients import prefer_fast_steps
from rl_plugins.modules import Agent, Option, RewardScale, q_network
from rl_plugins.modules.agents.options import OptionValueAgent
from rl_plugins.modules.features import ObservationFeatures
from rl_plugins.modules.options import growth
from rl_plugins.modules.options.given import checked_options
from rl_plugins.modules.options.option import Frozen, Head, greedy_policy
from rl_plugins.modules.values.q_layout import ObservationLayout, QNetwork
from rl_plugins.objectives import OptionDQNLoss
from rl_plugins.objectives.base.networks import LiveNetwork
from rl_plugins.recipes.base.networks import Networks, target_of
from rl_plugins.recipes.base.run import Needs
from rl_plugins.recipes.base.settings import (
    SHARE,
    UNIT,
    WEIGHT,
    WHOLE_FROM_0,
    Linear,
    Range,
    Schedule,
    setting,
)
from rl_plugins.recipes.dqn import DQN, DQNSettings, mask_in_batch
from rl_plugins.recipes.parts.options import (
    Freeze,
    GivenOptionSettings,
    OptionNetworks,
    names_of,
    option_index,
    use_logs,
)
from rl_plugins.recipes.parts.units import output_layers

_LOGGED_STEPS = 1000


@dataclass(kw_only=True)
class OptionDQNSettings(GivenOptionSettings, DQNSettings):
    """DQN's settings but for ``n_steps``, ``noisy`` and ``candidate_key``, and these.

    Attributes:
        n_discovered: how many eigenoptions to learn from the same buffer, with no reward.
        option_probability: the chance that an exploring choice is an option, and not an action.
        action_noise_probability: the chance of a random action within an option, if that is under ε.
        discovered_termination: the chance that a discovered option ends at each step.
        discovery_gamma: the discount of the discovered options' own rewards.
        orthonormality: as for ``LaplacianLoss``.
        exploration_final_eps: ε applies to each choice, and a chosen option runs until it ends.
    """

    learning_rate: Schedule = Linear(2e-3, 1e-4)
    buffer_size: int = 100_000
    batch_size: int = 64
    target_update_interval: int = 40
    exploration_fraction: float = 0.02
    exploration_final_eps: float = 0.3
    double: bool = True
    loss_function: str = "l2"
    n_steps: int = setting(1, Range("1, since an option may leave a path after any step", lambda n: n == 1))
    n_discovered: int = setting(0, WHOLE_FROM_0, fixed=True)
    option_probability: float = setting(0.9, UNIT)
    action_noise_probability: float = setting(0.2, UNIT)
    discovered_termination: float = setting(0.1, SHARE)
    discovery_gamma: float = setting(0.9, UNIT)
    orthonormality: float = setting(0.3, WEIGHT)

    def __post_init__(self) -> None:
        if unfit := [name for name in ("noisy", "candidate_key") if getattr(self, name)]:
            raise ValueError(f"OptionDQN explores by options among fixed actions, and takes no {unfit[0]}.")
        super().__post_init__()
        self.options = checked_options(self.options)


def chances_in(settings: Any) -> tuple[float, float, float]:
    """The three probabilities that ``OptionValueAgent`` takes."""
    return settings.option_probability, settings.action_noise_probability, settings.discovered_termination


def option_network(
    layout: ObservationLayout, features: Any, shape: tuple[int, ...], *layers: Any, dueling: bool = False
) -> QNetwork:
    """From an observation to ``[batch, *shape]``. ``layers`` are the hidden sizes and the activation."""

    def make_head(size: int) -> nn.Module:
        head = q_network(size, torch.Size(shape).numel(), *layers, dueling=dueling)
        return head if len(shape) == 1 else nn.Sequential(head, nn.Unflatten(-1, shape))

    return QNetwork(layout, features, make_head)


class OptionValueNetworks(OptionNetworks):
    """``q_net`` rates the given options, the discovered ones and the actions, in that order.

    Discovery adds ``representation`` and ``eigenoptions``, each with features of its own.
    """

    q_net: Any
    q_net_target: Any
    optimizer: Any
    n_discovered: int
    chances: tuple[float, float, float]

    @property
    def n_states(self) -> int:
        """How many choices there are."""
        return len(self.options) + self.n_discovered + int(self.action_space.n)

    def add_discovery(self, make_network: Callable[[tuple[int, ...]], nn.Module]) -> None:
        """The end of building, once ``q_net`` and the optimizer exist."""
        self.epsilon, self.reward_units = nn.Buffer(torch.tensor(0.0)), RewardScale()
        self.representation = self.eigenoptions = self.eigenoptions_target = None
        if self.n_discovered:
            self.representation = make_network((representation_size(self.n_discovered),))
            self.eigenoptions = make_network((self.n_discovered, int(self.action_space.n)))
            self.eigenoptions_target = target_of(self.eigenoptions)
            parameters = [*self.representation.parameters(), *self.eigenoptions.parameters()]
            self.optimizer.add_param_group({"params": parameters})

    def set_exploration(self, epsilon: float, chances: tuple[float, float, float]) -> None:
        if self.chances != chances:  # a new tuple would make a compiled graph check everything again
            self.chances = chances
        self.epsilon.fill_(epsilon)

    def agent_on(self, raw_observation: Any) -> OptionValueAgent:
        network = self._outputs if raw_observation is None else partial(self._outputs, raw=raw_observation)
        return OptionValueAgent(network, self.epsilon, *self.chances, self.forced, traceable=not self.options)

    def _outputs(self, observation: Any, raw: Any = None) -> list[Any]:
        advice = self.advice_for(observation, raw) if self.options else None
        return [self.q_net(observation), advice, self.eigenoptions and self.eigenoptions(observation)]


class _DefaultNetworks(OptionValueNetworks, Networks):
    def __init__(self, settings: OptionDQNSettings, action_space: Any) -> None:
        super().__init__()
        self.action_space, self.n_discovered = action_space, settings.n_discovered
        self.chances = chances_in(settings)
        self.hold(settings.options)


class _UnderMask(nn.Module):
    """Gives the lowest value to the actions that the observation's mask forbids."""

    def __init__(self, network: nn.Module, key: str) -> None:
        super().__init__()
        self.network, self.key = network, key

    def forward(self, observation: Any) -> Tensor:
        return mask_logits(self.network(observation), observation[self.key].bool())


class OptionDQN(DQN):
    """Intra-option Q-learning. An action counts as an option that lasts one step.

    Examples:
        >>> from torchrl.envs import GymEnv
        >>> left = Option(lambda observation: 0, name="left")
        >>> recipe = OptionDQN(GymEnv("CartPole-v1"), options=[left], n_discovered=2)
        >>> recipe.option_names
        ['left', 'discovered 0', 'discovered 1']
    """

    Settings = OptionDQNSettings
    settings: OptionDQNSettings
    takes_constraints = False
    loss_class, scales_units = OptionDQNLoss, True

    def check_settings(self) -> None:
        if self.has_own_target:
            raise TypeError("OptionDQN's target follows each option until it ends, and calls no next_value.")
        super().check_settings()

    def build_networks(  # type: ignore[override]
        self,
        q_net: nn.Module | None = None,
        net_arch: Sequence[int] | None = None,
        activation_fn: type[nn.Module] = nn.ReLU,
    ) -> nn.Module:
        """As ``DQN``'s. Your own ``q_net`` rates each given option, discovered option and action."""
        layout, networks = self.layout(), _DefaultNetworks(self.settings, self.problem.action_space)

        def make_network(shape: tuple[int, ...], dueling: bool = False) -> nn.Module:
            features = ObservationFeatures(layout.context_space, log_scale=True, scaled=True)  # type: ignore[arg-type]
            hidden = self.hidden_sizes(net_arch, features)
            return option_network(layout, features, shape, hidden, activation_fn, dueling=dueling)

        if q_net is not None and self.settings.dueling:
            raise ValueError("dueling shapes the default network, and would do nothing to your own.")
        networks.q_net = make_network((networks.n_states,), self.settings.dueling) if q_net is None else q_net
        networks.q_net_target = target_of(networks.q_net)
        networks.optimizer = torch.optim.Adam(networks.q_net.parameters())
        networks.add_discovery(make_network)
        prefer_fast_steps(networks.optimizer)
        return networks

    # Acting: the agent does its own exploring, since it alone knows where a choice is due

    def on_training_start(self) -> None:
        """Discovered options act from the first step."""
        if self.settings.n_discovered:
            self.units.hide_until_measured()

    def agent(self) -> Agent:
        is_warming_up = self.progress.steps < self.settings.learning_starts
        self.networks.set_exploration(
            1.0 if is_warming_up else self.progress.epsilon, chances_in(self.settings)
        )
        return self.networks.agent

    def is_warming_up(self) -> bool:
        return False

    def random_share(self) -> None:
        return None

    def on_choice(self, columns: dict[str, Tensor], is_first: np.ndarray) -> None:
        starts = columns["option_switched"].numpy(force=True) | np.asarray(is_first, bool)
        self._recent.append((columns["option"].numpy(force=True).copy(), starts))

    @cached_property
    def _recent(self) -> deque[tuple[np.ndarray, np.ndarray]]:
        return deque(maxlen=_LOGGED_STEPS)

    # Training

    def needs(self) -> Needs:
        return super().needs()._replace(keeps_finals=True)

    def column_settings(self) -> tuple[Any, ...]:
        return ("options",) if self.settings.options or self.settings.n_discovered else ()

    def declare_columns(self, buffer: Transitions) -> None:
        """The loss also needs the mask of the state that a step starts from."""
        if self.problem.has_masks:
            n = int(self.problem.action_space.n)
            buffer.declare(
                action_masks=Column("action_mask", bool, (n,), lambda x: np.ones((len(x), n), bool))
            )

    def reward_unit(self) -> Tensor:
        return self.networks.reward_units.typical

    def value_layers(self) -> list[nn.Module]:
        return output_layers(self.networks.q_net) + output_layers(self.networks.q_net_target)

    def batch_at(self, replay: Transitions, draw: Draw) -> FlatBatch:
        """Given options are asked about each batch, so a buffer serves whatever options there are."""
        batch = replay.batch_at(draw)
        if self.settings.options:
            now, following = (replay.observations_at(*draw.first, following=flag) for flag in (False, True))
            if isinstance(now, dict):
                both: Any = {key: np.concatenate([now[key], following[key]]) for key in now}
            else:
                both = np.concatenate([now, following])
            seen = observation_tensors(both, self.problem.observation_space, (-1,), "cpu")
            for key, part in zip(ADVICE_KEYS, self.networks.advice(seen, is_raw=True), strict=True):
                batch.leaves[key], batch.leaves["next", key] = part.chunk(2)
        return batch

    def loss_parts(self) -> dict[str, Any]:
        names = ("representation", "eigenoptions", "eigenoptions_target", "options")
        return super().loss_parts() | {name: getattr(self.networks, name) for name in names}

    def make_loss(  # type: ignore[override]
        self,
        network: Any,
        target: Any,
        noisy: bool,
        mask_key: str | None,
        representation: Any,
        eigenoptions: Any,
        eigenoptions_target: Any,
        options: Sequence[Option],
        **others: Any,
    ) -> OptionDQNLoss:
        return self.loss_class(
            LiveNetwork(network, ["observation"], ["option_value"], target, noisy=noisy),
            representation and LiveNetwork(representation, ["observation"], ["representation"]),
            eigenoptions
            and LiveNetwork(eigenoptions, ["observation"], ["eigenoption_value"], eigenoptions_target),
            n_given=len(options),
            action_mask_key=mask_in_batch(mask_key),
            **others,
        )

    def loss_coefficients(self) -> dict[str, float]:
        names = ("discovered_termination", "discovery_gamma", "orthonormality")
        return super().loss_coefficients() | {name: getattr(self.settings, name) for name in names}

    def logs(self) -> dict[str, Any]:
        if not self._recent:
            return super().logs()
        options, starts = map(np.concatenate, zip(*self._recent, strict=True))
        return super().logs() | use_logs(len(self.option_names), options, int(starts.sum()))

    # The options

    @property
    def option_names(self) -> list[str]:
        """The given options, and then the discovered ones."""
        return names_of(self.settings.options) + [
            f"discovered {i}" for i in range(self.settings.n_discovered)
        ]

    def option(self, option: int | str, freeze: Freeze = Frozen) -> Option:
        """A given option, or a frozen copy of a discovered one."""
        index, given = int(option_index(self.option_names, option)), self.settings.options
        return given[index] if index < len(given) else self.learned_options(freeze)[index - len(given)]

    def learned_options(self, freeze: Freeze = Frozen) -> list[Option]:
        """Frozen copies of all discovered options, which share one pass through their network."""
        if not (n := self.settings.n_discovered):
            return []
        if self.problem.has_masks:
            raise ValueError(
                "These options were discovered under the environment's action masks, which an option is not "
                "given. Put the mask in the observation and pass action_mask_key. To take the greedy action "
                "among all, set use_masking = False first."
            )
        network, mask_key = self.networks.eigenoptions, self.needs().padding[1]
        source = freeze(network if mask_key is None else _UnderMask(network, mask_key))
        ends = self.settings.discovered_termination
        return [Option(Head(source, partial(greedy_policy, i)), ends) for i in range(n)]

    def add_options(self, options: Option | Sequence[Option]) -> None:
        """Add given options after the present ones. They learn from what the buffer holds already."""
        settings, networks, new = self.settings, self.networks, checked_options(options)
        at, n_actions = len(settings.options), int(self.problem.action_space.n)
        vars(settings)["options"] = checked_options((*settings.options, *new))
        networks.hold(settings.options)
        rows = (
            slice(None) if settings.dueling else slice(-n_actions, None)
        )  # dueling subtracts the mean of all
        for network in (networks.q_net, networks.q_net_target):
            last_layer = getattr(network.head, "advantage", network.head)[-1]
            growth.grow_layer(last_layer, at, growth.mean_of(rows, len(new)), networks.optimizer)
