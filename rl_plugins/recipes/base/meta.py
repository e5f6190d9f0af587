"""What PEARL and VariBAD share: SAC or DQN on a family of tasks, with networks that also read a latent."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.envs import EnvBase

from rl_plugins._util.memory import require_memory
from rl_plugins.data.sizes import transition_bytes
from rl_plugins.learner import UpdateResult
from rl_plugins.learner.gradients import prefer_fast_steps
from rl_plugins.learner.graph.cache import Mode
from rl_plugins.modules import (
    BeliefEncoder,
    ContextFeatures,
    StepPredictor,
)
from rl_plugins.modules.agents.belief import LatentPolicy, TaskAgent
from rl_plugins.modules.features import ObservationFeatures
from rl_plugins.objectives.actor_critic.xqc import ALPHA_INIT, ENTROPY_PER_ACTION
from rl_plugins.objectives.meta.base import TaskLoss
from rl_plugins.recipes.adapter.trials import TrialHost
from rl_plugins.recipes.base.networks import Networks
from rl_plugins.recipes.base.off_policy import OffPolicyRecipe
from rl_plugins.recipes.base.recipe import in_group
from rl_plugins.recipes.base.run import Needs
from rl_plugins.recipes.base.settings import (
    COUNT,
    SCALE,
    UNIT,
    WEIGHT,
    Linear,
    MaskSettings,
    Range,
    Schedule,
    setting,
    value_at,
)
from rl_plugins.recipes.dqn import mask_in_batch
from rl_plugins.recipes.parts.episode_plan import EpisodePlan
from rl_plugins.recipes.parts.episode_settings import EpisodeSettings, EpisodeState
from rl_plugins.recipes.parts.meta_losses import make_base_loss
from rl_plugins.recipes.parts.meta_networks import HIDDEN, make_networks, make_optimizer
from rl_plugins.recipes.sac import PENALTIES, SoftSettings, parse_ent_coef

NetArch = Sequence[int] | dict[str, Sequence[int]] | None
# The name of one of ours, or a function from the sizes to a user's own.
EncoderChoice = str | Callable[..., nn.Module] | None
Normalize = Callable[[TensorDictBase], TensorDictBase] | None  # SB3's VecNormalize, on a batch

_FALLING_RATE = Linear(2e-3, 1e-4)
_TRANSITIONS_PER_UPDATE = 4
_DISCRETE_ENTROPY_SHARE = 0.3
_EPSILON = 0.1
_MEASURED_PER_TASK = 64
_AUTO_OR_SCALE = Range("'auto', or finite and positive", lambda x: x == "auto" or SCALE.holds(x))


@dataclass(kw_only=True)
class MetaSettings(MaskSettings, SoftSettings):
    """The settings that PEARL and VariBAD share.

    Attributes:
        base: ``"sac"``, which is discrete SAC for discrete actions; ``"xqc"``, for continuous ones; or
            ``"dqn"`` (double DQN), for discrete ones.
        encoder: what infers the task. None is a baseline that cannot adapt.
        latent_dim: the size of z, which stands for the task.
        kl_coef: the weight of the encoder's KL term, if it has one.
        tasks_per_update: how many tasks, or whole trials, an update samples; by default 16, or 8 once an
            episode has lasted over 64 steps.
        batch_size: transitions from each of those; by default, 256 in all.
        gamma: by default 1 - 1 / √(5T), where the longest episode so far had T steps.
        learning_starts: how many steps are random, before the first update. By default updates start after
            1,000, and actions stay random for 500 episodes whose rewards vary, or for a third of training.
        warmup_repeat: the chance that a random action repeats the last one, which takes the agent further
            than dithering does.
        gradient_steps: updates after each ``train_freq``; by default, one for every 4 transitions.
        critic_reward_key: an entry of ``info`` for the critic to train on. The encoder keeps the reward.
        reward_scale: multiplies the critic's rewards. With ``"auto"``, their units do not matter: the
            critic's are divided by their root mean square, or as XQC divides them, and PEARL's encoder's are
            standardized. VariBAD's encoder's always are.
        target_entropy: for discrete actions, ``"auto"`` is 0.3 · log(actions).
        exploration_eps: the chance of a random action with ``base="dqn"``; by default, 0.1.
        encoder_learning_rate: a number or a schedule; by default, it follows ``learning_rate``.
    """

    base: str = setting("sac", fixed=True)
    encoder: EncoderChoice = setting(None, fixed=True)
    latent_dim: int = setting(1, COUNT, fixed=True)
    kl_coef: float = setting(0.0, WEIGHT)
    tasks_per_update: int | None = setting(None, COUNT)
    batch_size: int | None = None  # type: ignore[assignment]
    gamma: float | None = None  # type: ignore[assignment]
    tau: float = 0.02
    buffer_size: int = setting(1_000_000, COUNT, fixed=True)
    learning_starts: int | None = None  # type: ignore[assignment]
    warmup_repeat: float = setting(0.9, UNIT)
    train_freq: int | tuple[int, str] = 4
    gradient_steps: int | None = None  # type: ignore[assignment]
    critic_reward_key: str | None = None
    reward_scale: str | float = setting("auto", _AUTO_OR_SCALE)
    exploration_eps: float | None = setting(None, UNIT)
    learning_rate: Schedule = _FALLING_RATE
    encoder_learning_rate: Schedule | None = setting(None, WEIGHT)


class MetaRecipe(OffPolicyRecipe):
    """The host plays trials and hands over their episodes. A subclass says how the task is inferred."""

    Settings, State = MetaSettings, EpisodeState
    settings: MetaSettings
    state: EpisodeState
    host_class = TrialHost
    host: TrialHost
    action_spaces = (spaces.Box, spaces.Discrete)
    squashes_actions = True
    acting_state = ("is_warmed_up",)
    agent_class: ClassVar[type[TaskAgent]]
    loss_class: ClassVar[Any]
    encoder_layers: ClassVar[Sequence[int]] = HIDDEN
    encoder_settings: ClassVar[tuple[str, ...]]  # those that ``make_encoder`` takes

    # What an algorithm defines

    @staticmethod
    def make_encoder(*args: Any, **settings: Any) -> BeliefEncoder:
        """From a transition's features, the widths of s and a, the hidden layers and their activation."""
        raise NotImplementedError

    def episode_plan(self) -> EpisodePlan:
        """The episodes of a trial."""
        raise NotImplementedError

    def make_buffer(self, n_tasks: int | None) -> Any:
        """``n_tasks`` is None where each trial has a freshly drawn task."""
        raise NotImplementedError

    def start_trials(self, envs: list[int], tasks: list[int], n_tasks: int | None) -> list[int]:
        """The keys under which to ``store`` new trials. ``tasks`` are indices; drawn ones count up from 0."""
        raise NotImplementedError

    @staticmethod
    def store(buffer: Any, key: int, steps: TensorDictBase, is_context: bool) -> None:
        """Keep an episode, or as much of it as was played."""
        raise NotImplementedError

    def keep(self, key: int, steps: TensorDictBase, is_context: bool, normalize: Normalize = None) -> None:
        """``store`` an episode, and let the networks' scales follow it."""
        self.store(self.replay, key, steps, is_context)
        self.derived.observe(steps, self.progress)
        units, seen = self.units, steps if normalize is None else normalize(steps)
        units.measure(seen, "critic_reward")
        units.damp_still_columns(seen, self.state.n_moved, self.state.n_runs)

    def end_trials(self, keys: list[int] | None = None) -> None:
        """Runs when the trials under ``keys``, or all that are under way, are over."""

    def can_sample(self) -> bool:
        """Whether the buffer holds enough for ``sample``."""
        raise NotImplementedError

    def sample(self, batch_size: int) -> TensorDictBase:
        """A batch, ``[task]``, as it was stored."""
        raise NotImplementedError

    @property
    def derived(self) -> EpisodeSettings:
        """The settings that follow the episodes, as they stand now."""
        return EpisodeSettings(self.settings, self.state)

    @property
    def discount(self) -> float:
        return self.derived.gamma

    # Networks

    def build_networks(  # type: ignore[override]
        self,
        encoder: nn.Module | None = None,
        actor: nn.Module | None = None,
        critic: nn.Module | None = None,
        net_arch: NetArch = None,
        activation_fn: type[nn.Module] = nn.ReLU,
        n_critics: int = 2,
    ) -> nn.Module:
        """The encoder, the actor, the critics, their target and Adam.

        Args:
            encoder: your own, as the loss takes it.
            actor: your own module, from observations and latents, with any leading dimensions, to the
                Gaussian's mean and σ, or to logits.
            critic: your own module, from observations, latents and actions in [-1, 1] to ``[*, critics, 1]``.
                It takes no discrete action, and gives ``[*, critics, actions]``, or ``[*, actions]`` for DQN.
                For XQC it gives ``[*, critics, atoms]``.
            net_arch: one list of layer sizes, or a dict of those for ``pi``, ``qf`` and ``encoder``.
        """
        choices = {name: getattr(self.settings, name) for name in ("base", *self.encoder_settings)}
        if encoder is not None and any(
            choices[name] != self.Settings.defaults()[name] for name in self.encoder_settings
        ):
            raise ValueError(f"{self.encoder_settings} shape the default encoder, and not your own.")
        parts = make_networks(
            type(self),
            lambda: ObservationFeatures(self.problem.observation_space, scaled=True),
            self.problem.action_space,
            choices | {"net_arch": net_arch, "activation_fn": activation_fn, "n_critics": n_critics},
            encoder,
            actor,
            critic,
        )
        networks = Networks()
        for name, part in parts.items():
            setattr(networks, name, part)
        networks.log_alpha.data = self.first_log_alpha()
        networks.optimizer = prefer_fast_steps(make_optimizer(parts, torch.optim.Adam))
        return networks

    def first_log_alpha(self) -> Tensor:
        default = ALPHA_INIT if self.settings.base == "xqc" else 1.0
        return torch.tensor(parse_ent_coef(self.settings.ent_coef, default)[0]).log()

    @staticmethod
    def context_features(choices: Mapping[str, Any], features: nn.Module, n_actions: int | None) -> Any:
        """What the encoder reads of a transition: s, a, r and s' - s."""
        return ContextFeatures(True, n_actions=n_actions, observation_encoder=features)

    # Checks

    @property
    def is_discrete(self) -> bool:
        return isinstance(self.problem.action_space, spaces.Discrete)

    def check_settings(self) -> None:
        settings = self.settings
        if settings.base not in ("sac", "dqn" if self.is_discrete else "xqc"):
            raise ValueError(
                "base must be 'sac', 'xqc' for a Box action space, or 'dqn' for a Discrete one; got "
                f"{settings.base!r}."
            )
        unused = [*PENALTIES * self.is_discrete, "ent_coef" if settings.base == "dqn" else "exploration_eps"]
        if settings.base == "dqn" or not parse_ent_coef(settings.ent_coef)[1]:
            unused += ["target_entropy", "ent_coef_learning_rate"]
        self._refuse_unused(unused)
        if settings.base == "xqc" and settings.reward_scale != "auto":
            raise ValueError(
                "XQC scales rewards so that returns fit its critics: leave reward_scale at 'auto'."
            )

    def rows_per_task(self) -> int:
        """How many transitions of each task a batch holds, as far as the settings say."""
        return self.derived.batch_size

    def check_batch_memory(self) -> None:
        """The buffer needs no such check, since it grows with its data."""
        rows, problem = self.derived.tasks_per_update * self.rows_per_task(), self.problem
        needed = rows * transition_bytes(problem.observation_space, problem.action_space)
        require_memory(needed, "A batch of tasks_per_update × batch_size, with any context_size,")

    def check_networks(self) -> None:
        """Raise if the settings do not suit the networks, once those are built."""
        self._refuse_unused([] if self.networks.encoder.has_bottleneck else ["kl_coef"])

    def _refuse_unused(self, names: list[str]) -> None:
        settings, defaults = self.settings, self.Settings.defaults()
        if given := [name for name in names if getattr(settings, name) != defaults[name]]:
            raise ValueError(
                f"{given} would do nothing with base={settings.base!r}, encoder={settings.encoder!r}, "
                f"ent_coef={settings.ent_coef!r} and {self.problem.action_space}."
            )

    def needs(self) -> Needs:
        key = self.settings.critic_reward_key
        return super().needs()._replace(reads_terminal=True, info_keys=() if key is None else (key,))

    # Acting

    def on_training_start(self) -> None:
        self.units.hide_until_measured()
        encoder, scales_rewards = self.networks.encoder, self.settings.reward_scale == "auto"
        for part in (encoder, *[encoder.features] * scales_rewards):
            if hasattr(part, "reward_moments"):
                part.reward_moments.hide_until_tracked()

    def agent(self) -> TaskAgent:
        networks = self.networks
        epsilon = self.epsilon_for(self.settings.exploration_eps)
        policy = LatentPolicy(networks.actor, networks.critic, self.is_discrete, epsilon)
        return self.agent_class(networks.encoder, policy, networks.predictor)

    @staticmethod
    def epsilon_for(exploration_eps: float | None) -> float:
        """DQN's chance of a random action."""
        return _EPSILON if exploration_eps is None else exploration_eps

    def is_warming_up(self) -> bool:
        return self.derived.is_warming_up(self.progress)

    def warm_up_actions(
        self, random: np.ndarray, last: np.ndarray, is_first: np.ndarray, mask: np.ndarray | None
    ) -> np.ndarray:
        """What each environment does during the warm-up, given a uniformly ``random`` action."""
        if self.settings.warmup_repeat and not is_first.all():
            repeats = (np.random.random(len(random)) < self.settings.warmup_repeat) & ~is_first
            if mask is not None:
                repeats &= mask[np.arange(len(random)), last]
            random[repeats] = last[repeats]
        return random

    # Training

    def updates_due(self, new_steps: int) -> int:
        steps = self.progress.steps
        if steps <= self.derived.learning_starts:
            return 0
        if (given := self.settings.gradient_steps) is not None:
            return new_steps if given < 0 else given
        return steps // _TRANSITIONS_PER_UPDATE - (steps - new_steps) // _TRANSITIONS_PER_UPDATE

    def needs_unfinished_episodes(self, n_steps: int) -> bool:
        """Whether, before updates, the host is to ``keep`` the ``n_steps`` of episodes that are under way.

        So updates never wait for an episode to end, and draw on at least half of the steps so far. Handing
        over every step would give a compiled learner a new length of trial at each update.
        """
        return n_steps > len(self.replay)

    def update(
        self,
        n_updates: int,
        batch_size: int | None,
        normalize: Normalize = None,
    ) -> list[UpdateResult]:
        """Take ``n_updates``, once there is something to sample."""
        if not self.can_sample():
            return []
        results, scale, device = [], self.settings.reward_scale, self.problem.device
        self._follow_loaded_buffer(normalize)
        with self.updating() as take_update:
            for _ in range(n_updates):
                batch = self.sample(batch_size or self.derived.batch_size)
                batch = batch if normalize is None else normalize(batch)
                batch = batch if device.type == "cpu" else batch.to(device)
                paid = batch["next", "critic_reward"]
                batch["next", "critic_reward"] = (
                    paid / self.reward_unit() if scale == "auto" else scale * paid
                )
                results.append(take_update(batch))
        return results

    def _follow_loaded_buffer(self, normalize: Normalize) -> None:
        """A buffer may have been filled without ``keep``."""
        if not (self.state.n_runs or self.state.n_episodes):
            self.derived.adopt(self.replay.episode_lengths())
        if not (self.networks.reward_units.count or self.networks.reward_units.is_fixed):
            batch = self.sample(_MEASURED_PER_TASK)
            self.units.measure(
                batch if normalize is None else normalize(batch), "critic_reward", in_order=False
            )

    def knows_batch_shape(self) -> bool:
        """Each environment's first episode may have been stored in pieces, which hides its length."""
        return self.state.n_episodes > self.problem.n_envs

    def compile_mode(self) -> Mode:
        """Each of the first, growing shapes would take minutes to compile, and serve few updates."""
        return self.knows_batch_shape() and self.settings.compile

    def reward_unit(self) -> Tensor:
        units = self.networks.reward_units
        return units.for_returns if self.settings.base == "xqc" else units.rms

    def loss_parts(self) -> dict[str, Any]:
        settings, networks = self.settings, self.networks
        names = ("encoder", "predictor", "actor", "critic", "critic_target")
        return {name: getattr(networks, name) for name in names} | {
            "log_alpha": networks.log_alpha if parse_ent_coef(settings.ent_coef)[1] else None,
            "base": settings.base,
            "scales_rewards": settings.reward_scale == "auto",
            "has_auto_entropy": settings.target_entropy == "auto",
            "mask_part": settings.action_mask_key,
            "has_masks": self.problem.has_masks,
        }

    def make_loss(  # type: ignore[override]
        self,
        encoder: Any,
        predictor: StepPredictor | None,
        scales_rewards: bool,
        mask_part: str | None,
        has_masks: bool,
        **parts: Any,
    ) -> TaskLoss:
        """The encoder's loss, around the base's."""
        mask_key = mask_in_batch(mask_part) or ("action_mask" if has_masks else None)
        base = make_base_loss(self.is_discrete, **parts, mask_key=mask_key)
        loss = self.loss_class(base, encoder, normalize_rewards=False, predictor=predictor)
        loss.set_keys(reward="critic_reward")
        if hasattr(encoder.features, "reward_moments"):
            encoder.features.reward_moments.is_frozen = not scales_rewards
        return loss

    def loss_coefficients(self) -> dict[str, float]:
        settings = self.settings
        own = {"kl_coeff": settings.kl_coef}
        if settings.base != "dqn":
            n_actions, entropy = spaces.flatdim(self.problem.action_space), settings.target_entropy
            if entropy == "auto" and settings.base == "xqc":
                entropy = ENTROPY_PER_ACTION * n_actions
            elif entropy == "auto":
                entropy = _DISCRETE_ENTROPY_SHARE * math.log(n_actions) if self.is_discrete else -n_actions
            own["loss.target_entropy"] = float(entropy)
            own |= {f"loss.{name}": getattr(settings, name) for name in PENALTIES * (not self.is_discrete)}
            alpha, is_learned = parse_ent_coef(settings.ent_coef)
            if not is_learned:
                own["loss.log_alpha"] = math.log(alpha) if alpha else -math.inf
        return super().loss_coefficients() | own

    def target_schedule(self) -> tuple[float, int]:
        return self.settings.tau, self.settings.target_update_interval

    def learning_rates(self, rate: float) -> dict[str, float]:
        own = {x: getattr(self.settings, f"{x}_learning_rate") for x in ("critic", "encoder", "ent_coef")}
        return {name: value_at(x, self.progress.remaining) for name, x in own.items() if x is not None}

    def logs(self) -> dict[str, Any]:
        if self.last_batch is None:
            return super().logs()
        figures = self.loss.statistics(self.last_batch) | {"gamma": self.discount}
        return super().logs() | in_group("train", figures)

    # Under TorchRL

    def evaluate(
        self,
        env: EnvBase,
        n_episodes: int = 3,
        *,
        adaptation_episodes: int | None = None,
        sample_latent: bool = True,
    ) -> np.ndarray:
        """Returns, ``[task, episode]``, of one trial on each task, from the prior. It acts deterministically.

        Args:
            env: an environment over a ``TaskCycle`` of the test tasks. A batched one shares them out, if each
                has its own ``start``.
            adaptation_episodes: how many of the ``n_episodes`` adapt. The belief is frozen for the rest, as
                in Meta-World's protocol. By default, all adapt.
            sample_latent: whether PEARL draws each episode's z, as in the paper, or takes the mean.
        """
        if not sample_latent and self.agent_class.adapts_within_episodes:
            raise ValueError(f"{type(self).__name__} draws no latent, so sample_latent would do nothing.")
        return self.host.evaluate(env, n_episodes, sample_latent, adaptation_episodes)
