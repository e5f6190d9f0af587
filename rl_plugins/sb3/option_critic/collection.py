"""What both forms of Option-Critic share: their networks, what a rollout keeps of the options, and logs."""

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import FloatSchedule

from rl_plugins._util.spaces import mask_size
from rl_plugins._util.tensors import observation_tensors
from rl_plugins.data.transitions import Column
from rl_plugins.functional import anneal
from rl_plugins.functional.options import ADVICE_KEYS
from rl_plugins.learner import UpdateResult
from rl_plugins.learner.gradients import prefer_fast_steps
from rl_plugins.modules import Agent, DurationTuner, Option
from rl_plugins.modules.given_options import checked_options
from rl_plugins.modules.option import Head, learned_policy, learned_termination
from rl_plugins.recipes.base.settings import COUNT, FROM_0, UNIT, WEIGHT, WHOLE_FROM_0, Range, one_of, require
from rl_plugins.sb3.common.acting import Choice
from rl_plugins.sb3.common.arguments import by_name
from rl_plugins.sb3.common.normalization import original_observation, with_finals
from rl_plugins.sb3.common.on_policy import OnPolicy
from rl_plugins.sb3.common.policy import State
from rl_plugins.sb3.common.rollout_buffers import DictTransitionBuffer, Step, TransitionBuffer
from rl_plugins.sb3.common.settings import setting
from rl_plugins.sb3.option_critic.policies import CnnPolicy, MlpPolicy, MultiInputPolicy
from rl_plugins.sb3.option_critic.recurrent import CnnLstmPolicy, MlpLstmPolicy, MultiInputLstmPolicy
from rl_plugins.sb3.options import taking
from rl_plugins.sb3.options.algorithm import OptionAlgorithm

_FEWEST_STEPS = 5
_COLUMNS = {
    "options": Column("option", np.int64),
    "previous_options": Column("previous_option", np.int64),
    "switched": Column("option_switched", bool),
    "epsilons": Column("option_epsilon", np.float32),
}


