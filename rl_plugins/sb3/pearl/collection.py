"""PEARL's collection: trials on the training tasks, into a buffer by task."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import TrainFreq
from stable_baselines3.common.utils import should_collect_more_steps
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize
from tensordict import TensorDictBase

from rl_plugins.data import TaskReplayBuffer
from rl_plugins.sb3._base import LearnerAlgorithm
from rl_plugins.sb3._files import TASK_BUFFER, name_of, reading, replacing
from rl_plugins.sb3.pearl.policies import MlpPolicy
from rl_plugins.sb3.pearl.tasks import as_task_env, check_task_protocol, overlap
from rl_plugins.sb3.pearl.trial import Trial


class TrialCollection(LearnerAlgorithm, OffPolicyAlgorithm):
    """Goes through the training tasks in shuffled rounds, with a trial on each."""

    policy: MlpPolicy
    replay_buffer: TaskReplayBuffer  # type: ignore[assignment]
    train_tasks: Any
    prior_episodes: int
    posterior_episodes: int
    rl_episodes: int
    critic_reward_key: str | None
    context_next_observation: bool
    _task_queue: list[int]
    _trial: Trial | None = None
    _trial_tasks: list[int]
    _normalizes_observations = False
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

    def _setup_learn(
        self, total_timesteps: int, callback: Any = None, reset_num_timesteps: bool = True, *args: Any
    ) -> Any:
        if self.env is None:
            raise ValueError("PEARL needs an environment to learn: pass one to load() or set_env().")
        if not (self._n_updates or len(self.replay_buffer)):
            check_task_protocol(self.env, self.train_tasks, int(np.random.randint(2**30)))
        self._normalizes_observations = bool(self._vec_normalize_env and self._vec_normalize_env.norm_obs)
        if self._trial is not None and not reset_num_timesteps and self._last_obs is not None:
            self._trial.resume()
        else:
            self._end_trial()
            self._last_obs = None
            self.env.set_options({"task": self.train_tasks[0]})  # for SB3's reset, in case one is required
        return super()._setup_learn(total_timesteps, callback, reset_num_timesteps, *args)

    def _start_trial(self, env: VecEnv) -> Trial:
        self._end_trial()
        while len(self._task_queue) < env.num_envs:
            self._task_queue += np.random.permutation(len(self.train_tasks)).tolist()
        self._trial_tasks, self._task_queue = (
            self._task_queue[: env.num_envs],
            self._task_queue[env.num_envs :],
        )
        self._trial = Trial(
            self.policy,
            env,
            [self.train_tasks[index] for index in self._trial_tasks],
            prior_episodes=self.prior_episodes,
            context_episodes=self.prior_episodes + self.posterior_episodes,
            store=self._store_steps,
            info_reward_key=self.critic_reward_key,
            check=self._check_step,
        )
        return self._trial

    def _reads_terminal_observations(self) -> bool:
        return self.context_next_observation

    def _end_trial(self) -> None:
        self._flush()
        self._trial = None

    def _flush(self) -> None:
        if self._trial is not None:
            self._trial.flush()

    def _store_steps(self, env_index: int, steps: TensorDictBase, is_context: bool) -> None:
        self.replay_buffer.extend(steps, self._trial_tasks[env_index], is_context)

    def _collect(self, callback: BaseCallback, log_interval: int | None) -> bool:
        """Take ``train_freq`` steps, changing tasks after each trial. False if a callback stopped it."""
        env, train_freq = self.env, self.train_freq
        assert env is not None and isinstance(train_freq, TrainFreq)
        self.policy.set_training_mode(False)
        trial_length = self.prior_episodes + self.posterior_episodes + self.rl_episodes
        n_steps = n_episodes = 0
        callback.on_rollout_start()
        while should_collect_more_steps(train_freq, n_steps, n_episodes):
            trial = self._trial
            if trial is None or trial.env is not env or trial.n_episodes >= trial_length:
                with self._timed("env"):
                    trial = self._start_trial(env)
            with self._timed("acting"):
                if self.num_timesteps < self.learning_starts:
                    actions = self._random_actions()
                else:
                    actions = self._act(trial.observation, trial.latent)[0].cpu().numpy()
            with self._timed("env"):
                new_obs, rewards, dones, infos = trial.step(actions)
            with self._timed("acting"):
                trial.end_episodes(dones)
            self._last_obs = new_obs
            self.num_timesteps += env.num_envs
            n_steps, n_episodes = n_steps + 1, n_episodes + int(dones.sum())
            self._update_info_buffer(infos, dones)
            self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
            episodes_before, self._episode_num = self._episode_num, self._episode_num + int(dones.sum())
            callback.update_locals(locals())
            if not callback.on_step():
                return False
            if (
                log_interval is not None
                and self._episode_num // log_interval > episodes_before // log_interval
            ):
                self.dump_logs()
        callback.on_rollout_end()
        return True

    def _acting_step(self, observation: Any, *state: torch.Tensor) -> Sequence[torch.Tensor]:
        return [self.policy.act(observation, state[0], deterministic=False)]

    def _random_actions(self) -> np.ndarray:
        actions = np.array([self.action_space.sample() for _ in range(self.n_envs)])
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

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_trial": None}

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_trial", "_trial_tasks"]
