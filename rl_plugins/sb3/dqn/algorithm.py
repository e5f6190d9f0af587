"""SB3's DQN, trained by ``DQNLoss``, with the usual extensions."""

import warnings
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import stable_baselines3
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from stable_baselines3.dqn.policies import DQNPolicy
from torch import Tensor, nn

from rl_plugins.functional import anneal
from rl_plugins.learner.graph.cache import Mode
from rl_plugins.modules import Agent, noise_scale
from rl_plugins.modules.agents.values import GreedyAgent
from rl_plugins.objectives import DQNLoss
from rl_plugins.objectives._networks import LiveNetwork
from rl_plugins.sb3.common import offline
from rl_plugins.sb3.common.arguments import by_name, pass_on
from rl_plugins.sb3.common.defaults import Default
from rl_plugins.sb3.common.masks import action_space_for, as_mask, batch_key, random_actions
from rl_plugins.sb3.common.off_policy import OffPolicy
from rl_plugins.sb3.common.policy import State
from rl_plugins.sb3.common.replay import Prioritization, require_same_gamma
from rl_plugins.sb3.common.serving import Served
from rl_plugins.sb3.common.settings import DISTANCE, FROM_0, SCALE, UNIT, WEIGHT, one_of, setting
from rl_plugins.sb3.common.spaces import module_name
from rl_plugins.sb3.dqn.policies import CnnPolicy, MlpPolicy, MultiInputPolicy

_LEARNING_RATE = Default(1e-4)
_INITIAL_EPS, _FINAL_EPS = Default(1.0), Default(0.05)
_MOST_IN_A_GRAPH = 2**17
_FEW_TARGET_MOVES = 5
_OFFLINE_TARGET_MOVES, _SHORTEST_OFFLINE_INTERVAL = 100, 10


