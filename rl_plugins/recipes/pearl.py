"""PEARL (Rakelly et al. 2019).

A trial is a few episodes on one task. It goes as follows:

1. Each episode draws one latent z, from the prior or from a belief that the trial's context gives, and the
   actor reads it (``PosteriorSamplingAgent``, in ``modules/agents/belief.py``). During the warm-up,
   actions are random.
2. Each episode is kept under its task and, as the plan says, as that task's context too (``store``, below).
3. For every four transitions, ``update`` (in ``base/meta.py``) samples tasks (``sample``, below).
   ``PEARLLoss`` (in ``objectives/meta/pearl.py``) trains SAC or DQN, and the encoder through the critic.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tensordict import TensorDictBase
from torch import nn

from rl_plugins.data import TaskReplayBuffer
from rl_plugins.modules import (
    BeliefEncoder,
    ContextEncoder,
    ContextFeatures,
    DeterministicContextEncoder,
    GaussianContextEncoder,
    RecurrentContextEncoder,
)
from rl_plugins.modules.agents.belief import PosteriorSamplingAgent
from rl_plugins.modules.meta.belief_encoder import as_encoder
from rl_plugins.objectives import PEARLLoss
from rl_plugins.recipes.base.meta import EncoderChoice, MetaRecipe, MetaSettings
from rl_plugins.recipes.base.run import Needs
from rl_plugins.recipes.base.settings import COUNT, FROM_0, FROM_1, setting
from rl_plugins.recipes.parts.episode_plan import EpisodePlan

_ENCODERS: dict[str | None, type[ContextEncoder]] = {
    "gaussian": GaussianContextEncoder,
    "deterministic": DeterministicContextEncoder,
    "recurrent": RecurrentContextEncoder,
    None: DeterministicContextEncoder,
}
# How many of the latest drawn tasks the buffer keeps apart.
_DRAWN_TASKS = 4096


@dataclass(kw_only=True)
class PEARLSettings(MetaSettings):
    """PEARL's settings, beside those that it shares with VariBAD.

    Attributes:
        encoder: ``"gaussian"``, ``"deterministic"`` or ``"recurrent"``; None holds z at zero, as a baseline.
            Or a class of your own, which is called with ``in_features`` and ``latent_dim``.
        kl_coef: λ, the weight of the KL summed over an update's tasks.
        prior_episodes: a trial's first episodes, with z from the prior.
        posterior_episodes: its next ones, with z from the trial's data.
        rl_episodes: its last ones, which are like those but are never context.
        context_size: transitions in each task's context in an update; by default 40, or 100 once an episode
            has lasted over 64 steps.
        context_buffer_size: recent transitions kept as each task's context.
        context_next_observation: whether the context has s', which shows a task's dynamics.
        consecutive_context: whether a context is a run of transitions, or independent draws.
        buffer_size: transitions kept, in equal shares for the tasks.
    """

    encoder: EncoderChoice = "gaussian"
    latent_dim: int = 12
    kl_coef: float = 5e-5
    prior_episodes: int = setting(1, FROM_1)
    posterior_episodes: int = setting(1, FROM_0)
    rl_episodes: int = setting(1, FROM_0)
    context_size: int | None = setting(None, COUNT)
    context_buffer_size: int = setting(800, COUNT, fixed=True)
    context_next_observation: bool = setting(True, fixed=True)
    consecutive_context: bool = True


class PEARL(MetaRecipe):
    """PEARL: adapts to a new task in a few episodes. ``env`` runs a ``TaskCycle``.

    Examples:
        >>> import gymnasium as gym
        >>> from torchrl.envs import GymWrapper
        >>> from rl_plugins.envs import TaskCycle
        >>> def points(goals):
        ...     return GymWrapper(TaskCycle(gym.make("rl_plugins/Point-v0"), goals))
        >>> recipe = PEARL(points([[1, 0], [0, 1]]), seed=0, learning_starts=20)
        >>> recipe.trainer(total_frames=28, progress_bar=False).train()
        >>> recipe.evaluate(points([[1, 1]]), n_episodes=2).shape  # [task, episode]
        (1, 2)
    """

    Settings = PEARLSettings
    settings: PEARLSettings
    agent_class = PosteriorSamplingAgent
    loss_class = PEARLLoss
    encoder_settings = ("encoder", "latent_dim", "context_next_observation")

    # The encoder

    @staticmethod
    def context_features(choices: Mapping[str, Any], features: nn.Module, n_actions: int | None) -> Any:
        """s, a, the standardized r and perhaps s' - s."""
        has_next = choices["context_next_observation"]
        return ContextFeatures(
            has_next, n_actions=n_actions, observation_encoder=features, standardize_reward=True
        )

    @staticmethod
    def make_encoder(  # type: ignore[override]
        features: ContextFeatures,
        observation_size: int,
        action_size: int,
        hidden: Sequence[int],
        activation: type[nn.Module],
        encoder: EncoderChoice,
        latent_dim: int,
        context_next_observation: bool,
    ) -> BeliefEncoder:
        width = observation_size * (1 + context_next_observation) + action_size + 1
        if callable(encoder):
            built = as_encoder(encoder(width, latent_dim), in_features=width, latent_dim=latent_dim)
            built.features = features
            return built
        if encoder not in _ENCODERS:
            raise ValueError(f"encoder must be one of {list(_ENCODERS)} or a class, got {encoder!r}.")
        built = _ENCODERS[encoder](width, latent_dim, hidden if encoder else [], activation, features)
        if encoder is None:
            for parameter in built.requires_grad_(False).network.parameters():
                parameter.zero_()
        return built

    def check_settings(self) -> None:
        super().check_settings()
        if self.settings.encoder == "recurrent" and not self.settings.consecutive_context:
            raise ValueError(
                "A recurrent encoder reads its context in order: leave consecutive_context=True."
            )

    def needs(self) -> Needs:
        return super().needs()._replace(reads_terminal=self.settings.context_next_observation)

    # Playing a trial

    def episode_plan(self) -> EpisodePlan:
        settings = self.settings
        n_context = settings.prior_episodes + settings.posterior_episodes
        return EpisodePlan(settings.prior_episodes, n_context, total=n_context + settings.rl_episodes)

    # Keeping it

    def make_buffer(self, n_tasks: int | None) -> TaskReplayBuffer:
        settings = self.settings
        if not (capacity := settings.buffer_size // (n_tasks or 1)):
            raise ValueError(f"buffer_size={settings.buffer_size} leaves no room for {n_tasks} tasks.")
        return TaskReplayBuffer(
            n_tasks or _DRAWN_TASKS,
            capacity,
            settings.context_buffer_size,
            consecutive_context=settings.consecutive_context,
        )

    def start_trials(self, envs: list[int], tasks: list[int], n_tasks: int | None) -> list[int]:
        """A drawn task takes the place of the oldest, and more go if the buffer is full."""
        buffer, places = self.replay, n_tasks or _DRAWN_TASKS
        if places != buffer.n_tasks:
            raise ValueError(
                f"There are now {n_tasks or 'drawn'} train_tasks, but the replay buffer is for "
                f"{buffer.n_tasks}. Save the model, and pass the new tasks to load()."
            )
        if n_tasks is None:
            by_age = (tasks[0] + np.arange(places)) % places
            is_over = buffer.transitions.sizes[by_age][::-1].cumsum()[::-1] > self.settings.buffer_size
            is_over[: len(tasks)] = True
            for task in by_age[is_over & (buffer.transitions.sizes[by_age] > 0)].tolist():
                buffer.clear(task)
        return [task % places for task in tasks]

    @staticmethod
    def store(buffer: TaskReplayBuffer, key: int, steps: TensorDictBase, is_context: bool) -> None:
        buffer.extend(steps, key, is_context)

    # Training on it

    def can_sample(self) -> bool:
        return bool(len(self.replay.ready_tasks))

    def rows_per_task(self) -> int:
        return super().rows_per_task() + self.derived.context_size

    def sample(self, batch_size: int) -> TensorDictBase:
        settings, buffer = self.settings, self.replay
        buffer.consecutive_context = settings.consecutive_context
        return buffer.sample(self.derived.tasks_per_update, batch_size, self.derived.context_size)

    def logs(self) -> dict[str, Any]:
        return super().logs() | {"rollout/tasks_seen": len(self.replay.ready_tasks)}
