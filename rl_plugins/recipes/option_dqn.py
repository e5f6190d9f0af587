"""Q-learning over the actions and over given or discovered options (Sutton, Precup and Singh 1999)."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from rl_plugins._util.batch import FlatBatch
from rl_plugins._util.tensors import observation_tensors
from rl_plugins.data.transitions import Column, Draw, Transitions
from rl_plugins.functional.acting import mask_logits
from rl_plugins.functional.options import ADVICE_KEYS, joined
from rl_plugins.learner import UpdateResult
from rl_plugins.learner.gradients import prefer_fast_steps
from rl_plugins.modules import Agent, Option
from rl_plugins.modules.features import ObservationFeatures
from rl_plugins.modules.options import growth
from rl_plugins.modules.options.given import OptionSet, checked_options
from rl_plugins.modules.options.goals import Goals, ToGoal, goals_in
from rl_plugins.modules.options.memory import GoalMemory
from rl_plugins.modules.options.option import Frozen, Head, greedy_policy
from rl_plugins.objectives import OptionDQNLoss
from rl_plugins.objectives.base.networks import LiveNetwork
from rl_plugins.recipes.base.networks import Networks, target_of
from rl_plugins.recipes.base.recipe import State
from rl_plugins.recipes.base.run import Needs
from rl_plugins.recipes.base.settings import (
    SHARE,
    UNIT,
    WEIGHT,
    WHOLE_FROM_0,
    Linear,
    Range,
    Schedule,
    one_of,
    setting,
)
from rl_plugins.recipes.dqn import DQN, DQNSettings, mask_in_batch
from rl_plugins.recipes.parts.goals import GoalLearning
from rl_plugins.recipes.parts.option_values import OptionValueNetworks, option_network, plain_options
from rl_plugins.recipes.parts.options import (
    Freeze,
    GivenOptionSettings,
    names_of,
    option_index,
    use_logs,
)
from rl_plugins.recipes.parts.units import output_layers

_LOGGED_STEPS = 1000
GOALS = "goals"


@dataclass(kw_only=True)
class OptionDQNSettings(GivenOptionSettings, DQNSettings):
    """DQN's settings but for ``n_steps``, ``noisy`` and ``candidate_key``, and these.

    Attributes:
        discover: ``"goals"`` learns, with no reward, the way to every state that the agent has seen.
        goal_updates_per_step: how many updates that takes for each transition.
        n_discovered: how many eigenoptions to learn instead.
        option_probability: the chance that an exploring choice is an option, and not an action.
        action_noise_probability: the chance of a random action within an option, if that is under ε.
        discovered_termination: the chance that an eigenoption ends at each step.
        discovery_gamma: the discount of the eigenoptions' own rewards.
        orthonormality: as for ``LaplacianLoss``.
        exploration_final_eps: ε applies to each choice, and a chosen option runs until it ends. With
            goals, it is also the share of episodes that search once a state has paid.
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
    discover: str | None = setting(None, one_of(GOALS), fixed=True)
    goal_updates_per_step: float = setting(0.25, WEIGHT)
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
        if self.n_discovered and has_goals(self):
            raise ValueError(
                "n_discovered learns eigenoptions, which cannot be combined with goals. Drop it."
            )


def has_goals(settings: Any) -> bool:
    """Whether the agent learns the way to every state, from nothing or from another's ``learned_options``."""
    return settings.discover == GOALS or any(map(goals_in, settings.options))


@dataclass
class OptionDQNState(State):
    """How often a goal has paid, and the updates that ``GoalLearning`` is owed."""

    n_paid: int = 0
    pending_goal_updates: float = 0.0


def chances_in(settings: Any) -> tuple[float, float, float]:
    """The three probabilities that ``OptionValueAgent`` takes."""
    return settings.option_probability, settings.action_noise_probability, settings.discovered_termination


