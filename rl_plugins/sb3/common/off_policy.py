"""The off-policy loop: SB3's, with an agent's state and columns, timings, and no false transitions."""

import time
from typing import Any, ClassVar, Self

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.save_util import save_to_pkl
from stable_baselines3.common.type_aliases import MaybeCallback, RolloutReturn, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.utils import should_collect_more_steps
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.her import HerReplayBuffer

from rl_plugins._util.devices import read_scalars
from rl_plugins._util.formats import FORMAT_VERSION
from rl_plugins._util.library_code import are_library_code
from rl_plugins._util.spaces import mask_size
from rl_plugins.data.transitions import NEXT_MASK
from rl_plugins.learner import UpdateResult
from rl_plugins.learner.gradients import prefer_fast_steps
from rl_plugins.recipes.offline.checking import require_observed_rewards
from rl_plugins.sb3.common.algorithm import Algorithm
from rl_plugins.sb3.common.buffers import replay
from rl_plugins.sb3.common.buffers.replay_buffers import IndexedReplayBuffer
from rl_plugins.sb3.common.buffers.sizes import check_replay_sizes
from rl_plugins.sb3.common.constraints import ConstrainedStep
from rl_plugins.sb3.common.env.normalization import original_observation, original_reward, with_finals
from rl_plugins.sb3.common.env.serving import Served
from rl_plugins.sb3.common.io import drop_in, files
from rl_plugins.sb3.common.policy import State


