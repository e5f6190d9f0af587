"""What SB3's PEARL and VariBAD add to their recipes: ``VecNormalize``, and adapting to a new task."""

import warnings
from typing import Any, ClassVar

import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from tensordict import TensorDictBase
from torch import nn

from rl_plugins.recipes.base.meta import MetaRecipe
from rl_plugins.recipes.parts.episode_plan import EpisodePlan
from rl_plugins.sb3.common.policy import State
from rl_plugins.sb3.common.views import NetworksView
from rl_plugins.sb3.meta.collection import TrialCollection
from rl_plugins.sb3.meta.evaluation import run_trials
from rl_plugins.sb3.meta.tasks import AS_IT_IS, Tasks
from rl_plugins.sb3.meta.trial import normalize_observations

# SB3's other arguments, such as ``action_noise``, would do nothing here.
_SB3_ARGUMENTS = {"stats_window_size", "tensorboard_log", "policy_kwargs", "verbose", "seed", "device"}


class _Networks(NetworksView):
    @property
    def encoder(self) -> nn.Module:
        """The model's attribute of this name is a setting."""
        return self.model.policy.encoder


class MetaAlgorithm(TrialCollection):
    """The base of ``PEARL`` and ``VariBAD``."""

    recipe_class: ClassVar[type[MetaRecipe]]
    _networks_view = _Networks

    ent_coef: str | float
    exploration_eps: float | None
    reward_scale: str | float
    tasks_per_update: int

    def __init__(
        self, policy: Any, env: Any, train_tasks: Tasks, _init_setup_model: bool, **given: Any
    ) -> None:
        self.train_tasks = self._given_tasks(env, train_tasks, given["seed"]) if _init_setup_model else None
        if unknown := sorted(given.keys() - self.recipe_class.Settings.rules().keys() - _SB3_ARGUMENTS):
            raise TypeError(f"{self._name} got unexpected keyword arguments: {unknown}.")
        super().__init__(policy, env, **given, support_multi_env=True, sde_support=False)
        if _init_setup_model:
            self._setup_model()

    def _setup_model(self) -> None:
        self._check_setup()
        if misplaced := sorted(set(self.policy_kwargs) & set(self._policy_arguments())):
            raise ValueError(f"Pass {misplaced} to {self._name} itself, not in policy_kwargs.")
        self._setup_tasks()
        super()._setup_model()
        self.recipe.check_networks()
        self.policy.log_alpha.data = self.recipe.first_log_alpha().to(self.device)
        self._change_exploration_eps(self.exploration_eps)

    def _policy_arguments(self) -> dict[str, Any]:
        names = ("base", *self.recipe_class.encoder_settings)
        return super()._policy_arguments() | {name: getattr(self, name) for name in names}

    def _change_exploration_eps(self, epsilon: float | None) -> None:
        """The policy can act on its own."""
        if self.policy.actor is None:
            self.policy.epsilon = self.recipe.epsilon_for(epsilon)

    def _check_sizes(self) -> None:
        self.recipe.check_batch_memory()

    def _prepare_buffer(self, resets: bool) -> None:
        self.recipe.check_settings()
        self.recipe.check_networks()
        super()._prepare_buffer(resets)

    def _setup_learn(self, total_timesteps: int, callback: Any = None, *args: Any, **kwargs: Any) -> Any:
        if _has_eval_callback(callback, set()):
            raise TypeError(
                f"EvalCallback shows {self._name} no rewards, so it would score the policy unadapted. Use "
                "rl_plugins.sb3.AdaptationCallback(eval_env, test_tasks), which also keeps the best model."
            )
        return super()._setup_learn(total_timesteps, callback, *args, **kwargs)

    def train(self, gradient_steps: int, batch_size: int) -> None:  # type: ignore[override]
        """Take ``gradient_steps`` updates, once there is something to sample."""
        if self._trial is not None and self.recipe.needs_unfinished_episodes(self._trial.n_unfinished_steps):
            self._trial.flush()
        self._update(
            gradient_steps, batch_size, None if self._vec_normalize_env is None else self._normalized
        )

    def _normalized(self, batch: TensorDictBase) -> TensorDictBase:
        normalizer: Any = self._vec_normalize_env
        batch = normalize_observations(batch, normalizer)
        batch["context"] = normalize_observations(batch["context"], normalizer)
        # The statistics are those of the environment's reward.
        if self.critic_reward_key is None and self.reward_scale != "auto":
            reward = normalizer.normalize_reward(batch["next", "critic_reward"].numpy())
            batch["next", "critic_reward"] = torch.as_tensor(reward)
        return batch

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
        start = self.policy._read_state(self.policy.agent, state, 1)[0][0]
        plan = EpisodePlan.for_evaluation(n_episodes)
        (trial,) = run_trials(self, env, tasks, plan, deterministic, sample_latent, seed, start=start)
        with torch.no_grad():
            return tuple(x.cpu().numpy() for x in self._agent().episode_state(trial.belief[None], True))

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

    def surprise(self, state: State | None) -> np.ndarray:
        """For each environment, the evidence that its task has changed. Above 1, the belief was replaced."""
        agent, n = self._agent(), 1 if state is None else len(np.atleast_2d(state[0]))
        return agent.surprise(self.policy._read_state(agent, state, n)).cpu().numpy()

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer"], []


def _has_eval_callback(value: Any, seen: set[int]) -> bool:
    """Whether ``value`` is an ``EvalCallback``, or a callback or a collection of them that holds one."""
    if isinstance(value, BaseCallback) and id(value) not in seen:
        seen.add(id(value))
        held = [x for name, x in vars(value).items() if name not in ("parent", "locals", "globals")]
        return isinstance(value, EvalCallback) or any(_has_eval_callback(x, seen) for x in held)
    members = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return any(_has_eval_callback(x, seen) for x in members if isinstance(x, BaseCallback))
