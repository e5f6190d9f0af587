"""Option-Critic (Bacon, Harb and Precup 2017) with a deliberation cost (Harb et al. 2018)."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from gymnasium import spaces
from torch import Tensor, nn
from torchrl.objectives import ValueEstimators

from rl_plugins._util.batch import FlatBatch, as_tensordict
from rl_plugins._util.spaces import module_name
from rl_plugins.data.rollouts import Rollout
from rl_plugins.functional.options import ADVICE_KEYS
from rl_plugins.learner.gradients import prefer_fast_steps
from rl_plugins.modules import DurationTuner, Option
from rl_plugins.modules.features import ObservationFeatures
from rl_plugins.modules.options.given import checked_options
from rl_plugins.modules.options.option import Frozen, Head, learned_policy, learned_termination
from rl_plugins.objectives import OptionCriticLoss
from rl_plugins.objectives.base.networks import LiveNetwork, plain
from rl_plugins.recipes.base.networks import Networks
from rl_plugins.recipes.base.on_policy import OnPolicyRecipe, OnPolicySettings
from rl_plugins.recipes.base.recipe import State
from rl_plugins.recipes.base.run import Needs
from rl_plugins.recipes.base.settings import (
    COUNT,
    FROM_0,
    FROM_1,
    UNIT,
    WEIGHT,
    WHOLE_FROM_0,
    Linear,
    Range,
    Schedule,
    one_of,
    require,
    setting,
    value_at,
)
from rl_plugins.recipes.parts.option_critic_networks import OptionCriticNetworks
from rl_plugins.recipes.parts.options import Freeze, GivenOptionSettings, names_of, option_index, use_logs
from rl_plugins.recipes.parts.units import with_rewards_over

_FEWEST_STEPS = 5
_DURATION = Range("finite and at least 1", lambda x: 1 <= x < math.inf)


@dataclass(kw_only=True)
class OptionSettings(GivenOptionSettings, OnPolicySettings):
    """The settings of both forms of Option-Critic.

    Attributes:
        n_steps: by default, enough for the recipe's ``rollout_size`` in all environments, and at least 5.
        n_options: how many options to learn, beside any given ``options``.
        option_duration: the mean number of steps that options should last. The deliberation cost and the
            termination margin are then tuned to it.
        termination_margin: ξ, by which an option may trail the best and still be pushed to go on.
        deliberation_cost: taken from the reward wherever an option ends, and added to ξ; or a schedule.
        state_value: V in the termination advantage, ``"max"`` or ``"epsilon_greedy"``.
        exploration_fraction: the share of training over which ε, the chance of a random option, falls.
        exploration_final_eps: it stays high, since an option that is never tried never improves.
    """

    n_steps: int | None = None  # type: ignore[assignment]
    n_options: int = setting(4, COUNT, fixed=True)
    option_duration: float | None = setting(None, _DURATION)
    termination_margin: float = setting(0.0, WEIGHT)
    deliberation_cost: Schedule = setting(0.0, WEIGHT)
    state_value: str = setting("max", one_of("max", "epsilon_greedy"))
    exploration_initial_eps: float = setting(1.0, UNIT)
    exploration_final_eps: float = setting(0.3, UNIT)
    exploration_fraction: float = setting(0.5, FROM_0)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.options = checked_options(self.options)


@dataclass(kw_only=True)
class OptionCriticSettings(OptionSettings):
    """The settings of ``OptionCritic``.

    Attributes:
        learning_rate: the default's fall steadies the final policy.
        ent_coef: with less entropy at first, some runs settle too early.
        max_grad_norm: without clipping, one late failure can wreck a policy.
        tau: how far the target network moves at each of its updates.
        target_update_interval: gradient updates between those of the target network.
    """

    learning_rate: Schedule = Linear(2e-3, 1e-5)
    gae_lambda: float = 0.9
    ent_coef: Schedule = Linear(0.01, 0.0)
    vf_coef: float = 1.0
    tau: float = setting(1.0, UNIT)
    target_update_interval: int = setting(4, FROM_1)


@dataclass
class OptionState(State):
    """``tuner`` holds the fields of the ``DurationTuner``, once ``option_duration`` has had an update."""

    tuner: dict[str, float] | None = None


class _DefaultNetworks(OptionCriticNetworks, Networks):
    def __init__(self, settings: OptionSettings, action_space: Any, log_std_init: float) -> None:
        super().__init__()
        self.action_space, self.n_options, self.log_std_init = action_space, settings.n_options, log_std_init
        self.hold(settings.options)


class OptionRecipe(OnPolicyRecipe):
    """What both forms of Option-Critic share: all but how the options' policies and values are fitted."""

    State = OptionState
    settings: Any
    action_spaces: ClassVar[Any] = (spaces.Discrete, spaces.MultiDiscrete, spaces.Box)
    rollout_size: ClassVar[int]  # the transitions in a rollout, unless n_steps is given

    def check_settings(self) -> None:
        super().check_settings()
        self.duration_tuner()

    def needs(self) -> Needs:
        return super().needs()._replace(keeps_finals=bool(self.settings.options))

    def build_networks(  # type: ignore[override]
        self,
        network: nn.Module | None = None,
        net_arch: Sequence[int] | None = None,
        activation_fn: type[nn.Module] | None = None,
        log_std_init: float = 0.0,
        state_dependent_std: bool = False,
        memory: Mapping[str, Any] | None = None,
    ) -> nn.Module:
        """The network, any target, and Adam.

        Args:
            network: your own module, from observations with any leading dimensions to what
                ``OptionCriticHeads`` gives: Q, β, and the logits or the Gaussians' means and σ.
            net_arch: the critic's and the actor's hidden layers; by default, two of 64, or none after a CNN.
            activation_fn: by default, tanh in the actor and ReLU in the critic.
            log_std_init: a Gaussian's first log σ, where the action's bounds are ±1.
            state_dependent_std: whether that σ depends on the state.
            memory: the arguments of a ``Memory``, which makes the policy recurrent; ``{}`` for its defaults.
        """
        networks = _DefaultNetworks(self.settings, self.problem.action_space, log_std_init)
        if network is None:
            features = ObservationFeatures(self.problem.observation_space, log_scale=True, scaled=True)
            hidden = net_arch if net_arch is not None else [] if features.is_image else [64, 64]
            network = networks.make_network(features, memory, hidden, activation_fn, state_dependent_std)
        elif net_arch is not None or memory is not None or log_std_init or state_dependent_std:
            raise ValueError("policy_kwargs shape the default network, and would do nothing to your own.")
        networks.set_network(network, has_target=self.target_schedule() is not None)
        networks.optimizer = prefer_fast_steps(torch.optim.Adam(network.parameters()))
        return networks

    # Collecting

    def rollout_length(self) -> int:
        return self.settings.n_steps or max(self.rollout_size // self.problem.n_envs, _FEWEST_STEPS)

    def exploration_schedule(self) -> Callable[[float], float]:
        settings = self.settings
        ends = (settings.exploration_initial_eps, settings.exploration_final_eps)
        return Linear(*ends, settings.exploration_fraction)

    def on_rollout_start(self) -> None:
        self.units.hide_until_measured(not self.progress.steps)
        self.networks.epsilon.fill_(self.exploration_schedule()(self.progress.remaining))

    # Training

    def reward_unit(self) -> Tensor:
        return self.networks.reward_units.typical

    def value_layers(self) -> list[nn.Module]:
        return [heads.critic[-1] for heads in self.networks.heads()]

    def measuring_rollout(self) -> AbstractContextManager[None]:
        """Around ``update``: the networks' scales follow the new steps."""
        return self.units.around_update(
            as_tensordict(self.replay.steps()._replace(names=None)).transpose(0, 1)
        )

    def rollout_steps(self) -> FlatBatch:
        """The rollout, with scaled rewards, masks, and what given options would do before and after a step.

        SB3 stores both as it collects, when it still has the observations that ``VecNormalize`` was given.
        """
        steps, part = (
            with_rewards_over(self.reward_unit(), self.replay.steps()),
            self.settings.action_mask_key,
        )
        leaves = steps.leaves
        if part is not None and "action_mask" not in leaves:
            leaves["action_mask"] = leaves["observation", module_name(part)].bool()
            leaves["next", "action_mask"] = leaves["next", "observation", module_name(part)].bool()
        if self.settings.options and ("next", ADVICE_KEYS[0]) not in leaves:
            rows = as_tensordict(steps._replace(names=None)).reshape(-1).cpu()
            now, following = (self.networks.advice(plain(x["observation"])) for x in (rows, rows["next"]))
            for key, *advice in zip(ADVICE_KEYS, now, following, strict=True):
                leaves[key], leaves["next", key] = (x.unflatten(0, steps.shape) for x in advice)
        return steps

    def option_parts(self) -> dict[str, Any]:
        """The ``loss_parts`` that both losses take."""
        networks = self.networks
        return {
            "network": networks.network,
            "inputs": networks.input_keys,
            "outputs": networks.head_keys,
            "action_sizes": networks.action_sizes,
            "n_given": len(self.settings.options),
            "state_value": self.settings.state_value,
        }

    def loss_coefficients(self) -> dict[str, float]:
        settings = self.settings
        if (tuner := self.duration_tuner()) is not None:
            margin, cost = tuner.margin, tuner.cost
        else:
            remaining = max(self.progress.remaining, 0.0)
            margin, cost = settings.termination_margin, value_at(settings.deliberation_cost, remaining)
            if margin or cost:
                margin, cost = (x / float(self.reward_unit()) for x in (margin, cost))
        return super().loss_coefficients() | {"termination_margin": margin, "deliberation_cost": cost}

    def duration_tuner(self) -> DurationTuner | None:
        """What tunes the deliberation cost to ``option_duration``, if that is set."""
        settings = self.settings
        if settings.option_duration is None:
            return None
        if settings.deliberation_cost or settings.termination_margin:
            raise ValueError(
                "option_duration tunes deliberation_cost and termination_margin: leave those at 0."
            )
        return DurationTuner(**{**(self.state.tuner or {}), "duration": settings.option_duration})

    def after_update(self, result: Any, rollout: Rollout) -> None:
        """Tune the deliberation cost, in time for the next update."""
        if (tuner := self.duration_tuner()) is not None:
            ending = float(result.outputs["termination_probability"])
            first_steps = float(rollout.steps().leaves["is_init"].float().mean())
            tuner.observe(ending, first_steps, float(result.priority.mean()))
            self.state.tuner = asdict(tuner)
            self.learner  # noqa: B018  # reading it gives the loss its new coefficients

    def logs(self) -> dict[str, Any]:
        figures = super().logs() | {"rollout/exploration_rate": float(self.networks.epsilon)}
        if (tuner := self.duration_tuner()) is not None:
            figures["options/deliberation_cost"] = tuner.cost * float(self.reward_unit())
        if self.replay is None or not (steps := self.replay.steps().leaves)["option"].numel():
            return figures
        n_starts = int((steps["option_switched"] | steps["is_init"]).sum())
        return figures | use_logs(len(self.option_names), steps["option"].numpy(force=True), n_starts)

    # The options

    @property
    def option_names(self) -> list[str]:
        """The learned options, and then the given ones."""
        return [f"learned {i}" for i in range(self.settings.n_options)] + names_of(self.settings.options)

    def option(self, option: int | str, freeze: Freeze = Frozen) -> Option:
        """A given option, or a frozen copy of a learned one."""
        index = int(option_index(self.option_names, option)) - self.settings.n_options
        return self.settings.options[index] if index >= 0 else self.learned_options(freeze)[index]

    def learned_options(self, freeze: Freeze = Frozen) -> list[Option]:
        """Frozen copies of all learned options. A continuous one takes its mean action."""
        if self.networks.memory is not None:
            raise TypeError("An option acts on the observation alone, but these options read a memory.")
        source, sizes = freeze(self.networks.network), self.networks.action_sizes
        return [
            Option(
                Head(source, partial(learned_policy, i, sizes)), Head(source, partial(learned_termination, i))
            )
            for i in range(self.settings.n_options)
        ]

    def add_options(self, options: Option | Sequence[Option] = (), n_learned: int = 0) -> None:
        """Add given ``options``, and ``n_learned`` more to learn. TorchRL then needs a new collector."""
        require("n_learned", n_learned, WHOLE_FROM_0)
        settings, networks, new = self.settings, self.networks, checked_options(options)
        if not networks.heads():
            raise TypeError("Only a network that ends in OptionCriticHeads can take more options.")
        networks.hold(everything := checked_options((*settings.options, *new)))
        networks.grow(int(n_learned), len(new))
        vars(settings).update(options=everything, n_options=settings.n_options + int(n_learned))


class OptionCritic(OptionRecipe):
    """Learns options, when each should end, and which to start next, with one update on each rollout.

    Examples:
        >>> from torchrl.envs import GymEnv
        >>> recipe = OptionCritic(GymEnv("CartPole-v1"), seed=0, n_options=2, n_steps=8)
        >>> recipe.trainer(total_frames=16, progress_bar=False).train()
        >>> recipe.progress.updates, len(recipe.learned_options())
        (2, 2)
    """

    Settings = OptionCriticSettings
    settings: OptionCriticSettings
    rollout_size = 128

    def loss_parts(self) -> dict[str, Any]:
        return self.option_parts() | {"target": self.networks.network_target}

    def make_loss(self, network: Any, target: Any, inputs: Any, outputs: Any, **options: Any) -> Any:
        loss = OptionCriticLoss(LiveNetwork(network, inputs, outputs, target), **options)
        return loss.make_value_estimator(ValueEstimators.TDLambda)

    def target_schedule(self) -> tuple[float, int]:
        return self.settings.tau, self.settings.target_update_interval

    def update(self) -> dict[str, float]:
        with self.measuring_rollout(), self.updating() as take_update:
            steps = self.rollout_steps()
            is_init = steps.leaves["is_init"]
            if (memory := self.networks.memory) is not None:
                time = torch.arange(len(is_init), device=is_init.device).unsqueeze(-1)
                steps.leaves["continues"] = (time % memory.sequence_length > 0) & ~is_init
            self.after_update(take_update(steps), Rollout(steps))
        return {}