class _DefaultNetworks(OptionValueNetworks, Networks):
    def __init__(self, settings: OptionDQNSettings, action_space: Any) -> None:
        super().__init__()
        self.action_space, self.n_discovered = action_space, settings.n_discovered
        self.chances, self.has_goals = chances_in(settings), has_goals(settings)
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
        >>> recipe = OptionDQN(GymEnv("CartPole-v1"), options=[left], discover="goals")
        >>> recipe.option_names
        ['left', 'goals']
    """

    Settings, State = OptionDQNSettings, OptionDQNState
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
        if networks.has_goals:
            networks.add_goals(self.problem.observation_space, self.settings.options)
        prefer_fast_steps(networks.optimizer)
        return networks

    # Acting: the agent does its own exploring, since it alone knows where a choice is due

    def on_training_start(self) -> None:
        """Discovered options act from the first step."""
        if self.settings.n_discovered or self.networks.has_goals:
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
        if self.networks.has_goals:
            self.goal_learning.note_trips(columns["goal"])

    @cached_property
    def _recent(self) -> deque[tuple[np.ndarray, np.ndarray]]:
        return deque(maxlen=_LOGGED_STEPS)

    # Training

    def needs(self) -> Needs:
        return super().needs()._replace(keeps_finals=True)

    def column_settings(self) -> tuple[Any, ...]:
        settings = self.settings
        return ("options",) if settings.options or settings.n_discovered or settings.discover else ()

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

    @cached_property
    def goal_learning(self) -> GoalLearning:
        """The part that trains the goals, if there are any."""
        return GoalLearning(self.networks, self.state, self.needs().padding[1])

    def update(self, n_updates: int, batch_size: int) -> list[UpdateResult]:
        """The goals learn first: in step with the transitions or, offline, with these updates."""
        if self.networks.has_goals:
            self.follow_units()
            n_steps = self.goal_learning.remember(self.replay, self.discount, self.reward_unit())
            due = n_updates if self.is_offline else n_steps * self.settings.goal_updates_per_step
            n, self.state.pending_goal_updates = divmod(self.state.pending_goal_updates + due, 1)
            self.goal_learning.update(self.replay, int(n), self.compile_mode())
        return super().update(n_updates, batch_size)

    def batch_at(self, replay: Transitions, draw: Draw) -> FlatBatch:
        """Options are asked about each batch, so a buffer serves whatever options there are.

        The goals' worth shapes the rewards (Ng et al. 1999), so ``q_net`` learns only what that worth misses.
        """
        batch, networks, given, own = replay.batch_at(draw), self.networks, None, None
        ends = [(*draw.first, following) for following in (False, True)]
        if networks.given:
            now, following = (replay.observations_at(*end) for end in ends)
            if isinstance(now, dict):
                both: Any = {key: np.concatenate([now[key], following[key]]) for key in now}
            else:
                both = np.concatenate([now, following])
            seen = observation_tensors(both, self.problem.observation_space, (-1,), "cpu")
            given = networks.advice(seen, is_raw=True)
        if networks.has_goals:
            readers = (self.goal_learning.states_at, self.goal_learning.mask_at)
            own, worth = networks.goals.advice(
                *(torch.cat([read(replay, *end) for end in ends]) for read in readers)
            )
            before, after = (self.reward_unit() * worth).chunk(2)
            shaping = self.discount * after * ~batch.leaves["next", "terminated"] - before
            batch.leaves["next", "reward"] = batch.leaves["next", "reward"] + shaping
            costs = networks.goals.choice_costs(networks.n_states, len(networks.given))
            batch.leaves["next", "choice_cost"] = costs.repeat(*batch.shape, 1)
        if given or own:
            for key, part in zip(ADVICE_KEYS, joined(given, own), strict=True):
                batch.leaves[key], batch.leaves["next", key] = part.chunk(2)
        return batch

    def state_dict(self) -> dict[str, Any]:
        own = {"goal_optimizer": self.goal_learning.optimizer.state_dict()} if self.networks.has_goals else {}
        return super().state_dict() | own

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        if self.networks.has_goals:
            self.goal_learning.optimizer.load_state_dict(state_dict["goal_optimizer"])

    def for_acting(self) -> Self:
        vars(acting := super().for_acting()).pop("goal_learning", None)
        return acting

    def loss_parts(self) -> dict[str, Any]:
        names = ("representation", "eigenoptions", "eigenoptions_target", "given", "has_goals")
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
        given: OptionSet,
        has_goals: bool,
        **others: Any,
    ) -> OptionDQNLoss:
        return self.loss_class(
            LiveNetwork(network, ["observation"], ["option_value"], target, noisy=noisy),
            representation and LiveNetwork(representation, ["observation"], ["representation"]),
            eigenoptions
            and LiveNetwork(eigenoptions, ["observation"], ["eigenoption_value"], eigenoptions_target),
            n_given=len(given) + has_goals,
            action_mask_key=mask_in_batch(mask_key),
            **others,
        )

    def loss_coefficients(self) -> dict[str, float]:
        names = ("discovered_termination", "discovery_gamma", "orthonormality")
        return super().loss_coefficients() | {name: getattr(self.settings, name) for name in names}

    def logs(self) -> dict[str, Any]:
        figures = super().logs() | (self.goal_learning.logs() if self.networks.has_goals else {})
        if not self._recent:
            return figures
        options, starts = map(np.concatenate, zip(*self._recent, strict=True))
        return figures | use_logs(len(self.option_names), options, int(starts.sum()))

    # The options

    @property
    def option_names(self) -> list[str]:
        """The given options, and then the discovered ones."""
        eigenoptions = [f"discovered {i}" for i in range(self.settings.n_discovered)]
        return names_of(self.networks.given.options) + eigenoptions + [GOALS] * self.networks.has_goals

    def option(self, option: int | str, freeze: Freeze = Frozen) -> Option:
        """A given option, or a frozen copy of a discovered one."""
        index, given = int(option_index(self.option_names, option)), self.networks.given.options
        return given[index] if index < len(given) else self.learned_options(freeze)[index - len(given)]

    def learned_options(self, freeze: Freeze = Frozen) -> list[Option]:
        """Frozen copies of all discovered options.

        Goals are one option. Another ``OptionDQN`` that is given it can reach all that this one can, and goes
        on learning from a copy. For anything else, it leads to the state that was visited least.
        """
        if self.networks.has_goals:
            goals, memory = self._trained_goals()
            rarest = memory.next_state[memory.visits[: memory.size].argmin()]
            return [ToGoal(goals, memory, rarest, keeps_memory=True).as_option(GOALS)]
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

    def option_to(self, observation: Any, name: str | None = None) -> Option:
        """A frozen option that leads to one ``observation`` of the environment, and ends there."""
        goals, memory = self._trained_goals()
        goal = goals.state_of(observation)
        if not memory.covers(goal):
            raise ValueError(
                f"The agent has not seen {observation!r}, so it knows no way there. Pass an observation as "
                "the environment gives it, or explore for longer."
            )
        return ToGoal(goals, memory, goal).as_option(name)

    def _trained_goals(self) -> tuple[Goals, GoalMemory]:
        if not self.networks.has_goals:
            raise ValueError("Only a model with discover='goals' knows the way to an observation.")
        if not self.networks.goals.n_updates:
            raise ValueError("The goals have had no update yet. Train the model first.")
        return self.networks.goals, self.networks.goal_memory

    def add_options(self, options: Option | Sequence[Option]) -> None:
        """Add given options after the present ones. They learn from what the buffer holds already."""
        settings, networks, new = self.settings, self.networks, checked_options(options)
        if plain_options(new) != new:
            raise ValueError(
                "Another model's goals cannot be added later. Pass them to a new model's options."
            )
        at, n_actions = len(networks.given), int(self.problem.action_space.n)
        vars(settings)["options"] = checked_options((*settings.options, *new))
        networks.hold(settings.options)
        rows = (
            slice(None) if settings.dueling else slice(-n_actions, None)
        )  # dueling subtracts the mean of all
        for network in (networks.q_net, networks.q_net_target):
            last_layer = getattr(network.head, "advantage", network.head)[-1]
            growth.grow_layer(last_layer, at, growth.mean_of(rows, len(new)), networks.optimizer)
