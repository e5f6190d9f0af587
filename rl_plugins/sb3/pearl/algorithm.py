"""PEARL as an SB3 off-policy algorithm."""

import math
import warnings
from collections import UserList
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule
from stable_baselines3.common.utils import FloatSchedule, LinearSchedule
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torch.distributions import Categorical
from torchrl.modules import ProbabilisticActor
from torchrl.objectives import LossModule

from rl_plugins.data import TaskReplayBuffer
from rl_plugins.learner import TargetUpdate
from rl_plugins.objectives import DiscreteSACLoss, DQNLoss, PEARLLoss, SACLoss
from rl_plugins.sb3._bridge import PlainInputs, share_memory
from rl_plugins.sb3._soft import PENALTIES, parse_ent_coef, tanh_gaussian_actor
from rl_plugins.sb3.pearl.collection import TrialCollection
from rl_plugins.sb3.pearl.evaluation import run_trials
from rl_plugins.sb3.pearl.policies import CnnPolicy, MlpPolicy, MultiInputPolicy, State
from rl_plugins.sb3.pearl.tasks import listed_tasks
from rl_plugins.sb3.pearl.trial import ENDLESS, normalize_observations

_FALLING_RATE = LinearSchedule(2e-3, 1e-4, 1.0)
_TRANSITIONS_PER_UPDATE = 4
_DISCRETE_ENTROPY_SHARE = 0.3
_EPSILON = 0.1
_KL_COEF = 1e-3
_POLICY_ARGUMENTS = ("base", "encoder", "latent_dim", "context_next_observation")


