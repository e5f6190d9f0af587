"""PEARL as an SB3 off-policy algorithm."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np
import torch
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule
from stable_baselines3.common.utils import LinearSchedule
from tensordict import TensorDictBase

from rl_plugins._memory import require_memory
from rl_plugins.data import TaskReplayBuffer
from rl_plugins.learner.graph.cache import Mode
from rl_plugins.objectives import PEARLLoss
from rl_plugins.recipes.base.settings import COUNT, FROM_0, FROM_1
from rl_plugins.sb3.common.arguments import by_name, pass_on
from rl_plugins.sb3.common.settings import setting
from rl_plugins.sb3.common.sizes import transition_bytes
from rl_plugins.sb3.meta.algorithm import MetaAlgorithm
from rl_plugins.sb3.meta.policy import EncoderChoice
from rl_plugins.sb3.meta.tasks import Tasks
from rl_plugins.sb3.pearl.policies import CnnPolicy, MlpPolicy, MultiInputPolicy

_FALLING_RATE = LinearSchedule(2e-3, 1e-4, 1.0)
_KL_COEF = 1e-3
# How many of the latest drawn tasks the buffer keeps apart.
_DRAWN_TASKS = 4096


class PEARL(MetaAlgorithm):
    """PEARL (Rakelly et al. 2019): trains on a family of tasks, and adapts to a new one in a few episodes.

    Each visit to a task is a trial of ``prior_episodes`` with z from the prior, ``posterior_episodes`` with z
    from the trial's data, and ``rl_episodes`` that are like those but are never context.

    Args:
        env: takes a task as ``reset(options={"task": task})``, ``set_task(task)`` or ``reset_task(task)``,
            and keeps it; or a list of factories.
        train_tasks: such tasks; for a list of factories, indices, by default all. Or a function that draws
            a fresh task, with no argument or from a NumPy ``Generator``.
        base: ``"sac"``, which is discrete SAC for a Discrete action space, or ``"dqn"`` (double DQN).
        encoder: ``"gaussian"``, ``"deterministic"`` or ``"recurrent"``; None holds z at zero, as a baseline.
            Or a class of your own, which is called with ``in_features`` and ``latent_dim``.
        kl_coef: λ, the weight of the KL summed over an update's tasks.
        context_size: transitions in each task's context in an update.
        context_buffer_size: recent transitions kept as each task's context.
        context_next_observation: whether the context has s', which shows a task's dynamics.
        consecutive_context: whether a context is a run of transitions, or independent draws.
        critic_reward_key: an entry of ``info`` for the critic to train on. The context keeps the reward.
        batch_size: transitions for each of an update's ``tasks_per_update`` tasks.
        buffer_size: transitions kept, in equal shares for the tasks.
        gradient_steps: updates after each ``train_freq``; by default, one for every 4 transitions.
        reward_scale: multiplies the critic's rewards. With ``"auto"``, their units do not matter: the
            critic's are divided by their root mean square, and the context's are standardized.
        exploration_eps: the chance of a random action with ``base="dqn"``; by default, 0.1.
        critic_learning_rate: like those of the encoder and α, it defaults to ``learning_rate``.

    ``action_mask_key`` and ``use_masking`` are those of ``DQN``, and the other arguments those of ``SAC``.
    """

    policy_aliases = by_name(MlpPolicy, CnnPolicy, MultiInputPolicy)
    _name = "PEARL"
    _task_loss = PEARLLoss
    _passed_to_policy = ("base", "encoder", "latent_dim", "context_next_observation")

    policy: MlpPolicy
    replay_buffer: TaskReplayBuffer  # type: ignore[assignment]
    context_buffer_size: int = setting(COUNT, fixed=True)
    context_size: int = setting(COUNT)
    context_next_observation: bool = setting(fixed=True)
    consecutive_context: bool = setting()
    prior_episodes: int = setting(FROM_1)
    posterior_episodes: int = setting(FROM_0)
    rl_episodes: int = setting(FROM_0)

    def __init__(
        self,
        policy: str | type[MlpPolicy],
        env: GymEnv | str | Sequence[Callable[[], gymnasium.Env]],
        train_tasks: Tasks = None,
        learning_rate: float | Schedule = _FALLING_RATE,
        *,
        base: str = "sac",
        encoder: EncoderChoice = "gaussian",
        latent_dim: int = 5,
        kl_coef: float = _KL_COEF,
        context_size: int = 40,
        context_buffer_size: int = 400,
        context_next_observation: bool = True,
        consecutive_context: bool = True,
        prior_episodes: int = 1,
        posterior_episodes: int = 1,
        rl_episodes: int = 1,
        critic_reward_key: str | None = None,
        tasks_per_update: int = 16,
        batch_size: int = 16,
        buffer_size: int = 1_000_000,
        learning_starts: int = 1000,
        train_freq: int | tuple[int, str] = 4,
        gradient_steps: int | None = None,
        gamma: float = 0.99,
        tau: float = 0.005,
        target_update_interval: int = 1,
        reward_scale: str | float = "auto",
        ent_coef: str | float = "auto",
        target_entropy: str | float = "auto",
        mean_penalty: float = 0.0,
        log_std_penalty: float = 0.0,
        pre_tanh_penalty: float = 0.0,
        exploration_eps: float | None = None,
        critic_learning_rate: float | Schedule | None = None,
        encoder_learning_rate: float | Schedule | None = None,
        ent_coef_learning_rate: float | Schedule | None = None,
        max_grad_norm: float | None = None,
        action_mask_key: str | None = None,
        use_masking: bool = True,
        max_grad_value: float | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        compile: Mode = False,
        _init_setup_model: bool = True,
    ) -> None:
        train_tasks = self._given_tasks(env, train_tasks, seed) if _init_setup_model else None
        super().__init__(**pass_on(PEARL, locals()), support_multi_env=True, sde_support=False)
        if _init_setup_model:
            self._setup_model()

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 100,
        tb_log_name: str | None = "PEARL",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> "PEARL":
        return super().learn(
            total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar
        )

    def _episode_plan(self) -> tuple[int, int, int]:
        n_context = self.prior_episodes + self.posterior_episodes
        return self.prior_episodes, n_context, n_context + self.rl_episodes

    def _make_buffer(self) -> TaskReplayBuffer:
        n_tasks = _DRAWN_TASKS if self._draws_tasks else len(self.train_tasks)
        capacity = self.buffer_size // (1 if self._draws_tasks else n_tasks)
        return TaskReplayBuffer(
            n_tasks, capacity, self.context_buffer_size, consecutive_context=self.consecutive_context
        )

    def _own_buffer(self) -> TaskReplayBuffer:
        self.replay_buffer.consecutive_context = self.consecutive_context
        return self.replay_buffer

    def _buffer_keys(self, indices: list[int]) -> list[int]:
        buffer = self.replay_buffer
        if (n_tasks := _DRAWN_TASKS if self._draws_tasks else len(self.train_tasks)) != buffer.n_tasks:
            raise ValueError(
                f"There are now {'drawn' if self._draws_tasks else n_tasks} train_tasks, but the replay "
                f"buffer is for {buffer.n_tasks}. Save the model, and pass the new tasks to load()."
            )
        if self._draws_tasks:  # each takes the place of the oldest, and more go if the buffer is full
            by_age = (indices[0] + np.arange(n_tasks)) % n_tasks
            is_over = buffer.transitions.sizes[by_age][::-1].cumsum()[::-1] > self.buffer_size
            is_over[: len(indices)] = True
            for task in by_age[is_over & (buffer.transitions.sizes[by_age] > 0)].tolist():
                buffer.clear(task)
        return [index % n_tasks for index in indices]

    @staticmethod
    def _store(buffer: TaskReplayBuffer, key: int, steps: TensorDictBase, is_context: bool) -> None:
        buffer.extend(steps, key, is_context)

    def _can_sample(self) -> bool:
        return bool(len(self.replay_buffer.ready_tasks))

    def _sample_tasks(self, batch_size: int) -> TensorDictBase:
        return self._own_buffer().sample(self.tasks_per_update, batch_size, self.context_size)

    def _check_options(self) -> dict[str, Any]:
        return super()._check_options() | {"reads_terminal": self.context_next_observation}

    def _check_sizes(self) -> None:
        """The buffer grows with its data."""
        rows = self.tasks_per_update * (self.batch_size + self.context_size)
        needed = rows * transition_bytes(self.observation_space, self.action_space)
        require_memory(needed, "A batch of tasks_per_update × (batch_size + context_size)")

    def _check_settings(self) -> None:
        super()._check_settings()
        if not self._draws_tasks and self.buffer_size < len(self.train_tasks):
            raise ValueError(
                f"buffer_size={self.buffer_size} leaves no room for {len(self.train_tasks)} tasks."
            )
        if self.encoder == "recurrent" and not self.consecutive_context:
            raise ValueError(
                "A recurrent encoder reads its context in order: leave consecutive_context=True."
            )

    def _unused_settings(self) -> dict[str, Any]:
        has_kl = getattr(self.encoder, "has_bottleneck", self.encoder not in ("deterministic", None))
        return super()._unused_settings() | ({} if has_kl else {"kl_coef": _KL_COEF})

    def _record_diagnostics(self) -> None:
        super()._record_diagnostics()
        self.logger.record("rollout/tasks_seen", len(self.replay_buffer.ready_tasks))
