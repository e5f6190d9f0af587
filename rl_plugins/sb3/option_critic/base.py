"""What both forms of Option-Critic share under SB3: their policies, and what a rollout keeps."""

from typing import Any

import numpy as np
from gymnasium import spaces

from rl_plugins._util.spaces import mask_size
from rl_plugins._util.tensors import observation_tensors
from rl_plugins.data.transitions import Column
from rl_plugins.functional.options import ADVICE_KEYS
from rl_plugins.learner.gradients import prefer_fast_steps
from rl_plugins.modules import Agent
from rl_plugins.sb3.common.acting import Choice
from rl_plugins.sb3.common.arguments import by_name
from rl_plugins.sb3.common.buffers.rollout_buffers import (
    DictTransitionBuffer,
    Step,
    TransitionBuffer,
    TransitionRollout,
)
from rl_plugins.sb3.common.env.normalization import original_observation, with_finals
from rl_plugins.sb3.common.on_policy import OnPolicy
from rl_plugins.sb3.common.policy import State
from rl_plugins.sb3.option_critic.policies import CnnPolicy, MlpPolicy, MultiInputPolicy
from rl_plugins.sb3.option_critic.recurrent import CnnLstmPolicy, MlpLstmPolicy, MultiInputLstmPolicy
from rl_plugins.sb3.options.algorithm import OptionAlgorithm

_SB3_ARGUMENTS = {
    *("policy", "env", "policy_kwargs", "stats_window_size", "tensorboard_log", "verbose", "seed", "device"),
    "_init_setup_model",
}
_COLUMNS = {
    "options": Column("option", np.int64),
    "previous_options": Column("previous_option", np.int64),
    "switched": Column("option_switched", bool),
    "epsilons": Column("option_epsilon", np.float32),
}


class OptionOnPolicy(OptionAlgorithm, OnPolicy):
    """Runs an on-policy recipe that acts through options, on a buffer of whole transitions."""

    policy_aliases = by_name(
        MlpPolicy, CnnPolicy, MultiInputPolicy, MlpLstmPolicy, CnnLstmPolicy, MultiInputLstmPolicy
    )
    rollout_buffer: Any
    n_options: int
    exploration_initial_eps: float

    def __init__(self, **kwargs: Any) -> None:
        name, policy_kwargs = type(self).__name__, kwargs["policy_kwargs"] or {}
        if unknown := sorted(kwargs.keys() - _SB3_ARGUMENTS - self.recipe_class.Settings.rules().keys()):
            raise TypeError(f"{name} got an unexpected keyword argument {unknown[0]!r}.")
        if "n_options" in policy_kwargs:
            raise ValueError(f"Pass n_options to {name} itself, not in policy_kwargs.")
        if "has_target" in policy_kwargs:
            raise ValueError(f"{name} sets has_target itself; leave it out of policy_kwargs.")
        super().__init__(use_sde=False, sde_sample_freq=-1, **kwargs)

    def _setup_model(self) -> None:
        self._check_setup()
        self._setup_lr_schedule()
        self.set_random_seed(self.seed)
        spaces_ = (self.observation_space, self.action_space)
        kind: Any = DictTransitionBuffer if isinstance(spaces_[0], spaces.Dict) else TransitionBuffer
        self.rollout_buffer = kind(self.n_steps, *spaces_, self.device, n_envs=self.n_envs, columns=_COLUMNS)
        arguments = self.policy_kwargs | self._policy_arguments()
        if self.recipe.target_schedule() is None:
            arguments["has_target"] = False
        policy: Any = self.policy_class(*spaces_, self.lr_schedule, self.n_options, **arguments)
        self.policy = policy.to(self.device)
        self.policy.epsilon.fill_(self.exploration_initial_eps)
        prefer_fast_steps(self.policy.optimizer)

    def _replay(self) -> TransitionRollout:
        return TransitionRollout(self.rollout_buffer)

    def _start_rollout(self, buffer: Any, n_steps: int) -> None:
        # ε reads the progress, which SB3 leaves as the last learn() had it until a rollout has ended.
        self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
        buffer.buffer_size, buffer.columns = n_steps, dict(_COLUMNS)
        if self._masks_from_env or self.action_mask_key is not None:
            buffer.columns["action_masks"] = Column("action_mask", bool, (mask_size(self.action_space),))
        if (memory := self.policy.memory) is not None:
            buffer.columns["memory"] = Column("memory", np.float32, (memory.state_size,))
            buffer.columns["next_memory"] = Column(("next", "memory"), np.float32, (memory.state_size,))
        if n := len(self.options):
            width = spaces.flatdim(self.action_space)
            for key, layout in zip(
                ADVICE_KEYS, [(np.float32, (n, width)), (np.float32, (n,)), (bool, (n,))], strict=True
            ):
                buffer.columns |= {key: Column(key, *layout), f"next_{key}": Column(("next", key), *layout)}
            if "action_masks" in buffer.columns:
                buffer.columns["next_action_masks"] = Column(("next", "action_mask"), bool, (width,))
        buffer.reset()

    def _store_step(self, buffer: Any, step: Step) -> None:
        if self.options:
            normalizer = self._vec_normalize_env
            raw = with_finals(original_observation(normalizer, step.following), step.infos, normalizer)
            advice = self.policy.advice(
                observation_tensors(raw, self.observation_space, (-1,), "cpu"), is_raw=True
            )
            step.columns.update(
                {f"next_{key}": x.cpu().numpy() for key, x in zip(ADVICE_KEYS, advice, strict=True)}
            )
            if self._masks_from_env:
                checked: Any = self._checked_env
                step.columns["next_action_masks"] = checked.next_masks(step.dones, step.infos)
            elif self._mask_key is not None:
                step.columns["next_action_masks"] = raw[self._mask_key]
        super()._store_step(buffer, step)

    def _act(self, state: State | None, is_first: Any, agent: Agent | None = None) -> Choice:
        """With the columns as arrays, under the buffer's names."""
        actions, following, columns = super()._act(state, is_first, agent)
        arrays: dict[Any, Any] = {key: column.numpy(force=True) for key, column in columns.items()}
        arrays["previous_option"] = np.zeros_like(following[0]) if state is None else state[0]
        renamed = {name: arrays.pop(column.key) for name, column in _COLUMNS.items()}
        return Choice(actions, following, arrays | renamed)