class PEARL(TrialCollection):
    """PEARL (Rakelly et al. 2019): trains on a family of tasks, and adapts to a new one in a few episodes.

    Each visit to a task is a trial of ``prior_episodes`` with z from the prior, ``posterior_episodes`` with z
    from the trial's data, and ``rl_episodes`` that are like those but are never context.

    Args:
        env: takes a task as ``reset(options={"task": task})`` and keeps it; or a list of factories.
        train_tasks: such tasks; for a list of factories, indices, by default all.
        base: ``"sac"``, which is discrete SAC for a Discrete action space, or ``"dqn"`` (double DQN).
        encoder: ``"gaussian"``, ``"deterministic"`` or ``"recurrent"``; None holds z at zero, as a baseline.
        kl_coef: λ, the weight of the KL summed over an update's tasks.
        context_size: transitions in each task's context in an update.
        context_buffer_size: recent transitions kept as each task's context.
        context_next_observation: whether the context has s', which shows a task's dynamics.
        consecutive_context: whether a context is a run of transitions, or independent draws.
        critic_reward_key: an entry of ``info`` for the critic to train on. The context keeps the reward.
        batch_size: transitions for each of an update's ``tasks_per_update`` tasks.
        buffer_size: transitions kept, in equal shares for the tasks.
        gradient_steps: updates after each ``train_freq``; by default, one for every 4 transitions.
        reward_scale: multiplies the critic's rewards.
        exploration_eps: the chance of a random action with ``base="dqn"``; by default, 0.1.
        critic_learning_rate: like those of the encoder and α, it defaults to ``learning_rate``.

    The other arguments are those of ``rl_plugins.sb3.SAC``.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": MlpPolicy,
        "CnnPolicy": CnnPolicy,
        "MultiInputPolicy": MultiInputPolicy,
    }
    _action_spaces: ClassVar[tuple[type[spaces.Space], ...]] = (spaces.Box, spaces.Discrete)

    def __init__(
        self,
        policy: str | type[MlpPolicy],
        env: GymEnv | str | Sequence[Callable[[], gymnasium.Env]],
        train_tasks: Sequence[Any] | None = None,
        learning_rate: float | Schedule = _FALLING_RATE,
        *,
        base: str = "sac",
        encoder: str | None = "gaussian",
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
        reward_scale: float = 1.0,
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
        max_grad_value: float | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        compile: bool = False,
        _init_setup_model: bool = True,
    ) -> None:
        # Not a list, which SB3 would save as JSON, turning tuples into lists.
        self.train_tasks = UserList(listed_tasks(env, train_tasks) if _init_setup_model else [])
        if misplaced := sorted(set(policy_kwargs or {}) & set(_POLICY_ARGUMENTS)):
            raise ValueError(f"Pass {misplaced} to PEARL itself, not in policy_kwargs.")
        with self._explaining_action_space():
            super().__init__(
                policy,
                env,  # type: ignore[arg-type]
                learning_rate,
                buffer_size=buffer_size,
                learning_starts=learning_starts,
                batch_size=batch_size,
                tau=tau,
                gamma=gamma,
                train_freq=train_freq,
                gradient_steps=gradient_steps,  # type: ignore[arg-type]
                policy_kwargs=policy_kwargs,
                stats_window_size=stats_window_size,
                tensorboard_log=tensorboard_log,
                verbose=verbose,
                device=device,
                support_multi_env=True,
                seed=seed,
                sde_support=False,
            )
        self._init_learning(compile, max_grad_value)
        self.max_grad_norm = max_grad_norm  # type: ignore[assignment]
        self.base, self.encoder, self.latent_dim, self.kl_coef = base, encoder, latent_dim, kl_coef
        self.context_size, self.context_buffer_size = context_size, context_buffer_size
        self.context_next_observation, self.consecutive_context = (
            context_next_observation,
            consecutive_context,
        )
        self.prior_episodes, self.posterior_episodes = prior_episodes, posterior_episodes
        self.rl_episodes, self.critic_reward_key = rl_episodes, critic_reward_key
        self.tasks_per_update, self.target_update_interval = tasks_per_update, target_update_interval
        self.reward_scale, self.ent_coef, self.target_entropy = reward_scale, ent_coef, target_entropy
        self.mean_penalty, self.log_std_penalty = mean_penalty, log_std_penalty
        self.pre_tanh_penalty, self.exploration_eps = pre_tanh_penalty, exploration_eps
        self.critic_learning_rate, self.encoder_learning_rate = critic_learning_rate, encoder_learning_rate
        self.ent_coef_learning_rate = ent_coef_learning_rate
        self.evaluation_seeds = np.random.default_rng(seed)
        self._task_queue = []
        if _init_setup_model:
            self._setup_model()

    def _setup_model(self) -> None:
        self._check_setup()
        self._check_settings()
        self._setup_lr_schedule()
        self.set_random_seed(self.seed)
        self._convert_train_freq()
        self.train_tasks = UserList(listed_tasks(None, self.train_tasks))
        n_tasks = len(self.train_tasks)
        self._task_queue = [index for index in self._task_queue if index < n_tasks]
        self.replay_buffer = TaskReplayBuffer(
            n_tasks,
            self.buffer_size // n_tasks,
            self.context_buffer_size,
            consecutive_context=self.consecutive_context,
        )
        arguments = {**self.policy_kwargs, **{name: getattr(self, name) for name in _POLICY_ARGUMENTS}}
        policy: Any = self.policy_class(
            self.observation_space, self.action_space, self.lr_schedule, **arguments
        )
        self.policy = policy.to(self.device)
        self.policy.log_alpha.data = torch.tensor(parse_ent_coef(self.ent_coef)[0], device=self.device).log()
        self._reset_learner()
        self._update_loss_settings()

    def _check_settings(self) -> None:
        is_discrete = isinstance(self.action_space, spaces.Discrete)
        if self.base not in ("sac", "dqn") or (self.base == "dqn" and not is_discrete):
            raise ValueError(f"base must be 'sac', or 'dqn' for a Discrete action space; got {self.base!r}.")
        if self.buffer_size < len(self.train_tasks):
            raise ValueError(
                f"buffer_size={self.buffer_size} leaves no room for {len(self.train_tasks)} tasks."
            )
        if not self.reward_scale > 0:
            raise ValueError(f"reward_scale must be positive, got {self.reward_scale}.")
        if self.encoder == "recurrent" and not self.consecutive_context:
            raise ValueError(
                "A recurrent encoder reads its context in order: leave consecutive_context=True."
            )
        unused: dict[str, Any] = dict.fromkeys(PENALTIES * is_discrete, 0.0)
        if self.base == "dqn" or not parse_ent_coef(self.ent_coef)[1]:
            unused.update(target_entropy="auto", ent_coef_learning_rate=None)
        unused.update({"ent_coef": "auto"} if self.base == "dqn" else {"exploration_eps": None})
        if self.encoder in ("deterministic", None):
            unused["kl_coef"] = _KL_COEF
        if given := [name for name, default in unused.items() if getattr(self, name) != default]:
            raise ValueError(
                f"{given} would do nothing with base={self.base!r}, encoder={self.encoder!r}, "
                f"ent_coef={self.ent_coef!r} and {self.action_space}."
            )

    def _build_loss(self) -> tuple[PEARLLoss, TargetUpdate]:
        inner = self._build_base_loss()
        loss = PEARLLoss(inner, self.policy.encoder, kl_coeff=self.kl_coef)
        loss.make_value_estimator(gamma=self.gamma).set_keys(reward="critic_reward")
        updater = self._target_updater(loss, self.tau, self.target_update_interval)
        critic = "value" if self.base == "dqn" else "qvalue"
        share_memory(self.policy.critic_target, getattr(inner, f"target_{critic}_network_params"))
        return loss, updater

    def _build_base_loss(self) -> LossModule:
        policy, state = self.policy, ["observation", "task_latent"]
        critic = PlainInputs(policy.critic)
        if policy.actor is None:
            return DQNLoss(TensorDictModule(critic, state, ["action_value"]), double_dqn=True)
        learned = parse_ent_coef(self.ent_coef)[1]
        settings: dict[str, Any] = {
            "num_qvalue_nets": None,
            "fixed_alpha": not learned,
            "target_entropy": self._target_entropy(),
        }
        if policy.is_discrete:
            logits = TensorDictModule(PlainInputs(policy.actor), state, ["logits"])
            actor = ProbabilisticActor(logits, ["logits"], distribution_class=Categorical)
            loss: LossModule = DiscreteSACLoss(
                actor, TensorDictModule(critic, state, ["action_value"]), **settings
            )
        else:
            loss = SACLoss(
                tanh_gaussian_actor(PlainInputs(policy.actor), state),
                TensorDictModule(critic, [*state, "action"], ["state_action_value"]),
                **settings,
                **{name: getattr(self, name) for name in PENALTIES},
            )
        loss.log_alpha = policy.log_alpha if learned else policy.log_alpha.data
        return loss

    def _update_loss_settings(self) -> None:
        super()._update_loss_settings()
        self.learner.loss.kl_coeff = self.kl_coef
        self._set_target_timetable(self.tau, self.target_update_interval)
        inner, (alpha, learned) = self.learner.loss.loss, parse_ent_coef(self.ent_coef)
        if self.base == "dqn":
            self.policy.epsilon = _EPSILON if self.exploration_eps is None else self.exploration_eps
            return
        inner.target_entropy.fill_(self._target_entropy())
        if not learned:
            inner.log_alpha.data.fill_(math.log(alpha) if alpha else -math.inf)
        for name in PENALTIES * (not self.policy.is_discrete):
            setattr(inner, name, getattr(self, name))

    def _target_entropy(self) -> float:
        n_actions = spaces.flatdim(self.action_space)
        automatic = _DISCRETE_ENTROPY_SHARE * math.log(n_actions) if self.policy.is_discrete else -n_actions
        return float(automatic if self.target_entropy == "auto" else self.target_entropy)

    def _update_learning_rate(self, optimizers: Any) -> None:
        super()._update_learning_rate(optimizers)
        for group in optimizers.param_groups:
            if (rate := getattr(self, f"{group.get('name')}_learning_rate", None)) is not None:
                group["lr"] = FloatSchedule(rate)(self._current_progress_remaining)

    def train(self, gradient_steps: int, batch_size: int) -> None:
        """Take ``gradient_steps`` updates, once some task has context."""
        if not len(self.replay_buffer.ready_tasks):
            return
        with self._updating():
            for _ in range(gradient_steps):
                self._update(self._sample(batch_size))

    def _updates_due(self, steps_before: int) -> int:
        if self.gradient_steps is None:
            return self.num_timesteps // _TRANSITIONS_PER_UPDATE - steps_before // _TRANSITIONS_PER_UPDATE
        return self.num_timesteps - steps_before if self.gradient_steps < 0 else self.gradient_steps

    def _sample(self, batch_size: int) -> TensorDictBase:
        batch = self.replay_buffer.sample(self.tasks_per_update, batch_size, self.context_size)
        reward = batch.get(("next", "critic_reward"))
        if (normalizer := self._vec_normalize_env) is not None:
            batch = normalize_observations(batch, normalizer)
            batch["context"] = normalize_observations(batch["context"], normalizer)
            if self.critic_reward_key is None:  # the statistics are those of the environment's reward
                reward = torch.as_tensor(normalizer.normalize_reward(reward.numpy()))
        batch.set(("next", "critic_reward"), self.reward_scale * reward)
        return batch if self.device.type == "cpu" else batch.to(self.device)

    def adapt(
        self,
        env: Any,
        task: Any,
        n_episodes: int = 2,
        *,
        deterministic: bool = True,
        sample_latent: bool = True,
        seed: int | None = None,
    ) -> State:
        """Play ``n_episodes`` of ``task``, starting from the prior, and return the ``state`` for ``predict``.

        The model does not change, and ``env`` keeps the task. The keywords are ``evaluate_adaptation``'s.
        """
        belief = run_trials(self, env, [task], n_episodes, deterministic, sample_latent, seed)[0][1][None]
        with torch.no_grad():
            return belief.cpu().numpy(), self.policy.draw_latent(belief, deterministic=True).cpu().numpy()

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 100,
        tb_log_name: str = "PEARL",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> "PEARL":
        with self._interruptible():
            total_timesteps, callback = self._setup_learn(
                total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
            )
            callback.on_training_start(locals(), globals())
            while self.num_timesteps < total_timesteps:
                before = self.num_timesteps
                if not self._collect(callback, log_interval):
                    break
                if self.num_timesteps > self.learning_starts:
                    self.train(self._updates_due(before), self.batch_size)
        self._flush()
        if not self._episode_num and self.num_timesteps > self.learning_starts:
            warnings.warn(f"No episode ended in {self.num_timesteps} steps. {ENDLESS}", stacklevel=2)
        callback.on_training_end()
        return self

    def _record_diagnostics(self) -> None:
        super()._record_diagnostics()
        self.logger.record("rollout/buffer_size", len(self.replay_buffer))
        self.logger.record("rollout/tasks_seen", len(self.replay_buffer.ready_tasks))

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer"], []