class OffPolicy(Algorithm, OffPolicyAlgorithm):
    """Collects with the recipe's agent into a replay buffer, from which the recipe samples."""

    _rescales_actions = _stores_originals = True
    _unsaved: ClassVar[tuple[str, ...]] = ("_adopted", "_last_columns")

    replay_buffer: Any
    train_freq: Any  # SB3 turns it into a TrainFreq
    _n_calls = 0
    _adopted: tuple[Any, ...] = ()
    _last_columns: Any = None

    def _check_sizes(self) -> None:
        check_replay_sizes(self)

    # The buffer

    def _setup_model(self) -> None:
        self._check_setup()
        self._check_sizes()
        own = vars(self)
        given = {name: own[name] for name in ("n_steps", "replay_buffer_class", "policy_kwargs")}
        # Our buffer takes over SB3's arrays and gives the n-step returns, for Dict observations too.
        own.update(n_steps=1, policy_kwargs={**self.policy_kwargs, **self._policy_arguments()})
        try:
            super()._setup_model()
        finally:
            own.update(given)
        prefer_fast_steps(self.recipe.networks.optimizer)
        self._own_buffer()

    def _own_buffer(self) -> Any:
        """The replay buffer, adopted again if it or the settings were changed on the live model."""
        recipe = self.recipe
        wanted = (recipe.sampling(), recipe.column_settings(), self._expects_masks)
        if self._adopted != (self.replay_buffer, wanted):
            self._adopt_buffer(self.replay_buffer)
            self._adopted = (self.replay_buffer, wanted)
        return self.replay_buffer

    def _adopt_buffer(self, buffer: Any) -> None:
        """Make a new or loaded buffer this model's. It may come from SB3, or from other settings."""
        recipe = self.recipe
        buffer = replay.adopted(self, buffer, recipe.sampling(), needs_columns=bool(recipe.column_settings()))
        if self._expects_masks:
            replay.keep_action_masks(buffer, mask_size(self.action_space))
        if isinstance(buffer, IndexedReplayBuffer):
            buffer.normalizer = self._vec_normalize_env
            recipe.declare_columns(buffer)
        self.replay_buffer = buffer

    def _replay(self) -> Any:
        if not isinstance(buffer := self._own_buffer(), IndexedReplayBuffer):
            return replay.OwnBuffer(buffer, self)
        buffer.normalizer = self._vec_normalize_env
        return buffer

    @property
    def _stores_masks(self) -> bool:
        return self._expects_masks and "next_action_masks" in getattr(self.replay_buffer, "columns", ())

    def save_replay_buffer(self, path: Any) -> None:
        """As in SB3. If this fails or is cut short, a file that was at ``path`` is still whole."""
        vars(self.replay_buffer)["format_version"] = FORMAT_VERSION
        with files.replacing(path, "pkl") as file:
            save_to_pkl(file, drop_in.buffer_for_saving(self.replay_buffer), self.verbose)

    def load_replay_buffer(self, path: Any, truncate_last_traj: bool = True) -> None:
        """Load a buffer saved by this package or by SB3. If it does not fit, the current one is kept."""
        with files.reading(path, "pkl", files.BUFFER) as file:
            loaded = files.read_replay_buffer(file)
        replay.check_fits(self, loaded, file)
        loaded.device = self.device
        if isinstance(loaded, HerReplayBuffer):
            if self.env is None:
                raise ValueError("A HerReplayBuffer needs the environment: pass env to load().")
            loaded.set_env(self.env)
            if truncate_last_traj:
                loaded.truncate_last_trajectory()
        self._adopt_buffer(loaded)
        now = self._last_obs if self._vec_normalize_env is None else self._last_original_obs
        if not replay.ends_at(loaded, now, self.n_envs):
            self._last_obs = None  # the next learn() resets the environments, and joins nothing to this data

    def _check_stored_rewards(self) -> None:
        """Another model may have filled the buffer, with rewards that this one cannot fill in."""
        if isinstance(buffer := self._own_buffer(), IndexedReplayBuffer):
            observed = buffer.reward_observed[: buffer.size()]
            require_observed_rewards(observed, self.recipe.needs(), type(self).__name__, "replay buffer")

    def _prepare_buffer(self, resets: bool) -> None:
        """At the start of ``learn``. ``resets`` says whether the environments are about to be reset."""
        buffer = self._own_buffer()
        if buffer.n_envs != self.n_envs:
            raise ValueError(
                f"The replay buffer is for {buffer.n_envs} environments, but there are {self.n_envs}."
            )
        if self.n_envs > 1 and getattr(self.train_freq, "unit", None) is TrainFrequencyUnit.EPISODE:
            raise AssertionError("You must use only one env when doing episodic training.")
        self._check_stored_rewards()
        if resets:
            replay.cut_trajectories(buffer)
            self.recipe.on_reset()

    # Collecting

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """As in SB3: train for ``total_timesteps``, and return the model."""
        with self._interruptible():
            total_timesteps, callback = self._setup_learn(
                total_timesteps, callback, reset_num_timesteps, tb_log_name or self._name, progress_bar
            )
            callback.on_training_start(locals(), globals())
            while self.num_timesteps < total_timesteps:
                rollout = self.collect_rollouts(
                    self.env,  # type: ignore[arg-type]
                    callback=callback,
                    train_freq=self.train_freq,
                    replay_buffer=self._own_buffer(),
                    action_noise=self.action_noise,
                    learning_starts=self.learning_starts,
                    log_interval=log_interval,
                )
                if not rollout.continue_training:
                    break
                if (gradient_steps := self.recipe.updates_due(rollout.episode_timesteps)) > 0:
                    self.train(batch_size=self.batch_size, gradient_steps=gradient_steps)
            self.recipe.on_training_end()
            callback.on_training_end()
        return self

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: Any = None,
        reset_num_timesteps: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        self._prepare_buffer(reset_num_timesteps or self._last_obs is None)
        return super()._setup_learn(total_timesteps, callback, reset_num_timesteps, *args, **kwargs)

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        train_freq: TrainFreq | None = None,
        replay_buffer: ReplayBuffer | None = None,
        action_noise: Any = None,
        learning_starts: int = 0,
        log_interval: int | None = None,
    ) -> RolloutReturn:
        """As in SB3, with its local names, but the step on which a callback stops training is kept.

        ``train_freq`` and ``replay_buffer`` are the model's by default.
        """
        train_freq = self.train_freq if train_freq is None else train_freq
        replay_buffer = self._own_buffer() if replay_buffer is None else replay_buffer
        self.policy.set_training_mode(False)
        num_collected_steps = num_collected_episodes = 0
        if self.use_sde:
            self.actor.reset_noise(env.num_envs)  # type: ignore[operator]
        callback.on_rollout_start()
        continue_training, has_user_hooks = True, self._start_acting(callback)
        while continue_training and should_collect_more_steps(
            train_freq, num_collected_steps, num_collected_episodes
        ):
            start = time.perf_counter()
            if self.use_sde and self.sde_sample_freq > 0 and num_collected_steps % self.sde_sample_freq == 0:
                self.actor.reset_noise(env.num_envs)  # type: ignore[operator]
            previous_state = self._last_state
            actions, buffer_actions = self._sample_action(learning_starts, action_noise, env.num_envs)
            if constrained := self._constraints and ConstrainedStep(self, actions, previous_state):
                actions, buffer_actions = constrained.actions, constrained.to_replay(buffer_actions)
            self._seconds["acting"] += time.perf_counter() - start
            new_obs, rewards, dones, infos = self._step_env(env, actions)
            if constrained:
                constrained.finish(new_obs, rewards, dones, infos)
            self._last_state = self._observed(self._last_state, actions, new_obs, rewards, infos)
            self.num_timesteps += env.num_envs
            num_collected_steps += 1
            if has_user_hooks:
                callback.update_locals(locals())
            continue_training = bool(callback.on_step())
            self._update_info_buffer(infos, dones)
            self._store_transition(replay_buffer, buffer_actions, new_obs, rewards, dones, infos)
            self._last_episode_starts, self._is_mid_step = dones, False
            self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
            self._on_step()
            for idx in dones.nonzero()[0].tolist():
                num_collected_episodes += 1
                self._episode_num += 1
                if action_noise is not None:
                    action_noise.reset(**({"indices": [idx]} if env.num_envs > 1 else {}))
                if log_interval is not None and self._episode_num % log_interval == 0:
                    self.dump_logs()
        if continue_training:
            callback.on_rollout_end()
        return RolloutReturn(num_collected_steps * env.num_envs, num_collected_episodes, continue_training)

    def _on_step(self) -> None:
        self._n_calls += 1
        start = time.perf_counter()
        self.recipe.on_step()
        self._seconds["optimizing"] += time.perf_counter() - start

    def _is_warming_up(self, learning_starts: int) -> bool:
        """A caller of ``collect_rollouts`` may ask for another warm-up than the model's."""
        if learning_starts == self.learning_starts:
            return self.recipe.is_warming_up()
        return self.num_timesteps < learning_starts

    def _has_stock_acting(self) -> bool:
        """Whether the user has left ``predict`` and the policy alone. If not, acting goes through those."""
        replaced = vars(self.policy)
        if "predict" in vars(self) or "predict" in replaced or "_predict" in replaced:
            return False
        return are_library_code(type(self.policy), type(self).predict)

    def _predict_at_last(self, state: State | None, **options: Any) -> tuple[np.ndarray, State | None]:
        """Through ``predict``, which a user may have overridden with SB3's signature."""
        inputs: Any = (self._last_obs, state, self._last_episode_starts)
        if not self._masks_from_env:
            return self.predict(*inputs, **options)
        with self._serving(Served(self.env, self._present_mask)):
            return self.predict(*inputs, **options)

    def _deterministic_actions(self, state: State | None) -> np.ndarray:
        if self._has_stock_acting():
            return super()._deterministic_actions(state)
        return self._predict_at_last(state, deterministic=True)[0]

    def _agent_actions(self) -> np.ndarray:
        """The agent's actions at the last observation. Its state and columns are kept for this step."""
        actions, self._last_state, columns = self._act(self._last_state, self._last_episode_starts)
        if columns:
            if "action_masks" in columns:
                columns["action_mask"] = columns.pop("action_masks")  # from sb3-contrib's name to TorchRL's
            self.recipe.on_choice(columns, self._last_episode_starts)
        self._last_columns = columns
        return actions

    def _squashed_actions(
        self, learning_starts: int, action_noise: Any, n_envs: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """``_sample_action`` for an agent that acts in [-1, 1]."""
        if self._is_warming_up(learning_starts) or not self._has_stock_acting():
            return OffPolicyAlgorithm._sample_action(self, learning_starts, action_noise, n_envs)
        scaled = self._agent_actions().reshape(-1, *(self.action_space.shape or ()))
        if action_noise is not None:
            scaled = np.clip(scaled + action_noise(), -1, 1)
        return self.policy.unscale_action(scaled), scaled

    def _store_transition(
        self,
        replay_buffer: Any,
        buffer_action: np.ndarray,
        new_obs: Any,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        normalizer = self._vec_normalize_env
        before = self._last_obs if normalizer is None else self._last_original_obs
        now = original_observation(normalizer, new_obs)
        following = with_finals(now, infos, normalizer) if np.count_nonzero(dones) else now
        if isinstance(now, dict):  # SB3's buffer reshapes parts within the dicts that it is given
            before, following = dict(before), dict(following)  # type: ignore[arg-type]
        replay_buffer.add(before, following, buffer_action, original_reward(normalizer, reward), dones, infos)
        self._last_obs, self._last_original_obs = new_obs, before if normalizer is None else now
        if self._stores_masks:
            found = self._checked_for(self.env).next_masks(dones, infos)  # type: ignore[arg-type]
            replay_buffer.complete_newest({NEXT_MASK: found})
        if self._last_columns and isinstance(replay_buffer, IndexedReplayBuffer):
            replay_buffer.complete_newest(self._last_columns)
        self._last_columns = None

    # Training

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Take ``gradient_steps`` updates, each on a new sample."""
        self._update(gradient_steps, batch_size)

    def _record_means(self, results: list[UpdateResult], names: dict[str, str]) -> None:
        """After ``train``, as SB3 does, since callbacks read them. ``names`` maps SB3's to the loss's."""
        logger, n = self.logger, len(results)
        logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        values = read_scalars(
            [x.loss if k == "loss" else x.outputs[k] for k in names.values() for x in results]
        )
        for i, theirs in enumerate(names if results else ()):
            logger.record(f"train/{theirs}", sum(values[i * n : (i + 1) * n]) / n)

    def _n_stored(self) -> int:
        return self.replay_buffer.size() * self.replay_buffer.n_envs

    def _record_diagnostics(self) -> None:
        super()._record_diagnostics()
        self.logger.record("rollout/buffer_size", self._n_stored())
