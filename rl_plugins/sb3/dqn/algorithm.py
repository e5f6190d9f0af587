"""SB3's DQN, on the recipe of the same name."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import stable_baselines3
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from stable_baselines3.dqn.policies import DQNPolicy
from torch import Tensor, nn

from rl_plugins import recipes
from rl_plugins.modules import Agent
from rl_plugins.modules.agents.values import GreedyAgent
from rl_plugins.recipes.dqn import DQNSettings
from rl_plugins.sb3.common.arguments import by_name
from rl_plugins.sb3.common.buffers.replay import require_same_gamma
from rl_plugins.sb3.common.env.masks import action_space_for, as_mask, random_actions
from rl_plugins.sb3.common.offline import Offline
from rl_plugins.sb3.common.policy import State
from rl_plugins.sb3.common.settings import arguments, takes_settings
from rl_plugins.sb3.dqn.policies import CnnPolicy, MlpPolicy, MultiInputPolicy

Settings = DQNSettings
_FEW_TARGET_MOVES = 5


class DQN(Offline, stable_baselines3.DQN):
    """SB3's ``DQN``: the same arguments, defaults and meanings.

    Args:
        **settings: the other fields of ``recipes.DQN.Settings``, such as ``double`` and ``compile``.
    """

    recipe_class = recipes.DQN
    policy_aliases = by_name(MlpPolicy, CnnPolicy, MultiInputPolicy)
    policy: Any
    dueling: bool
    noisy: bool
    candidate_key: str | None
    _name = "DQN"
    _action_space_advice = (
        "Discretize the actions, as with gymnasium.wrappers.DiscretizeAction, or use an algorithm such as "
        "SAC or PPO."
    )
    _policy_settings: tuple[str, ...] = ("dueling", "noisy", "action_mask_key", "candidate_key")

    @takes_settings(Settings)
    def __init__(
        self,
        policy: str | type[DQNPolicy],
        env: GymEnv | str | tuple[spaces.Space, spaces.Space],
        learning_rate: float | Schedule = Settings.learning_rate,
        buffer_size: int = Settings.buffer_size,
        learning_starts: int = Settings.learning_starts,
        batch_size: int = Settings.batch_size,
        tau: float = Settings.tau,
        gamma: float = Settings.gamma,
        train_freq: int | tuple[int, str] = Settings.train_freq,
        gradient_steps: int = Settings.gradient_steps,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int = Settings.n_steps,
        target_update_interval: int = Settings.target_update_interval,
        exploration_fraction: float = Settings.exploration_fraction,
        exploration_initial_eps: float = Settings.exploration_initial_eps,
        exploration_final_eps: float = Settings.exploration_final_eps,
        max_grad_norm: float | None = Settings.max_grad_norm,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        _init_setup_model: bool = True,
        **settings: Any,
    ) -> None:
        require_same_gamma(gamma, replay_buffer_kwargs)
        super().__init__(**arguments(locals()))

    def _setup_model(self) -> None:
        super()._setup_model()
        self.exploration_schedule = self.recipe.exploration_schedule()

    def _change_exploration_decay(self, decay: str) -> None:
        self.exploration_schedule = replace(self.recipe.exploration_schedule(), decay=decay)

    def _policy_additions(self) -> dict[str, Any]:
        keys = dict(zip(("candidate_key", "action_mask_key"), self.recipe.needs().padding, strict=True))
        flags = {name: True for name in ("dueling", "noisy") if getattr(self, name)}
        return flags | {name: key for name, key in keys.items() if key is not None}

    def _policy_arguments(self) -> dict[str, Any]:
        additions, base = self._policy_additions(), self.policy_aliases["MlpPolicy"]
        if additions and not issubclass(self.policy_class, base):
            raise TypeError(f"For {sorted(additions)}, the policy must subclass {base.__module__}.MlpPolicy.")
        if misplaced := set(self.policy_kwargs) & {*additions, *self._policy_settings}:
            raise ValueError(
                f"{sorted(misplaced)} are set by {type(self).__name__}'s own arguments, not policy_kwargs."
            )
        return additions

    def _on_step(self) -> None:
        super()._on_step()
        self.exploration_rate = self.exploration_schedule(self._current_progress_remaining)
        self.logger.record("rollout/exploration_rate", self.exploration_rate)

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Take ``gradient_steps`` updates, each on a new sample. The target moves only in ``learn``."""
        if not self._n_calls and gradient_steps > _FEW_TARGET_MOVES * self.recipe.updates_per_target():
            warnings.warn(
                "train() never moves the target, so on its own it learns one-step values. To learn from a "
                "log, or from a buffer that is filled already, call learn_offline().",
                stacklevel=2,
            )
        self._record_means(self._update(gradient_steps, batch_size), {"loss": "loss"})

    def _agent(self) -> Agent:
        return self.recipe.agent() if isinstance(self.policy, MlpPolicy) else GreedyAgent(self.policy.q_net)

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
        """The environments that take a random action, from the random numbers that SB3 would use."""
        share, draw = self.recipe.random_share(), np.random.random_sample
        return [] if share is None else [env for env in range(n) if draw() < share]

    def _sample_action(
        self, learning_starts: int, action_noise: Any = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """SB3's own passes ``predict`` neither ``state`` nor ``episode_start``."""
        assert self._last_obs is not None
        if self._is_warming_up(learning_starts):
            actions = self._explore(np.zeros(self.n_envs, np.int64), range(self.n_envs), self._present_mask())
        elif self._has_stock_acting():
            exploring = self._draw_explorers(self.n_envs)
            is_needed = len(exploring) < self.n_envs or self.noisy or self._agent().state_layout()
            actions = self._agent_actions() if is_needed else np.zeros(self.n_envs, np.int64)
            if exploring:
                actions = self._explore(actions, exploring, self._present_mask())
        else:
            actions, self._last_state = self._predict_at_last(self._last_state)
        return actions, actions

    def _explore(self, actions: np.ndarray, chosen: Sequence[int], mask: Tensor | None) -> np.ndarray:
        """``actions``, with a random one for each of the ``chosen`` environments."""
        flat, rows = actions.reshape(-1).copy(), list(chosen)
        masks = None if mask is None else mask.reshape(len(flat), -1)[rows]
        flat[rows] = random_actions(action_space_for(mask, self.action_space), len(rows), masks)
        return flat.reshape(actions.shape)

    def _excluded_save_params(self) -> list[str]:
        rebuilt = ["exploration_schedule", "batch_norm_stats", "batch_norm_stats_target"]
        return super()._excluded_save_params() + rebuilt
