"""Collecting trials on the training tasks."""

import warnings
from collections import UserList
from copy import deepcopy
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.vec_env import VecEnv
from tensordict import TensorDictBase

from rl_plugins.modules.agents.belief import TaskAgent
from rl_plugins.sb3.common.env.masks import random_actions
from rl_plugins.sb3.common.io.files import TASK_BUFFER, name_of, reading, replacing
from rl_plugins.sb3.common.off_policy import OffPolicy
from rl_plugins.sb3.meta.policy import TaskPolicy
from rl_plugins.sb3.meta.tasks import (
    PROBED_TASKS,
    Tasks,
    as_task_env,
    check_task_protocol,
    draw_task,
    give_tasks,
    listed_tasks,
    overlap,
)
from rl_plugins.sb3.meta.trial import ENDLESS, Trial, normalize_observations


class TrialCollection(OffPolicy):
    """Goes through the training tasks in shuffled rounds, or draws fresh ones, with a trial on each."""

    _unsaved = ("_trial", "_trial_keys", "_chosen")
    policy: TaskPolicy
    train_tasks: Any
    critic_reward_key: str | None
    _task_queue: list[int]
    _n_drawn = 0
    _trains_on_all: bool | None = None  # whether train_tasks was left to a list of factories
    _trial: Trial | None = None
    _trial_keys: list[int]
    _chosen: Any = None  # the latest actions, as the buffer holds them
    evaluation_seeds: np.random.Generator

    # Tasks

    def _given_tasks(self, env: Any, tasks: Tasks, seed: int | None) -> Any:
        self.evaluation_seeds, self._task_queue = np.random.default_rng(seed), []
        self._trains_on_all = tasks is None
        return tasks if callable(tasks) else listed_tasks(env, tasks)

    def _setup_tasks(self) -> None:
        if not self._draws_tasks:
            # Not a list, which SB3 would save as JSON, turning tuples into lists.
            self.train_tasks = UserList(listed_tasks(None, self.train_tasks))
            self._task_queue = [index for index in self._task_queue if index < len(self.train_tasks)]
        self.replay_buffer = self.recipe.make_buffer(self._n_tasks)

    @property
    def _draws_tasks(self) -> bool:
        return callable(self.train_tasks)

    @property
    def _n_tasks(self) -> int | None:
        return None if self._draws_tasks else len(self.train_tasks)

    def _some_tasks(self, n: int) -> list[Any]:
        """The training tasks, or ``n`` drawn ones."""
        return (
            [draw_task(self.train_tasks) for _ in range(n)] if self._draws_tasks else list(self.train_tasks)
        )

    def _next_tasks(self, n: int) -> tuple[list[int], list[Any]]:
        """Their indices, and the tasks."""
        if self._draws_tasks:
            self._n_drawn += n
            return list(range(self._n_drawn - n, self._n_drawn)), self._some_tasks(n)
        while len(self._task_queue) < n:
            self._task_queue += np.random.permutation(len(self.train_tasks)).tolist()
        indices = [self._task_queue.pop(0) for _ in range(n)]
        return indices, [self.train_tasks[index] for index in indices]

    @classmethod
    def load(cls, path: Any, env: Any = None, *args: Any, **kwargs: Any) -> Self:
        """As in SB3. A model that trained on all of a list of factories trains on all of a new list."""
        model = super().load(path, env, *args, **kwargs)
        if "train_tasks" in kwargs | (kwargs.get("custom_objects") or {}):
            model._trains_on_all = False
        elif model._trains_on_all and isinstance(env, list | tuple):
            model.train_tasks = range(len(env))
            model._setup_tasks()
        model._warn_of_other_factories(env)
        return model

    def set_env(self, env: Any, force_reset: bool = True) -> None:
        super().set_env(env, force_reset)
        self._warn_of_other_factories(env)

    def _warn_of_other_factories(self, env: Any) -> None:
        if (
            isinstance(env, list | tuple)
            and self._trains_on_all is not False
            and len(env) != len(self.train_tasks)
        ):
            warnings.warn(
                f"There are {len(env)} factories, but train_tasks is still {self.train_tasks}. To train on "
                f"all of them, pass train_tasks=range({len(env)}) to load().",
                stacklevel=3,
            )

    # Environments

    @classmethod
    def _wrap_env(cls, env: Any, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:  # type: ignore[override]
        return super()._wrap_env(as_task_env(env), verbose, monitor_wrapper)

    def trial_env(self, env: Any) -> VecEnv:
        """``env``, wrapped as for training. If it is the training environment, that one's trial ends."""
        wrapped = self._wrap_env(env, monitor_wrapper=False)
        if (wrapped.observation_space, wrapped.action_space) != (self.observation_space, self.action_space):
            raise ValueError(
                f"The model is for {self.observation_space} and {self.action_space}, but this environment "
                f"has {wrapped.observation_space} and {wrapped.action_space}."
            )
        self._normalize_like(wrapped)
        if self.trains_on(wrapped):
            self._end_trial()
        return wrapped

    def trains_on(self, env: VecEnv) -> bool:
        """Whether stepping ``env`` would move a training environment."""
        return self.env is not None and overlap(env, self.env)

    def _own_buffer(self) -> Any:
        return self.replay_buffer

    def _replay(self) -> Any:
        return self.replay_buffer

    def _n_stored(self) -> int:
        return len(self.replay_buffer)

    def _prepare_buffer(self, resets: bool) -> None:
        if self.env is None:
            raise ValueError(f"{self._name} needs an environment to learn: pass one to load() or set_env().")
        if not (self._n_updates or len(self.replay_buffer)):
            seed = int(np.random.randint(2**30))
            check_task_protocol(
                self._checked(self.env), self._some_tasks(PROBED_TASKS), seed, self.action_mask_key
            )
        if self._trial is not None and not resets:
            self._trial.resume()
        else:
            self._end_trial()
            self._last_obs = None
            give_tasks(self.env, self._some_tasks(1)[:1] * self.n_envs)  # SB3's reset may need one

    def _setup_learn(self, *args: Any, **kwargs: Any) -> Any:
        result, checked = super()._setup_learn(*args, **kwargs), self._checked_env
        if (trial := self._trial) is not None and checked is not None and trial.env.venv is self.env:
            if trial.env.has_masks == checked.has_masks:
                trial.env = checked
            else:
                self._end_trial()
        if self.replay_buffer.transitions.sizes.any() and self._masks_from_env != self._buffer_has_masks():
            raise ValueError(
                f"The replay buffer was filled {'without' if self._masks_from_env else 'with'} the "
                "environment's action_masks(), and cannot mix the two. Set use_masking as it was then, "
                "or load the model without that buffer."
            )
        return result

    def _buffer_has_masks(self) -> bool:
        store = self.replay_buffer.transitions
        first = np.flatnonzero(store.sizes)[:1]
        return store.read(first, np.zeros((1, 1), int)).get("action_mask", None) is not None

    def learn(
        self: Self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 100,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """As in SB3: train for ``total_timesteps``, and return the model."""
        super().learn(total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar)
        self._flush()
        if not self._episode_num and self._n_updates:
            warnings.warn(f"No episode ended in {self.num_timesteps} steps. {ENDLESS}", stacklevel=2)
        return self

    # Trials

    def _agent(self) -> TaskAgent:
        return self.recipe.agent()

    def _start_trial(self, env: VecEnv) -> Trial:
        self._end_trial()
        indices, tasks = self._next_tasks(env.num_envs)
        self._trial_keys = self.recipe.start_trials(list(range(env.num_envs)), indices, self._n_tasks)
        self._trial = Trial(
            self.policy,
            self.recipe.agent,
            self._checked_for(env),
            tasks,
            self.recipe.episode_plan(),
            store=self._store_steps,
            info_reward_key=self.critic_reward_key,
        )
        return self._trial

    def _end_trial(self) -> None:
        self._flush()
        self._trial = None
        self.recipe.end_trials()

    def _flush(self) -> None:
        if self._trial is not None:
            self._trial.flush()

    def _store_steps(self, env_index: int, steps: TensorDictBase, is_context: bool) -> None:
        normalize = partial(normalize_observations, normalizer=self._vec_normalize_env)
        self.recipe.keep(self._trial_keys[env_index], steps, is_context, normalize)

    def _sample_action(
        self, learning_starts: int, action_noise: Any = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """Changes tasks first, if the trial is over."""
        trial, length = self._trial, self.recipe.episode_plan().total
        if trial is None or trial.env.venv is not self.env or trial.n_episodes >= length:  # type: ignore[attr-defined]
            self._is_mid_step = True
            trial = self._start_trial(self.env)  # type: ignore[arg-type]
        self._last_obs = trial.observation
        if self._is_warming_up(learning_starts):
            mask = None if trial.mask is None else trial.mask.numpy()
            self._chosen = self.recipe.warm_up_actions(
                self._random_actions(), self._chosen, trial.is_first, mask
            )
        else:
            self._chosen = self._act(trial.state, trial.is_first, trial.agent).actions  # type: ignore[arg-type]
        return self.policy.env_actions(self._chosen), self._chosen

    def _present_mask(self) -> torch.Tensor | None:
        assert self._trial is not None
        return self._trial.mask

    def _step_env(self, env: VecEnv, actions: np.ndarray) -> Any:
        """``Trial.record`` moves the belief, which is ``trial.state``, and keeps the step.

        That comes before any callback, which could use the environments.
        """
        outcome = super()._step_env(env, actions)
        assert self._trial is not None
        with self._timed("acting"):
            self._trial.record(self._chosen, *outcome)
        for i in np.flatnonzero(outcome[2]).tolist():  # SB3 logs the rate of its own key
            if not np.isnan(success := self._trial.successes[i][-1]):
                outcome[3][i].setdefault("is_success", bool(success))
        return outcome

    def _store_transition(
        self, replay_buffer: Any, buffer_action: Any, new_obs: Any, *_: Any, **__: Any
    ) -> None:
        """Stores nothing: the trial has the step, and gives it to the recipe's ``keep`` later."""
        self._last_obs = new_obs

    def _random_actions(self) -> np.ndarray:
        actions = random_actions(self.action_space, self.n_envs, self._present_mask())
        if self.policy.is_discrete:
            return actions.astype(np.int64)
        return self.policy.scale_action(actions).reshape(self.n_envs, -1).astype(np.float32)

    def save_replay_buffer(self, path: Any) -> None:
        """Save everything that the buffer holds, as tensors."""
        buffer = self.replay_buffer
        if self._trial is not None and (unfinished := self._trial.unfinished()):
            buffer = deepcopy(buffer)  # storing them now would make the run depend on when it was saved
            for env_index, steps, is_context in unfinished:
                self.recipe.store(buffer, self._trial_keys[env_index], steps, is_context)
        with replacing(path, "pkl") as file:
            torch.save(buffer.state_dict(), file)

    def load_replay_buffer(self, path: Any, truncate_last_traj: bool = True) -> None:
        """Load a buffer that was saved with the same ``train_tasks``. If it does not fit, nothing changes.

        ``truncate_last_traj`` is SB3's, which RL Zoo passes. As there, it concerns ``HerReplayBuffer`` alone.
        """
        with reading(path, "pkl", TASK_BUFFER) as file:
            state = torch.load(file, weights_only=True)
        if not isinstance(state, dict) or "format_version" not in state:
            raise ValueError(f"{name_of(file)} holds tensors, but is not {TASK_BUFFER}.")
        self._flush()
        self.replay_buffer.load_state_dict(state)
