"""What both forms of Option-Critic share: their networks, what a rollout keeps of the options, and logs."""

from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import FloatSchedule

from rl_plugins.functional import anneal
from rl_plugins.modules import Agent
from rl_plugins.sb3.common.acting import Choice
from rl_plugins.sb3.common.arguments import by_name
from rl_plugins.sb3.common.columns import Column
from rl_plugins.sb3.common.masks import mask_size
from rl_plugins.sb3.common.on_policy import OnPolicy
from rl_plugins.sb3.common.policy import State, prefer_fast_steps
from rl_plugins.sb3.common.rollout_buffers import DictTransitionBuffer, TransitionBuffer
from rl_plugins.sb3.common.settings import COUNT, FROM_0, UNIT, WEIGHT, one_of, setting
from rl_plugins.sb3.option_critic.policies import CnnPolicy, MlpPolicy, MultiInputPolicy
from rl_plugins.sb3.option_critic.recurrent import CnnLstmPolicy, MlpLstmPolicy, MultiInputLstmPolicy

_FEWEST_STEPS = 5
_COLUMNS = {
    "options": Column("option", np.int64),
    "previous_options": Column("previous_option", np.int64),
    "switched": Column("option_switched", bool),
    "epsilons": Column("option_epsilon", np.float32),
}


class OptionCollection(OnPolicy):
    """An on-policy algorithm that acts through options. A subclass adds the loss and ``train``."""

    _action_spaces = (spaces.Discrete, spaces.MultiDiscrete, spaces.Box)
    _rollout_size: ClassVar[int]  # transitions per rollout when n_steps is not given
    _has_target: ClassVar[bool] = True
    policy_aliases = by_name(
        MlpPolicy, CnnPolicy, MultiInputPolicy, MlpLstmPolicy, CnnLstmPolicy, MultiInputLstmPolicy
    )
    policy: MlpPolicy  # type: ignore[assignment]
    rollout_buffer: Any

    n_options: int = setting(COUNT, fixed=True)
    termination_margin: float = setting(WEIGHT)
    deliberation_cost: float | Schedule = setting(WEIGHT)
    state_value: str = setting(one_of("max", "epsilon_greedy"))
    exploration_initial_eps: float = setting(UNIT)
    exploration_final_eps: float = setting(UNIT)
    exploration_fraction: float = setting(FROM_0)

    def __init__(self, **kwargs: Any) -> None:
        if "n_options" in (kwargs["policy_kwargs"] or {}):
            raise ValueError(f"Pass n_options to {type(self).__name__} itself, not in policy_kwargs.")
        if "has_target" in (kwargs["policy_kwargs"] or {}):
            raise ValueError(f"{type(self).__name__} sets has_target itself; leave it out of policy_kwargs.")
        super().__init__(use_sde=False, sde_sample_freq=-1, **kwargs)

    def _setup_model(self) -> None:
        self._check_setup()
        self._setup_lr_schedule()
        self.set_random_seed(self.seed)
        self.n_steps = self.n_steps or max(self._rollout_size // self.n_envs, _FEWEST_STEPS)
        if len(options := vars(self).pop("_last_options", ())):  # as some files have it
            self._last_state = (options,)
        spaces_ = (self.observation_space, self.action_space)
        kind: Any = DictTransitionBuffer if isinstance(spaces_[0], spaces.Dict) else TransitionBuffer
        self.rollout_buffer = kind(self.n_steps, *spaces_, self.device, n_envs=self.n_envs, columns=_COLUMNS)
        arguments = (
            self.policy_kwargs
            | self._policy_arguments()
            | ({} if self._has_target else {"has_target": False})
        )
        policy: Any = self.policy_class(*spaces_, self.lr_schedule, self.n_options, **arguments)
        self.policy = policy.to(self.device)
        self.policy.epsilon.fill_(self.exploration_initial_eps)
        prefer_fast_steps(self.policy.optimizer)

    def _loss_parts(self) -> dict[str, Any]:
        policy = self.policy
        keys = {"inputs": policy.input_keys, "outputs": policy.head_keys}
        return {"network": policy.network, **keys, "state_value": self.state_value}

    def _loss_coefficients(self) -> dict[str, float]:
        remaining = max(self._current_progress_remaining, 0.0)
        return {
            **super()._loss_coefficients(),
            "value_estimator.lmbda": self.gae_lambda,
            "entropy_coeff": FloatSchedule(self.ent_coef)(remaining),
            "critic_coeff": self.vf_coef,
            "termination_margin": self.termination_margin,
            "deliberation_cost": FloatSchedule(self.deliberation_cost)(remaining),
        }

    def _start_rollout(self, buffer: Any, n_steps: int) -> None:
        fraction = self.exploration_fraction
        progress = self.num_timesteps / self._total_timesteps / fraction if fraction else 1.0
        self.policy.epsilon.fill_(anneal(self.exploration_initial_eps, self.exploration_final_eps, progress))
        buffer.buffer_size, buffer.columns = n_steps, dict(_COLUMNS)
        if self._masks_from_env or self.action_mask_key is not None:
            buffer.columns["action_masks"] = Column("action_mask", bool, (mask_size(self.action_space),))
        if (memory := self.policy.memory) is not None:
            buffer.columns["memory"] = Column("memory", np.float32, (memory.state_size,))
            buffer.columns["next_memory"] = Column(("next", "memory"), np.float32, (memory.state_size,))
        buffer.reset()

    def _act(self, state: State | None, is_first: Any, agent: Agent | None = None) -> Choice:
        """With the columns as arrays, under the buffer's names."""
        actions, following, columns = super()._act(state, is_first, agent)
        arrays: dict[Any, Any] = {key: column.numpy(force=True) for key, column in columns.items()}
        arrays["previous_option"] = np.zeros_like(following[0]) if state is None else state[0]
        renamed = {name: arrays.pop(column.key) for name, column in _COLUMNS.items()}
        return Choice(actions, following, arrays | renamed)

    def _record_diagnostics(self) -> None:
        super()._record_diagnostics()
        rollout = self.rollout_buffer
        self.logger.record("rollout/exploration_rate", float(self.policy.epsilon))
        for i in range(self.n_options):
            self.logger.record(f"options/use_{i}", float((rollout.options == i).mean()))
        starts = (rollout.switched | (rollout.episode_starts > 0)).sum()
        self.logger.record("options/mean_duration", rollout.options.size / max(int(starts), 1))
