"""Training SAC or DQN on a family of tasks, and adapting to a new one."""

import math
import warnings
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, EvalCallback
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import FloatSchedule
from tensordict import TensorDictBase
from torch import nn
from torch.distributions import Categorical
from torchrl.modules import MaskedCategorical, ProbabilisticActor
from torchrl.objectives import LossModule

from rl_plugins.objectives import DiscreteSACLoss, DQNLoss, SACLoss
from rl_plugins.objectives._networks import LiveNetwork
from rl_plugins.objectives._task import TaskLoss
from rl_plugins.recipes.base.settings import COUNT, FINITE_OR_TEXT, SCALE, UNIT, WEIGHT, Range
from rl_plugins.recipes.sac import PENALTIES, parse_ent_coef, tanh_gaussian_actor
from rl_plugins.sb3.common.masks import batch_key
from rl_plugins.sb3.common.policy import State
from rl_plugins.sb3.common.settings import setting
from rl_plugins.sb3.meta.collection import TrialCollection
from rl_plugins.sb3.meta.evaluation import run_trials
from rl_plugins.sb3.meta.policy import EncoderChoice
from rl_plugins.sb3.meta.tasks import AS_IT_IS
from rl_plugins.sb3.meta.trial import normalize_observations

_TRANSITIONS_PER_UPDATE = 4
_DISCRETE_ENTROPY_SHARE = 0.3
_EPSILON = 0.1
_AUTO_OR_SCALE = Range("'auto', or finite and positive", lambda x: x == "auto" or SCALE.holds(x))