class DQN(OffPolicy, stable_baselines3.DQN):
    """SB3's ``DQN``: the same arguments, defaults and meanings, and these keyword additions.

    Args:
        double: choose the next action with the online network (van Hasselt et al. 2016).
        dueling: separate value and advantage streams (Wang et al. 2016).
        noisy: explore by noisy layers (Fortunato et al. 2018). ε is then 0 unless you set it.
        prioritized: sample by TD error (Schaul et al. 2016), with priority (|δ| + eps)^alpha.
        prioritized_beta: the importance weights' exponent at the start; it reaches 1 at the end of training.
        balanced: sample every distinct observation and action equally often, however often it was stored.
        loss_function: ``"smooth_l1"`` (Huber), ``"l2"`` or ``"l1"``.
        exploration_decay: ``"linear"`` or ``"exponential"``.
        action_mask_key: the part of a Dict observation that marks the valid actions.
        use_masking: whether to obey the environment's ``action_masks()``, if it has that.
        candidate_key: the part that holds one row of features per action, each scored by the same network.
        max_grad_value: the largest gradient entry, or None.
        compile: True runs updates and acting as compiled graphs, and ``"trace"`` as traced ones.
            ``"background"`` trains eagerly while it compiles.
    """

    policy_aliases = by_name(MlpPolicy, CnnPolicy, MultiInputPolicy)
    policy: Any
    _name = "DQN"
    _action_spaces = (spaces.Discrete,)
    _action_space_advice = (
        "Discretize the actions, as with gymnasium.wrappers.DiscretizeAction, or use an algorithm such as "
        "SAC or PPO."
    )

    exploration_initial_eps = setting(UNIT)
    exploration_final_eps = setting(UNIT)
    exploration_fraction = setting(FROM_0)
    target_update_interval = setting(FROM_0)
    exploration_decay: str = setting(one_of("linear", "exponential"), on_change="_schedule_exploration")
    double: bool = setting()
    loss_function: str = setting(DISTANCE)
    prioritized: bool = setting()
    prioritized_alpha: float = setting(WEIGHT)
    prioritized_beta: float = setting(UNIT)
    prioritized_eps: float = setting(SCALE)
    dueling: bool = setting(fixed=True)
    noisy: bool = setting(fixed=True)
    candidate_key: str | None = setting(fixed=True)
    _unsaved: ClassVar[tuple[str, ...]] = ("_offline_target_interval",)
    _reward_size = 1.0
    _policy_settings: tuple[str, ...] = ("dueling", "noisy", "action_mask_key", "candidate_key")

    def __init__(
        self,
        policy: str | type[DQNPolicy],
        env: GymEnv | str | tuple[spaces.Space, spaces.Space],
        learning_rate: float | Schedule = _LEARNING_RATE,
        buffer_size: int = 1_000_000,
        learning_starts: int = 100,
        batch_size: int = 32,
        tau: float = 1.0,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] = 4,
        gradient_steps: int = 1,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int = 1,
        target_update_interval: int = 10_000,
        exploration_fraction: float = 0.1,
        exploration_initial_eps: float = _INITIAL_EPS,
        exploration_final_eps: float = _FINAL_EPS,
        max_grad_norm: float = 10,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        double: bool = False,
        dueling: bool = False,
        noisy: bool = False,
        prioritized: bool = False,
        prioritized_alpha: float = 0.6,
        prioritized_beta: float = 0.4,
        prioritized_eps: float = 1e-6,
        balanced: bool = False,
        loss_function: str = "smooth_l1",
        exploration_decay: str = "linear",
        action_mask_key: str | None = None,
        use_masking: bool = True,
        candidate_key: str | None = None,
        max_grad_value: float | None = None,
        compile: Mode = False,
    ) -> None:
        if not prioritized and (prioritized_alpha, prioritized_beta, prioritized_eps) != (0.6, 0.4, 1e-6):
            raise ValueError("prioritized_alpha, prioritized_beta and prioritized_eps need prioritized=True.")
        require_same_gamma(gamma, replay_buffer_kwargs)
        self._default_rate = None
        if isinstance(learning_rate, Default):  # learn_offline has a default of its own
            self._default_rate = learning_rate = float(learning_rate)
        epsilons = (exploration_initial_eps, exploration_final_eps)
        if noisy and all(isinstance(epsilon, Default) for epsilon in epsilons):
            epsilons = (0.0, 0.0)
        exploration_initial_eps, exploration_final_eps = map(float, epsilons)
        super().__init__(**pass_on(DQN, locals()))

    def _setup_model(self) -> None:
        super()._setup_model()
        self._schedule_exploration(self.exploration_decay)

    def _schedule_exploration(self, decay: str) -> None:
        self.exploration_schedule = _Exploration(
            self.exploration_initial_eps, self.exploration_final_eps, self.exploration_fraction, decay
        )

    def _policy_additions(self) -> dict[str, Any]:
        keys = {"action_mask_key": self._mask_key, "candidate_key": self._candidate_key}
        flags = {name: True for name in ("dueling", "noisy") if getattr(self, name)}
        return flags | {name: key for name, key in keys.items() if key is not None}

    @property
    def _candidate_key(self) -> str | None:
        return None if self.candidate_key is None else module_name(self.candidate_key)

    def _update_mode(self) -> Mode:
        space: Any = self.action_space
        if self.compile and self.candidate_key and self.batch_size * space.n > _MOST_IN_A_GRAPH:
            warnings.warn(
                f"Updates on more than {_MOST_IN_A_GRAPH} candidates in a batch are not compiled: a graph "
                "would take several times the memory.",
                stacklevel=1,
            )
            return False
        return self.compile

    def _policy_arguments(self) -> dict[str, Any]:
        additions, base = self._policy_additions(), self.policy_aliases["MlpPolicy"]
        if additions and not issubclass(self.policy_class, base):
            raise TypeError(f"For {sorted(additions)}, the policy must subclass {base.__module__}.MlpPolicy.")
        if misplaced := set(self.policy_kwargs) & {*additions, *self._policy_settings}:
            raise ValueError(
                f"{sorted(misplaced)} are set by {type(self).__name__}'s own arguments, not policy_kwargs."
            )
        return additions

    def _prioritization(self) -> Prioritization | None:
        if not self.prioritized:
            return None
        return Prioritization(self.prioritized_alpha, self.prioritized_eps, self.prioritized_beta)

    def _check_options(self) -> dict[str, Any]:
        return super()._check_options() | {"padding": (self._candidate_key, self._mask_key)}

    def _loss_parts(self) -> dict[str, Any]:
        return {
            "kind": DQNLoss,
            "network": self.q_net,
            "target": self.q_net_target,
            "noisy": self.noisy,
            "mask_key": self.action_mask_key,
            "loss_function": self.loss_function,
            "double_dqn": self.double,
            "pessimism": self._pessimism,
            "reward_size": self._reward_size if self._pessimism else 1.0,
        }

    @staticmethod
    def _build_loss(  # type: ignore[override]
        kind: type[DQNLoss],
        network: Any,
        target: Any,
        noisy: bool,
        mask_key: str | None,
        **settings: Any,
    ) -> DQNLoss:
        live = LiveNetwork(network, ["observation"], ["action_value"], target, noisy=noisy)
        return kind(live, action_mask_key=batch_key(mask_key), **settings)

    def _on_step(self) -> None:
        """SB3 counts the target's interval in environment steps, not in updates."""
        self._n_calls += 1
        if self._n_calls % max(self.target_update_interval // self.n_envs, 1) == 0:
            with self._timed("optimizing"):
                self.learner.update_targets(self.tau)
        self.exploration_rate = self.exploration_schedule(self._current_progress_remaining)
        self.logger.record("rollout/exploration_rate", self.exploration_rate)

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Take ``gradient_steps`` updates, each on a new sample. The target moves only in ``learn``."""
        if not self._n_calls and gradient_steps > _FEW_TARGET_MOVES * self._updates_per_target:
            warnings.warn(
                "train() never moves the target, so on its own it learns one-step values. To learn from a "
                "log, or from a buffer that is filled already, call learn_offline().",
                stacklevel=2,
            )
        self._record_means(self._train_on_replay(gradient_steps, batch_size), {"loss": "loss"})

    learn_offline = offline.learn_offline

    def _log_extras(self) -> dict[str, str]:
        has_masks = self.use_masking and self.action_mask_key is None
        return super()._log_extras() | ({"next_action_masks": "action_mask"} if has_masks else {})

    @property
    def _updates_per_target(self) -> int:
        """As many as ``learn`` takes between two moves of the target, with one environment."""
        frequency: Any = self.train_freq
        updates_per_step = self.gradient_steps / frequency.frequency if self.gradient_steps > 0 else 1
        return max(round(self.target_update_interval * updates_per_step), 1)

    def _start_offline(self, gradient_steps: int) -> None:
        buffer = self.replay_buffer
        rewards = abs(buffer._normalize_reward(buffer.rewards[: buffer.size()], self._vec_normalize_env))
        self._reward_size = float(rewards[rewards > 0].mean()) if (rewards > 0).any() else 1.0
        # Each move of the target carries values one step further, so a short run needs frequent ones.
        longest = max(gradient_steps // _OFFLINE_TARGET_MOVES, _SHORTEST_OFFLINE_INTERVAL)
        self._offline_target_interval = min(self._updates_per_target, longest)

    def _after_offline_update(self) -> None:
        if self._n_updates % self._offline_target_interval == 0:
            self.learner.update_targets(self.tau)

    def _agent(self) -> Agent:
        return self.policy.agent if isinstance(self.policy, MlpPolicy) else GreedyAgent(self.policy.q_net)

    def _acting_module(self) -> nn.Module:
        return self.policy.q_net

    def _predict(
        self, observation: Any, state: Any, episode_start: Any, deterministic: bool, action_masks: Any
    ) -> tuple[np.ndarray, State | None]:
        """Unless ``deterministic``, each environment explores on its own."""
        actions, state = super()._predict(observation, state, episode_start, deterministic, action_masks)
        if deterministic or not (exploring := self._draw_explorers(actions.size)):
            return actions, state
        mask = self._action_mask(observation)
        if action_masks is not None:
            given = as_mask(action_masks, action_space_for(mask, self.action_space), actions.size)
            mask = given if mask is None else mask & given
        return self._explore(actions, exploring, mask), state

    def _draw_explorers(self, n: int) -> list[int]:
        """The environments that take a random action."""
        rate, draw = self.exploration_rate, np.random.random_sample
        return [env for env in range(n) if draw() < rate]

    def _sample_action(
        self, learning_starts: int, action_noise: Any = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """SB3's own passes ``predict`` neither ``state`` nor ``episode_start``."""
        assert self._last_obs is not None
        if self.num_timesteps < learning_starts:
            actions = self._warm_up_action()
        elif self._has_stock_acting():
            exploring = self._draw_explorers(self.n_envs)
            is_needed = len(exploring) < self.n_envs or self._acts_at_every_step()
            actions = self._agent_actions() if is_needed else np.zeros(self.n_envs, np.int64)
            if exploring:
                actions = self._explore(actions, exploring, self._present_mask())
        else:
            actions, self._last_state = self._predict_at_last(self._last_state)
        return actions, actions

    def _predict_at_last(self, state: State | None) -> tuple[np.ndarray, State | None]:
        """Through ``predict``, which a user may have overridden with SB3's signature."""
        inputs: Any = (self._last_obs, state, self._last_episode_starts)
        if not self._masks_from_env:
            return self.predict(*inputs)
        with self._serving(Served(self.env, self._present_mask)):
            return self.predict(*inputs)

    def _acts_at_every_step(self) -> bool:
        """Whether the agent runs even if every environment takes a random action."""
        return self.noisy

    def _warm_up_action(self) -> np.ndarray:
        return self._explore(np.zeros(self.n_envs, np.int64), range(self.n_envs), self._present_mask())

    def _explore(self, actions: np.ndarray, chosen: Sequence[int], mask: Tensor | None) -> np.ndarray:
        """``actions``, with a random one for each of the ``chosen`` environments."""
        flat, rows = actions.reshape(-1).copy(), list(chosen)
        masks = None if mask is None else mask.reshape(len(flat), -1)[rows]
        flat[rows] = random_actions(action_space_for(mask, self.action_space), len(rows), masks)
        return flat.reshape(actions.shape)

    def _record_diagnostics(self) -> None:
        super()._record_diagnostics()
        self.logger.record("rollout/exploration_rate", self.exploration_rate)
        if self.noisy:
            self.logger.record("train/noise_scale", noise_scale(self.q_net))

    def _excluded_save_params(self) -> list[str]:
        rebuilt = ["exploration_schedule", "batch_norm_stats", "batch_norm_stats_target"]
        return super()._excluded_save_params() + rebuilt


class _Exploration:
    """ε as a function of the progress remaining."""

    def __init__(self, start: float, end: float, fraction: float, decay: str) -> None:
        anneal(start, end, 0.0, decay)  # rejects a bad decay now
        self.start, self.end, self.fraction, self.decay = start, end, fraction, decay

    def __call__(self, progress_remaining: float) -> float:
        progress = (1 - progress_remaining) / self.fraction if self.fraction else 1.0
        return anneal(self.start, self.end, progress, self.decay)
