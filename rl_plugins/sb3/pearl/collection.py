"""PEARL's collection: trials on the training tasks, into a buffer by task."""

import warnings
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize
from tensordict import TensorDictBase

from rl_plugins.data import TaskReplayBuffer
from rl_plugins.sb3.common.files import TASK_BUFFER, name_of, reading, replacing
from rl_plugins.sb3.common.masks import random_actions
from rl_plugins.sb3.common.off_policy import OffPolicy
from rl_plugins.sb3.common.settings import FROM_0, FROM_1, setting
from rl_plugins.sb3.pearl.policies import MlpPolicy
from rl_plugins.sb3.pearl.tasks import as_task_env, check_task_protocol, overlap
from rl_plugins.sb3.pearl.trial import ENDLESS, Trial


class TrialCollection(OffPolicy):
    """Goes through the training tasks in shuffled rounds, with a trial on each."""

    _unsaved = (*OffPolicy._unsaved, "_trial", "_trial_tasks", "_chosen")
    policy: MlpPolicy
    replay_buffer: TaskReplayBuffer
    train_tasks: Any
    prior_episodes: int = setting(FROM_1)
    posterior_episodes: int = setting(FROM_0)
    rl_episodes: int = setting(FROM_0)
    critic_reward_key: str | None = setting()
    consecutive_context: bool = setting()
    context_next_observation: bool = setting(fixed=True)
    _task_queue: list[int]
    _trial: Trial | None = None
    _trial_tasks: list[int]
    evaluation_seeds: np.random.Generator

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
        if self._normalizes_observations and unwrap_vec_normalize(wrapped) is None:
            raise ValueError("The model was trained under VecNormalize: wrap this environment in it too.")
        if self.trains_on(wrapped):
            self._end_trial()
        return wrapped

    def trains_on(self, env: VecEnv) -> bool:
        """Whether stepping ``env`` would move a training environment."""
        return self.env is not None and overlap(env, self.env)

    def _own_buffer(self) -> TaskReplayBuffer:
        self.replay_buffer.consecutive_context = self.consecutive_context
        return self.replay_buffer

    def _n_stored(self) -> int:
        return len(self.replay_buffer)

    def _prepare_buffer(self, resets: bool) -> None:
        if self.env is None:
            raise ValueError("PEARL needs an environment to learn: pass one to load() or set_env().")
        if not (self._n_updates or len(self.replay_buffer)):
            seed = int(np.random.randint(2**30))
            check_task_protocol(self._checked(self.env), self.train_tasks, seed, self.action_mask_key)
        if self._trial is not None and not resets:
            self._trial.resume()
        else:
            self._end_trial()
            self._last_obs = None
            self.env.set_options({"task": self.train_tasks[0]})  # for SB3's reset, in case one is required

    def _setup_learn(self, *args: Any, **kwargs: Any) -> Any:
        result, checked = super()._setup_learn(*args, **kwargs), self._checked_env
        if (trial := self._trial) is not None and checked is not None and trial.env.venv is self.env:
            if trial.env.has_masks == checked.has_masks:
                trial.env = checked
            else:
                self._end_trial()
        if len(self.replay_buffer) and self._masks_from_env != self._buffer_has_masks():
            raise ValueError(
                f"The replay buffer was filled {'without' if self._masks_from_env else 'with'} the "
                "environment's action_masks(), and PEARL cannot mix the two. Set use_masking as it was then, "
                "or load the model without that buffer."
            )
        return result

    def _buffer_has_masks(self) -> bool:
        store = self.replay_buffer.transitions
        first = np.flatnonzero(store.sizes)[:1]
        return store.read(first, np.zeros((1, 1), int)).get("action_mask", None) is not None

    def _end_learn(self) -> None:
        self._flush()
        if not self._episode_num and self.num_timesteps > self.learning_starts:
            warnings.warn(f"No episode ended in {self.num_timesteps} steps. {ENDLESS}", stacklevel=3)

    def _start_trial(self, env: VecEnv) -> Trial:
        self._end_trial()
        if (n_tasks := len(self.train_tasks)) != self.replay_buffer.n_tasks:
            raise ValueError(
                f"There are now {n_tasks} train_tasks, but the replay buffer is for "
                f"{self.replay_buffer.n_tasks}. Save the model, and pass the new tasks to load()."
            )
        while len(self._task_queue) < env.num_envs:
            self._task_queue += np.random.permutation(n_tasks).tolist()
        self._trial_tasks = [self._task_queue.pop(0) for _ in range(env.num_envs)]
        self._trial = Trial(
            self.policy,
            self._checked_for(env),
            [self.train_tasks[index] for index in self._trial_tasks],
            prior_episodes=self.prior_episodes,
            context_episodes=self.prior_episodes + self.posterior_episodes,
            store=self._store_steps,
            info_reward_key=self.critic_reward_key,
        )
        return self._trial

    def _check_options(self) -> dict[str, Any]:
        return super()._check_options() | {"reads_terminal": self.context_next_observation}

    def _end_trial(self) -> None:
        self._flush()
        self._trial = None

    def _flush(self) -> None:
        if self._trial is not None:
            self._trial.flush()

    def _store_steps(self, env_index: int, steps: TensorDictBase, is_context: bool) -> None:
        self.replay_buffer.extend(steps, self._trial_tasks[env_index], is_context)

    def _sample_action(
        self, learning_starts: int, action_noise: Any = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """Changes tasks first, if the trial is over."""
        trial, length = self._trial, self.prior_episodes + self.posterior_episodes + self.rl_episodes
        if trial is None or trial.env.venv is not self.env or trial.n_episodes >= length:  # type: ignore[attr-defined]
            self._is_mid_step = True
            trial = self._start_trial(self.env)  # type: ignore[arg-type]
        self._last_obs = trial.observation
        if self.num_timesteps < learning_starts:
            self._chosen = self._random_actions()
        else:
            self._chosen = self._act(trial.state, trial.is_first, trial.agent).actions  # type: ignore[arg-type]
        return self.policy.env_actions(self._chosen), self._chosen

    def _present_mask(self) -> torch.Tensor | None:
        assert self._trial is not None
        return self._trial.mask

    def _step_env(self, env: VecEnv, actions: np.ndarray) -> Any:
        """The trial keeps the step before a callback can use the environments."""
        outcome = super()._step_env(env, actions)
        assert self._trial is not None
        with self._timed("acting"):
            self._trial.record(self._chosen, *outcome)
        return outcome

    def _store_transition(
        self, replay_buffer: Any, buffer_action: Any, new_obs: Any, *_: Any, **__: Any
    ) -> None:
        self._last_obs = new_obs

    def _random_actions(self) -> np.ndarray:
        actions = random_actions(self.action_space, self.n_envs, self._present_mask())
        if self.policy.is_discrete:
            return actions.astype(np.int64)
        return self.policy.scale_action(actions).reshape(self.n_envs, -1).astype(np.float32)

    def save_replay_buffer(self, path: Any) -> None:
        """Save every task's transitions and context, as tensors."""
        buffer = self.replay_buffer
        if self._trial is not None and (unfinished := self._trial.unfinished()):
            buffer = deepcopy(buffer)  # storing them now would make the run depend on when it was saved
            for env_index, steps, is_context in unfinished:
                buffer.extend(steps, self._trial_tasks[env_index], is_context)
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