class MetaAlgorithm(TrialCollection):
    """A subclass says which buffer keeps the trials, and which loss trains the encoder."""

    _action_spaces = (spaces.Box, spaces.Discrete)
    _task_loss: ClassVar[Any]
    _passed_to_policy: ClassVar[tuple[str, ...]]

    base: str = setting(fixed=True)
    encoder: EncoderChoice = setting(fixed=True)
    latent_dim: int = setting(COUNT, fixed=True)
    buffer_size = setting(COUNT, fixed=True)
    tasks_per_update: int = setting(COUNT)
    kl_coef: float = setting(WEIGHT)
    reward_scale: str | float = setting(_AUTO_OR_SCALE)
    ent_coef: str | float = setting(FINITE_OR_TEXT)
    target_entropy: str | float = setting(FINITE_OR_TEXT)
    mean_penalty: float = setting(WEIGHT)
    log_std_penalty: float = setting(WEIGHT)
    pre_tanh_penalty: float = setting(WEIGHT)
    exploration_eps: float | None = setting(UNIT, on_change="_set_epsilon")
    critic_learning_rate: float | Schedule | None = setting(WEIGHT)
    encoder_learning_rate: float | Schedule | None = setting(WEIGHT)
    ent_coef_learning_rate: float | Schedule | None = setting(WEIGHT)

    def _sample_tasks(self, batch_size: int) -> TensorDictBase:
        """A batch from the buffer, as it was stored."""
        raise NotImplementedError

    def _setup_model(self) -> None:
        self._check_setup()
        if misplaced := sorted(set(self.policy_kwargs) & set(self._passed_to_policy)):
            raise ValueError(f"Pass {misplaced} to {self._name} itself, not in policy_kwargs.")
        self._check_settings()
        self._setup_tasks()
        super()._setup_model()
        self.policy.log_alpha.data = torch.tensor(parse_ent_coef(self.ent_coef)[0], device=self.device).log()
        self._set_epsilon(self.exploration_eps)

    def _policy_arguments(self) -> dict[str, Any]:
        return super()._policy_arguments() | {name: getattr(self, name) for name in self._passed_to_policy}

    def _set_epsilon(self, epsilon: float | None) -> None:
        if self.base == "dqn":
            self.policy.epsilon = _EPSILON if epsilon is None else epsilon

    def _prepare_buffer(self, resets: bool) -> None:
        self._check_settings()
        super()._prepare_buffer(resets)

    def _check_settings(self) -> None:
        is_discrete = isinstance(self.action_space, spaces.Discrete)
        if self.base not in ("sac", "dqn") or (self.base == "dqn" and not is_discrete):
            raise ValueError(f"base must be 'sac', or 'dqn' for a Discrete action space; got {self.base!r}.")
        if given := [
            name for name, default in self._unused_settings().items() if getattr(self, name) != default
        ]:
            raise ValueError(
                f"{given} would do nothing with base={self.base!r}, encoder={self.encoder!r}, "
                f"ent_coef={self.ent_coef!r} and {self.action_space}."
            )

    def _unused_settings(self) -> dict[str, Any]:
        """Those that the others leave with nothing to do, and their defaults."""
        unused: dict[str, Any] = dict.fromkeys(
            PENALTIES * isinstance(self.action_space, spaces.Discrete), 0.0
        )
        if self.base == "dqn" or not parse_ent_coef(self.ent_coef)[1]:
            unused.update(target_entropy="auto", ent_coef_learning_rate=None)
        return unused | ({"ent_coef": "auto"} if self.base == "dqn" else {"exploration_eps": None})

    def _init_callback(self, callback: Any, progress_bar: bool = False) -> BaseCallback:
        callback = super()._init_callback(callback, progress_bar)
        if _has_eval_callback(callback):
            warnings.warn(
                f"EvalCallback shows {self._name} no rewards, so it scores the policy unadapted, on "
                "whichever task its environment has. Use AdaptationCallback.",
                stacklevel=2,
            )
        return callback

    def _loss_parts(self) -> dict[str, Any]:
        names = ("encoder", "actor", "critic", "critic_target", "is_discrete")
        log_alpha = self.policy.log_alpha if parse_ent_coef(self.ent_coef)[1] else None
        masks = {"mask_key": self.action_mask_key, "stores_masks": self._masks_from_env}
        entropy = {"log_alpha": log_alpha, "is_automatic": self.target_entropy == "auto"}
        scale = {"moments": self.policy.reward_moments if self.reward_scale == "auto" else None}
        return {name: getattr(self.policy, name) for name in names} | entropy | masks | scale

    @classmethod
    def _build_loss(  # type: ignore[override]
        cls, encoder: Any, mask_key: Any, stores_masks: bool, moments: Any, **parts: Any
    ) -> TaskLoss:
        base = _base_loss(**parts, mask_key=batch_key(mask_key, stores_masks))
        loss = cls._task_loss(base, encoder, normalize_rewards=False)
        loss.set_keys(reward="critic_reward")
        if moments is not None:
            loss.reward_moments = moments
        if hasattr(encoder.features, "reward_moments"):
            encoder.features.reward_moments.is_frozen = moments is None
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
        """Take ``gradient_steps`` updates, once there is something to sample."""
        if not self._can_sample():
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
        batch = self._sample_tasks(batch_size)
        reward = batch.get(("next", "critic_reward"))
        if (normalizer := self._vec_normalize_env) is not None:
            batch = normalize_observations(batch, normalizer)
            batch["context"] = normalize_observations(batch["context"], normalizer)
            # The statistics are those of the environment's reward.
            if self.critic_reward_key is None and self.reward_scale != "auto":
                reward = torch.as_tensor(normalizer.normalize_reward(reward.numpy()))
        batch.set(
            ("next", "critic_reward"), reward if self.reward_scale == "auto" else self.reward_scale * reward
        )
        return batch if self.device.type == "cpu" else batch.to(self.device)

    def adapt(
        self,
        env: Any,
        task: Any = None,
        n_episodes: int = 2,
        *,
        state: State | None = None,
        deterministic: bool = True,
        sample_latent: bool = True,
        seed: int | None = None,
    ) -> State:
        """Play ``n_episodes`` of ``task``, and return the ``state`` for ``predict``.

        With no ``task``, ``env`` is played as it is. It starts from the prior, or goes on from a ``state`` of
        one environment. The model does not change, and ``env`` keeps the task. The other keywords are
        ``evaluate_adaptation``'s.
        """
        tasks = [AS_IT_IS if task is None else task]
        start = None if state is None else self.policy._read_state(self.policy.agent, state, 1)[0][0]
        (trial,) = run_trials(self, env, tasks, n_episodes, deterministic, sample_latent, seed, start=start)
        with torch.no_grad():
            return tuple(part.cpu().numpy() for part in self.policy.episode_state(trial.belief[None], True))

    def observe(
        self, state: State | None, observation: Any, action: Any, reward: Any, next_observation: Any
    ) -> State | None:
        """Add a transition to the belief, and get the ``state`` for the next ``predict``.

        Observations and actions are as in ``predict``, single or batched. Rewards are as the environment paid
        them, before any ``VecNormalize``.
        """
        if (normalizer := self._vec_normalize_env) is not None and np.size(paid := normalizer.old_reward):
            scaled = normalizer.normalize_reward(paid)
            if np.array_equal(reward, scaled) and not np.allclose(paid, scaled):
                warnings.warn(
                    "These rewards are VecNormalize's. Give observe() env.get_original_reward().",
                    stacklevel=2,
                )
        return super().observe(state, observation, action, reward, next_observation)

    def _record_diagnostics(self) -> None:
        super()._record_diagnostics()
        if self._last_batch is not None:
            self._record("train", self.learner.loss.statistics(self._last_batch))

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer"], []


def _has_eval_callback(callback: Any) -> bool:
    children = (
        callback.callbacks if isinstance(callback, CallbackList) else [getattr(callback, "callback", None)]
    )
    return isinstance(callback, EvalCallback) or any(_has_eval_callback(x) for x in children if x is not None)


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
