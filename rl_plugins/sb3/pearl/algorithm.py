"""PEARL as an SB3 off-policy algorithm."""

import math
from collections import UserList
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule
from stable_baselines3.common.utils import FloatSchedule, LinearSchedule
from tensordict import TensorDictBase
from torch import nn
from torch.distributions import Categorical
from torchrl.modules import MaskedCategorical, ProbabilisticActor
from torchrl.objectives import LossModule

from rl_plugins._memory import require_memory
from rl_plugins.data import TaskReplayBuffer
from rl_plugins.learner.graph.cache import Mode
from rl_plugins.objectives import DiscreteSACLoss, DQNLoss, PEARLLoss, SACLoss
from rl_plugins.objectives._networks import LiveNetwork
from rl_plugins.sb3.common.arguments import by_name, pass_on
from rl_plugins.sb3.common.masks import batch_key
from rl_plugins.sb3.common.policy import State
from rl_plugins.sb3.common.settings import COUNT, FINITE_OR_TEXT, SCALE, UNIT, WEIGHT, setting
from rl_plugins.sb3.common.sizes import transition_bytes
from rl_plugins.sb3.common.soft import PENALTIES, parse_ent_coef, tanh_gaussian_actor
from rl_plugins.sb3.pearl.collection import TrialCollection
from rl_plugins.sb3.pearl.evaluation import run_trials
from rl_plugins.sb3.pearl.policies import CnnPolicy, MlpPolicy, MultiInputPolicy
from rl_plugins.sb3.pearl.tasks import listed_tasks
from rl_plugins.sb3.pearl.trial import normalize_observations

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

    ``action_mask_key`` and ``use_masking`` are those of ``DQN``, and the other arguments those of ``SAC``.
    """

    policy_aliases = by_name(MlpPolicy, CnnPolicy, MultiInputPolicy)
    _name = "PEARL"
    _action_spaces = (spaces.Box, spaces.Discrete)

    base: str = setting(fixed=True)
    encoder: str | None = setting(fixed=True)
    latent_dim: int = setting(COUNT, fixed=True)
    buffer_size = setting(COUNT, fixed=True)
    context_buffer_size: int = setting(COUNT, fixed=True)
    context_size: int = setting(COUNT)
    tasks_per_update: int = setting(COUNT)
    kl_coef: float = setting(WEIGHT)
    reward_scale: float = setting(SCALE)
    ent_coef: str | float = setting(FINITE_OR_TEXT)
    target_entropy: str | float = setting(FINITE_OR_TEXT)
    mean_penalty: float = setting(WEIGHT)
    log_std_penalty: float = setting(WEIGHT)
    pre_tanh_penalty: float = setting(WEIGHT)
    exploration_eps: float | None = setting(UNIT, on_change="_set_epsilon")
    critic_learning_rate: float | Schedule | None = setting(WEIGHT)
    encoder_learning_rate: float | Schedule | None = setting(WEIGHT)
    ent_coef_learning_rate: float | Schedule | None = setting(WEIGHT)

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
        # Not a list, which SB3 would save as JSON, turning tuples into lists.
        train_tasks = UserList(listed_tasks(env, train_tasks) if _init_setup_model else [])
        if misplaced := sorted(set(policy_kwargs or {}) & set(_POLICY_ARGUMENTS)):
            raise ValueError(f"Pass {misplaced} to PEARL itself, not in policy_kwargs.")
        self.evaluation_seeds = np.random.default_rng(seed)
        self._task_queue = []
        super().__init__(**pass_on(PEARL, locals()), support_multi_env=True, sde_support=False)
        if _init_setup_model:
            self._setup_model()

    def _setup_model(self) -> None:
        self._check_setup()
        self._check_settings()
        self.train_tasks = UserList(listed_tasks(None, self.train_tasks))
        n_tasks = len(self.train_tasks)
        self._task_queue = [index for index in self._task_queue if index < n_tasks]
        self.replay_buffer = TaskReplayBuffer(
            n_tasks,
            self.buffer_size // n_tasks,
            self.context_buffer_size,
            consecutive_context=self.consecutive_context,
        )
        super()._setup_model()
        self.policy.log_alpha.data = torch.tensor(parse_ent_coef(self.ent_coef)[0], device=self.device).log()
        self._set_epsilon(self.exploration_eps)

    def _policy_arguments(self) -> dict[str, Any]:
        return super()._policy_arguments() | {name: getattr(self, name) for name in _POLICY_ARGUMENTS}

    def _set_epsilon(self, epsilon: float | None) -> None:
        if self.base == "dqn":
            self.policy.epsilon = _EPSILON if epsilon is None else epsilon

    def _check_sizes(self) -> None:
        """The buffer grows with its data."""
        rows = self.tasks_per_update * (self.batch_size + self.context_size)
        needed = rows * transition_bytes(self.observation_space, self.action_space)
        require_memory(needed, "A batch of tasks_per_update × (batch_size + context_size)")

    def _prepare_buffer(self, resets: bool) -> None:
        self._check_settings()
        super()._prepare_buffer(resets)

    def _check_settings(self) -> None:
        is_discrete = isinstance(self.action_space, spaces.Discrete)
        if self.base not in ("sac", "dqn") or (self.base == "dqn" and not is_discrete):
            raise ValueError(f"base must be 'sac', or 'dqn' for a Discrete action space; got {self.base!r}.")
        if self.buffer_size < len(self.train_tasks):
            raise ValueError(
                f"buffer_size={self.buffer_size} leaves no room for {len(self.train_tasks)} tasks."
            )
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

    def _loss_parts(self) -> dict[str, Any]:
        names = ("encoder", "actor", "critic", "critic_target", "is_discrete")
        log_alpha = self.policy.log_alpha if parse_ent_coef(self.ent_coef)[1] else None
        masks = {"mask_key": self.action_mask_key, "stores_masks": self._masks_from_env}
        entropy = {"log_alpha": log_alpha, "is_automatic": self.target_entropy == "auto"}
        return {name: getattr(self.policy, name) for name in names} | entropy | masks

    @staticmethod
    def _build_loss(encoder: Any, mask_key: Any, stores_masks: bool, **parts: Any) -> PEARLLoss:  # type: ignore[override]
        loss = PEARLLoss(_base_loss(**parts, mask_key=batch_key(mask_key, stores_masks)), encoder)
        loss.set_keys(reward="critic_reward")
        return loss

    def _loss_coefficients(self) -> dict[str, float]:
        own, (alpha, learned) = {"kl_coeff": self.kl_coef}, parse_ent_coef(self.ent_coef)
        if self.base == "sac":
            own["loss.target_entropy"] = self._target_entropy()
            own |= {f"loss.{name}": getattr(self, name) for name in PENALTIES * (not self.policy.is_discrete)}
            if not learned:
                own["loss.log_alpha"] = math.log(alpha) if alpha else -math.inf
        return super()._loss_coefficients() | own

    def _target_timetable(self) -> tuple[float, int]:
        return self.tau, self.target_update_interval

    def _target_entropy(self) -> float:
        n_actions = spaces.flatdim(self.action_space)
        automatic = _DISCRETE_ENTROPY_SHARE * math.log(n_actions) if self.policy.is_discrete else -n_actions
        return float(automatic if self.target_entropy == "auto" else self.target_entropy)

    def _update_learning_rate(self, optimizers: Any) -> None:
        super()._update_learning_rate(optimizers)
        for group in optimizers.param_groups:
            if (rate := getattr(self, f"{group.get('name')}_learning_rate", None)) is not None:
                group["lr"] = FloatSchedule(rate)(self._current_progress_remaining)

    def train(self, gradient_steps: int, batch_size: int) -> None:  # type: ignore[override]
        """Take ``gradient_steps`` updates, once some task has context."""
        if not len(self.replay_buffer.ready_tasks):
            return
        with self._updating():
            for _ in range(gradient_steps):
                self._update(self._sample(batch_size))

    def _updates_due(self, new_steps: int) -> int:
        if self.gradient_steps is not None:
            return super()._updates_due(new_steps)
        before = self.num_timesteps - new_steps
        return self.num_timesteps // _TRANSITIONS_PER_UPDATE - before // _TRANSITIONS_PER_UPDATE

    def _sample(self, batch_size: int) -> TensorDictBase:
        batch = self._own_buffer().sample(self.tasks_per_update, batch_size, self.context_size)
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
        tb_log_name: str | None = "PEARL",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> "PEARL":
        return super().learn(
            total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar
        )

    def _record_diagnostics(self) -> None:
        super()._record_diagnostics()
        self.logger.record("rollout/tasks_seen", len(self.replay_buffer.ready_tasks))
        if self._last_batch is not None:
            self._record("train", self.learner.loss.statistics(self._last_batch))

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer"], []


def _base_loss(
    actor: nn.Module | None,
    critic: nn.Module,
    critic_target: nn.Module,
    is_discrete: bool,
    log_alpha: Any,
    mask_key: Any,
    is_automatic: bool,
) -> LossModule:
    state = ["observation", "task_latent"]
    values = LiveNetwork(critic, state, ["action_value"], critic_target)
    if actor is None:
        return DQNLoss(values, double_dqn=True, action_mask_key=mask_key)
    settings: Any = {"num_qvalue_nets": None, "fixed_alpha": log_alpha is None, "target_entropy": 0.0}
    if is_discrete:
        keys = {"logits": "logits"} | ({} if mask_key is None else {"mask": mask_key})
        kind = Categorical if mask_key is None else MaskedCategorical
        policy = ProbabilisticActor(LiveNetwork(actor, state, ["logits"]), keys, distribution_class=kind)
        if is_automatic:  # under a mask, the target then follows the number of valid actions
            settings.update(target_entropy="auto", num_actions=2)
        loss: LossModule = DiscreteSACLoss(policy, values, **settings)
    else:
        values = LiveNetwork(critic, [*state, "action"], ["state_action_value"], critic_target)
        loss = SACLoss(tanh_gaussian_actor(actor, state), values, **settings)
    if log_alpha is not None:
        loss.log_alpha = log_alpha
    return loss