class OptionCollection(OptionAlgorithm, OnPolicy):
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
    options: tuple[Option, ...] = setting(fixed=True)
    option_duration: float | None = setting(Range("finite and at least 1", lambda x: 1 <= x < np.inf))
    termination_margin: float = setting(WEIGHT)
    deliberation_cost: float | Schedule = setting(WEIGHT)
    state_value: str = setting(one_of("max", "epsilon_greedy"))
    exploration_initial_eps: float = setting(UNIT)
    exploration_final_eps: float = setting(UNIT)
    exploration_fraction: float = setting(FROM_0)
    _units: Any = None
    _tuner: DurationTuner | None = None

    def __init__(self, **kwargs: Any) -> None:
        if "n_options" in (kwargs["policy_kwargs"] or {}):
            raise ValueError(f"Pass n_options to {type(self).__name__} itself, not in policy_kwargs.")
        if "has_target" in (kwargs["policy_kwargs"] or {}):
            raise ValueError(f"{type(self).__name__} sets has_target itself; leave it out of policy_kwargs.")
        self.options = checked_options(self.options)
        super().__init__(use_sde=False, sde_sample_freq=-1, **kwargs)

    @property
    def option_names(self) -> list[str]:
        """The learned options, and then the given ones."""
        return [f"learned {i}" for i in range(self.n_options)] + holding.names_of(self.options)

    def option(self, option: int | str, vec_normalize: taking.Normalizer = None) -> Option:
        """A given option, or a frozen copy of a learned one. ``vec_normalize`` is as for ``export``."""
        index = int(holding.option_index(self, option)) - self.n_options
        return self.options[index] if index >= 0 else self.learned_options(vec_normalize)[index]

    def learned_options(self, vec_normalize: taking.Normalizer = None) -> list[Option]:
        """Frozen copies of all learned options. A continuous one takes its mean action."""
        if self.policy.memory is not None:
            raise TypeError("An option acts on the observation alone, but these options read a memory.")
        source, sizes = taking.reading(self, self.policy.network, vec_normalize), self.policy.action_sizes
        return [
            Option(
                Head(source, partial(learned_policy, i, sizes)), Head(source, partial(learned_termination, i))
            )
            for i in range(self.n_options)
        ]

    def add_options(self, options: Option | Sequence[Option] = (), n_learned: int = 0) -> None:
        """Give a trained model more ``options``, and ``n_learned`` more to learn. It keeps what it knows."""
        require("n_learned", n_learned, WHOLE_FROM_0)
        holding.give_more(self, new := checked_options(options))
        self.policy.grow(int(n_learned), len(new))
        vars(self)["n_options"], self._last_state = self.policy.n_options, None

    def _setup_model(self) -> None:
        self._check_setup()
        self._duration_tuner()
        self._setup_lr_schedule()
        self.set_random_seed(self.seed)
        self.n_steps = self.n_steps or max(self._rollout_size // self.n_envs, _FEWEST_STEPS)
        spaces_ = (self.observation_space, self.action_space)
        kind: Any = DictTransitionBuffer if isinstance(spaces_[0], spaces.Dict) else TransitionBuffer
        self.rollout_buffer = kind(self.n_steps, *spaces_, self.device, n_envs=self.n_envs, columns=_COLUMNS)
        arguments = (
            self.policy_kwargs
            | self._policy_arguments()
            | holding.policy_arguments(self)
            | ({} if self._has_target else {"has_target": False})
        )
        policy: Any = self.policy_class(*spaces_, self.lr_schedule, self.n_options, **arguments)
        self.policy = policy.to(self.device)
        self.policy.epsilon.fill_(self.exploration_initial_eps)
        prefer_fast_steps(self.policy.optimizer)

    def _loss_parts(self) -> dict[str, Any]:
        policy = self.policy
        keys = {"inputs": policy.input_keys, "outputs": policy.head_keys}
        given = {"n_given": len(self.options)} if self.options else {}
        return {**given, "network": policy.network, **keys, "state_value": self.state_value}

    def _check_options(self) -> dict[str, Any]:
        return super()._check_options() | {"keeps_finals": bool(self.options)}

    def _exported_agent(self, raw_observation: Any) -> Agent:
        return self.policy.agent_on(raw_observation) if self.options else self.policy.agent

    def _duration_tuner(self) -> DurationTuner | None:
        if self.option_duration is None:
            return None
        if self.deliberation_cost or self.termination_margin:
            raise ValueError(
                "option_duration tunes deliberation_cost and termination_margin: leave those at 0."
            )
        self._tuner = self._tuner or DurationTuner(self.option_duration)
        self._tuner.duration = self.option_duration
        return self._tuner

    def _update(self, batch: Any) -> UpdateResult:
        result: Any = super()._update(batch)
        if (tuner := self._duration_tuner()) is not None:
            first_steps = float(self.rollout_buffer.episode_starts.mean())
            tuner.observe(
                float(result.outputs["termination_probability"]), first_steps, float(result.priority.mean())
            )
            self._training.current_learner(self)  # hands the loss the new cost
        return result

    def _n_starts(self) -> int:
        return int((self.rollout_buffer.switched | (self.rollout_buffer.episode_starts > 0)).sum())

    def _loss_coefficients(self) -> dict[str, float]:
        remaining, tuner = max(self._current_progress_remaining, 0.0), self._duration_tuner()
        return {
            **super()._loss_coefficients(),
            "value_estimator.lmbda": self.gae_lambda,
            "entropy_coeff": FloatSchedule(self.ent_coef)(remaining),
            "critic_coeff": self.vf_coef,
            "termination_margin": tuner.margin if tuner else self.termination_margin,
            "deliberation_cost": tuner.cost if tuner else FloatSchedule(self.deliberation_cost)(remaining),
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

    def _record_diagnostics(self) -> None:
        super()._record_diagnostics()
        self.logger.record("rollout/exploration_rate", float(self.policy.epsilon))
        holding.record_use(self, self.rollout_buffer.options, self._n_starts())
        if (tuner := self._duration_tuner()) is not None:
            self.logger.record("options/deliberation_cost", tuner.cost)
