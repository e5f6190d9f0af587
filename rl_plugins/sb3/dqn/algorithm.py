"""SB3's DQN, trained by ``DQNLoss``, with the usual extensions."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import stable_baselines3
import torch
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from stable_baselines3.dqn.policies import DQNPolicy
from tensordict.nn import TensorDictModule

from rl_plugins.functional import anneal
from rl_plugins.learner import TargetUpdate
from rl_plugins.modules import noise_scale
from rl_plugins.objectives import DQNLoss
from rl_plugins.sb3._bridge import Observation, as_tensordict_module, share_memory
from rl_plugins.sb3._collection import OffPolicyCollection
from rl_plugins.sb3._replay import ReplayTraining
from rl_plugins.sb3.dqn.policies import CnnPolicy, MlpPolicy, MultiInputPolicy


class Default(float):
    """A default ε, which noisy layers replace by 0. The same number passed by the user is kept."""


_INITIAL_EPS, _FINAL_EPS = Default(1.0), Default(0.05)
_ALGORITHM_ARGUMENTS = {
    *("dueling", "noisy", "action_mask_key", "candidate_key"),
    *("n_members", "prior_scale", "bounded", "rule", "kappa"),
}


class DQN(ReplayTraining, OffPolicyCollection, stable_baselines3.DQN):
    """SB3's ``DQN``: the same arguments, defaults and meanings, and these keyword additions.

    Args:
        double: choose the next action with the online network (van Hasselt et al. 2016).
        dueling: separate value and advantage streams (Wang et al. 2016).
        noisy: explore by noisy layers (Fortunato et al. 2018). ε is then 0 unless you set it.
        prioritized: sample by TD error (Schaul et al. 2016), with priority (|δ| + eps)^alpha.
        prioritized_beta: the importance weights' exponent at the start; it reaches 1 at the end of training.
        loss_function: ``"smooth_l1"`` (Huber), ``"l2"`` or ``"l1"``.
        exploration_decay: ``"linear"`` or ``"exponential"``.
        action_mask_key: the part of a Dict observation that marks the valid actions.
        candidate_key: the part that holds one row of features per action, each scored by the same network.
        max_grad_value: the largest gradient entry, or None.
        compile: run each update as one compiled graph.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": MlpPolicy,
        "CnnPolicy": CnnPolicy,
        "MultiInputPolicy": MultiInputPolicy,
    }
    policy: Any
    _last_state: tuple[np.ndarray, ...] | None = None

    def __init__(
        self,
        policy: str | type[DQNPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule = 1e-4,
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
        loss_function: str = "smooth_l1",
        exploration_decay: str = "linear",
        action_mask_key: str | None = None,
        candidate_key: str | None = None,
        max_grad_value: float | None = None,
        compile: bool = False,
    ) -> None:
        if not prioritized and (prioritized_alpha, prioritized_beta, prioritized_eps) != (0.6, 0.4, 1e-6):
            raise ValueError("prioritized_alpha, prioritized_beta and prioritized_eps need prioritized=True.")
        if not 0 <= prioritized_beta <= 1:
            raise ValueError(f"prioritized_beta must be in [0, 1], got {prioritized_beta}.")
        epsilons = (exploration_initial_eps, exploration_final_eps)
        if noisy and all(isinstance(epsilon, Default) for epsilon in epsilons):
            epsilons = (0.0, 0.0)
        with self._explaining_action_space():
            super().__init__(
                policy,
                env,
                learning_rate=learning_rate,
                buffer_size=buffer_size,
                learning_starts=learning_starts,
                batch_size=batch_size,
                tau=tau,
                gamma=gamma,
                train_freq=train_freq,
                gradient_steps=gradient_steps,
                replay_buffer_class=replay_buffer_class,
                replay_buffer_kwargs=replay_buffer_kwargs,
                optimize_memory_usage=optimize_memory_usage,
                n_steps=n_steps,
                target_update_interval=target_update_interval,
                exploration_fraction=exploration_fraction,
                exploration_initial_eps=float(epsilons[0]),
                exploration_final_eps=float(epsilons[1]),
                max_grad_norm=max_grad_norm,
                stats_window_size=stats_window_size,
                tensorboard_log=tensorboard_log,
                policy_kwargs=policy_kwargs,
                verbose=verbose,
                seed=seed,
                device=device,
                _init_setup_model=False,
            )
        self._init_learning(compile, max_grad_value)
        self.double, self.dueling, self.noisy = double, dueling, noisy
        self.prioritized, self.prioritized_alpha = prioritized, prioritized_alpha
        self.prioritized_beta, self.prioritized_eps = prioritized_beta, prioritized_eps
        self.loss_function, self.exploration_decay = loss_function, exploration_decay
        self.action_mask_key, self.candidate_key = action_mask_key, candidate_key
        if _init_setup_model:
            self._setup_model()

    def _setup_model(self) -> None:
        self._check_setup()
        if self.target_update_interval < 1:
            raise ValueError(f"target_update_interval must be at least 1, got {self.target_update_interval}.")
        self._setup_lr_schedule()
        self.set_random_seed(self.seed)
        self._convert_train_freq()
        self.exploration_schedule = _Exploration(
            self.exploration_initial_eps,
            self.exploration_final_eps,
            self.exploration_fraction,
            self.exploration_decay,
        )
        self._check_exploration(
            self.exploration_initial_eps, self.exploration_final_eps, self.exploration_fraction
        )
        self._make_policy()
        self._create_aliases()
        self._adopt_buffer(self.replay_buffer or self._make_buffer())
        self._reset_learner()

    def _build_loss(self) -> tuple[DQNLoss, None]:
        loss = self._make_loss(
            as_tensordict_module(self.q_net, ["action_value"]),
            loss_function=self.loss_function,
            double_dqn=self.double,
            action_mask_key=self.action_mask_key and ("observation", self.action_mask_key),
        )
        loss.make_value_estimator(gamma=self.gamma)
        # This checks tau and quiets TorchRL's warning. SB3 counts the interval in environment steps, so
        # _on_step moves the targets.
        TargetUpdate(loss, tau=self.tau)
        share_memory(self.q_net_target, loss.target_value_network_params)
        return loss, None

    def _policy_additions(self) -> dict[str, Any]:
        names = ("dueling", "noisy", "action_mask_key", "candidate_key")
        return {name: getattr(self, name) for name in names if getattr(self, name)}

    def _make_policy(self) -> None:
        additions = self._policy_additions()
        base = self.policy_aliases["MlpPolicy"]
        if additions and not issubclass(self.policy_class, base):
            raise TypeError(f"For {sorted(additions)}, the policy must subclass {base.__module__}.MlpPolicy.")
        if misplaced := set(self.policy_kwargs) & _ALGORITHM_ARGUMENTS:
            raise ValueError(
                f"{sorted(misplaced)} are set by {type(self).__name__}'s own arguments, not policy_kwargs."
            )
        self.policy = self.policy_class(
            self.observation_space, self.action_space, self.lr_schedule, **self.policy_kwargs, **additions
        ).to(self.device)

    def _make_loss(self, network: TensorDictModule, **kwargs: Any) -> DQNLoss:
        return DQNLoss(network, **kwargs)

    def _on_step(self) -> None:
        self._n_calls += 1
        if self._n_calls % max(self.target_update_interval // self.n_envs, 1) == 0:
            with self._timed("optimizing"):
                self.learner.update_targets(self.tau)
        self.exploration_rate = self.exploration_schedule(self._current_progress_remaining)

    def _setup_learn(self, *args: Any, **kwargs: Any) -> Any:
        self._own_buffer()
        normalizer = self._vec_normalize_env
        if (
            normalizer is not None
            and normalizer.norm_obs
            and self.action_mask_key in (normalizer.norm_obs_keys or ())
        ):
            raise ValueError(
                f"VecNormalize would rescale the mask: leave {self.action_mask_key!r} out of norm_obs_keys."
            )
        return super()._setup_learn(*args, **kwargs)

    def predict(
        self,
        observation: Observation,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """The action and the next state. Unless ``deterministic``, each environment explores on its own."""
        actions, state = self.policy.predict(observation, state, episode_start, deterministic)
        if deterministic:
            return actions, state
        return self._explore(observation, actions, self._draw_explorers(actions.size)), state

    def _draw_explorers(self, n: int) -> list[int]:
        """The environments that take a random action."""
        rate = self.exploration_rate
        return [env for env, draw in enumerate(np.random.rand(n).tolist()) if draw < rate]

    def _choose_action(self, learning_starts: int, *args: Any) -> tuple[np.ndarray, np.ndarray]:
        """SB3's own loop passes ``predict`` neither ``state`` nor ``episode_start``."""
        assert self._last_obs is not None
        if self.num_timesteps < learning_starts:
            actions = self._warm_up_action()
        elif self._has_stock_acting():
            exploring = self._draw_explorers(self.n_envs)
            actions = self._explore(self._last_obs, self._policy_actions(exploring), exploring)
        else:
            actions, self._last_state = self.predict(
                self._last_obs, self._last_state, self._last_episode_starts
            )
        return actions, actions

    def _policy_actions(self, exploring: Sequence[int]) -> np.ndarray:
        """The policy's choice at the last observation, for the environments that are not ``exploring``."""
        self._check_mask()
        if not self.noisy and len(exploring) == self.n_envs:
            return np.zeros(self.n_envs, np.int64)
        return self._act(self._last_obs)[0].numpy(force=True)

    def _check_mask(self) -> None:
        """A compiled acting step cannot."""
        if self.action_mask_key is not None:
            self.policy.layout.mask(self._last_obs)

    def _acting_step(self, observation: Any, *state: torch.Tensor) -> Sequence[torch.Tensor]:
        return [self.policy(observation, deterministic=False)]

    def _warm_up_action(self) -> np.ndarray:
        return self._explore(self._last_obs, np.zeros(self.n_envs, np.int64), range(self.n_envs))

    def _cut_trajectories(self) -> None:
        self._last_state = None
        super()._cut_trajectories()

    def _explore(self, observation: Any, actions: np.ndarray, chosen: Sequence[int]) -> np.ndarray:
        """Draws from the action space as SB3 does, so that one seed gives the same run in both."""
        if not chosen:
            return actions
        flat = actions.reshape(-1).copy()
        masks = None
        if self.action_mask_key is not None:
            masks = self.policy.layout.mask(observation).reshape(len(flat), -1).numpy()
        for env in chosen:
            flat[env] = self.action_space.sample(None if masks is None else masks[env].astype(np.int8))
        return flat.reshape(actions.shape)

    def _record_diagnostics(self) -> None:
        super()._record_diagnostics()
        self.logger.record("rollout/exploration_rate", self.exploration_rate)
        if self.noisy:
            self.logger.record("train/noise_scale", noise_scale(self.q_net))

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "exploration_schedule"]


class _Exploration:
    """ε as a function of the progress remaining."""

    def __init__(self, start: float, end: float, fraction: float, decay: str) -> None:
        anneal(start, end, 0.0, decay)  # rejects a bad decay now
        self.start, self.end, self.fraction, self.decay = start, end, fraction, decay

    def __call__(self, progress_remaining: float) -> float:
        return anneal(self.start, self.end, (1 - progress_remaining) / self.fraction, self.decay)
