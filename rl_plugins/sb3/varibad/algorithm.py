"""VariBAD as an SB3 off-policy algorithm."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np
import torch
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule
from stable_baselines3.common.utils import LinearSchedule
from tensordict import TensorDictBase

from rl_plugins._memory import require_memory
from rl_plugins.data import TrialReplayBuffer
from rl_plugins.learner.graph.cache import Mode
from rl_plugins.modules import GRUTrialEncoder
from rl_plugins.objectives import VariBADLoss
from rl_plugins.recipes.base.settings import COUNT, UNIT, Range
from rl_plugins.sb3.common.arguments import by_name, pass_on
from rl_plugins.sb3.common.settings import setting
from rl_plugins.sb3.common.sizes import transition_bytes
from rl_plugins.sb3.meta.algorithm import MetaAlgorithm
from rl_plugins.sb3.meta.policy import EncoderChoice
from rl_plugins.sb3.meta.tasks import Tasks
from rl_plugins.sb3.varibad.policies import CnnPolicy, MlpPolicy, MultiInputPolicy

_FALLING_RATE = LinearSchedule(2e-3, 1e-4, 1.0)
_ENCODER_PACE = 2.5
_KL_COEF = 0.1
_SHARE = Range("at least 0 and below 1", lambda x: 0 <= x < 1)
# A graph holds a copy of the GRU for each step of a trial.
_LONGEST_UNROLLED = 64


class VariBAD(MetaAlgorithm):
    """Off-policy VariBAD (Zintgraf et al. 2020): adapts to a new task step by step, in its first episode.

    Actor and critics read the mean and spread of a belief about the task, so the policy learns when to
    explore. The encoder learns by predicting other steps of a trial.

    Args:
        encoder: ``"factor"``, ``"regression"`` or the paper's ``"recurrent"``; None keeps the prior, as a
            baseline. Or a ``TrialEncoder`` class of your own.
        predicts: what differs between tasks: ``"reward"``, ``"dynamics"`` or ``"both"``.
        kl_coef: for the recurrent encoder, the weight of KL(q_t ‖ q_t-1).
        trial_episodes: how many episodes a visit to a task lasts. The belief runs through them all.
        hindsight: the share of replayed transitions that get a later belief of their trial.
        warmup_repeat: before ``learning_starts``, the chance of repeating the last random action, which
            takes the agent further than dithering does.
        tasks_per_update: how many whole trials an update replays.
        batch_size: transitions from each of those.
        buffer_size: transitions kept. The oldest trials go first.
        encoder_learning_rate: by default, 2.5 times ``learning_rate``.

    The other arguments are those of ``PEARL``.
    """

    policy_aliases = by_name(MlpPolicy, CnnPolicy, MultiInputPolicy)
    _name = "VariBAD"
    _task_loss = VariBADLoss
    _passed_to_policy = ("base", "encoder", "latent_dim", "predicts")

    policy: MlpPolicy
    replay_buffer: TrialReplayBuffer  # type: ignore[assignment]
    predicts: str = setting(fixed=True)
    trial_episodes: int = setting(COUNT)
    hindsight: float = setting(_SHARE)
    warmup_repeat: float = setting(UNIT)

    def __init__(
        self,
        policy: str | type[MlpPolicy],
        env: GymEnv | str | Sequence[Callable[[], gymnasium.Env]],
        train_tasks: Tasks = None,
        learning_rate: float | Schedule = _FALLING_RATE,
        *,
        base: str = "sac",
        encoder: EncoderChoice = "factor",
        predicts: str = "reward",
        latent_dim: int = 4,
        kl_coef: float = _KL_COEF,
        trial_episodes: int = 2,
        hindsight: float = 0.25,
        warmup_repeat: float = 0.0,
        critic_reward_key: str | None = None,
        tasks_per_update: int = 16,
        batch_size: int = 16,
        buffer_size: int = 1_000_000,
        learning_starts: int = 1000,
        train_freq: int | tuple[int, str] = 4,
        gradient_steps: int | None = None,
        gamma: float = 0.9,
        tau: float = 0.02,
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
        super().__init__(**pass_on(VariBAD, locals()), support_multi_env=True, sde_support=False)
        if _init_setup_model:
            self._setup_model()

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 100,
        tb_log_name: str | None = "VariBAD",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> "VariBAD":
        return super().learn(
            total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar
        )

    def _episode_plan(self) -> tuple[int, float, int]:
        return 0, math.inf, self.trial_episodes

    def _make_buffer(self) -> TrialReplayBuffer:
        return TrialReplayBuffer(self.buffer_size)

    def _buffer_keys(self, indices: list[int]) -> list[int]:
        return list(range(len(indices)))

    @staticmethod
    def _store(buffer: TrialReplayBuffer, key: int, steps: TensorDictBase, is_context: bool) -> None:
        buffer.go_on(key, steps)

    def _end_trial(self) -> None:
        super()._end_trial()
        self.replay_buffer.end_trials()

    def load_replay_buffer(self, path: Any, truncate_last_traj: bool = True) -> None:
        """As ``PEARL``'s. A trial under way ends, so that it does not go on from a saved one."""
        super().load_replay_buffer(path, truncate_last_traj)
        if self._trial is not None:
            self._end_trial()

    def _can_sample(self) -> bool:
        return bool(len(self.replay_buffer.lengths))

    def _sample_tasks(self, batch_size: int) -> TensorDictBase:
        return self.replay_buffer.sample(self.tasks_per_update, batch_size)

    def _random_actions(self) -> np.ndarray:
        actions, trial = super()._random_actions(), self._trial
        if self.warmup_repeat and trial is not None and not trial.is_first.all():
            repeats = (np.random.random(len(actions)) < self.warmup_repeat) & ~trial.is_first
            if trial.mask is not None:
                repeats &= trial.mask.numpy()[np.arange(len(actions)), self._chosen]
            actions[repeats] = self._chosen[repeats]
        return actions

    def _loss_coefficients(self) -> dict[str, float]:
        return super()._loss_coefficients() | {"hindsight": self.hindsight}

    def _update_learning_rate(self, optimizers: Any) -> None:
        super()._update_learning_rate(optimizers)
        for group in optimizers.param_groups:
            if group.get("name") == "encoder" and self.encoder_learning_rate is None:
                group["lr"] = _ENCODER_PACE * self.lr_schedule(self._current_progress_remaining)

    def _update_mode(self) -> Mode:
        is_long = self.replay_buffer.padded_length > _LONGEST_UNROLLED
        if self.compile and is_long and isinstance(self.policy.encoder, GRUTrialEncoder):
            warnings.warn(
                f"Updates run eagerly: the recurrent encoder's graph would be too large for trials of over "
                f"{_LONGEST_UNROLLED} steps.",
                stacklevel=2,
            )
            return False
        return self.compile

    def _check_options(self) -> dict[str, Any]:
        return super()._check_options() | {"reads_terminal": True}

    def _check_sizes(self) -> None:
        """The buffer grows with its data."""
        size = transition_bytes(self.observation_space, self.action_space)
        require_memory(
            self.tasks_per_update * self.batch_size * size, "A batch of tasks_per_update × batch_size"
        )

    def _unused_settings(self) -> dict[str, Any]:
        has_kl = getattr(self.encoder, "has_bottleneck", self.encoder not in ("factor", "regression", None))
        return super()._unused_settings() | ({} if has_kl else {"kl_coef": _KL_COEF})
