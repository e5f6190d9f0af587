"""Intra-option Q-learning as an SB3 algorithm."""

from collections import deque
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from stable_baselines3.common.utils import LinearSchedule

from rl_plugins.functional.options import ADVICE_KEYS
from rl_plugins.modules import Agent, Option
from rl_plugins.modules.given_options import checked_options
from rl_plugins.modules.option import Head, greedy_policy
from rl_plugins.objectives import OptionDQNLoss
from rl_plugins.objectives._networks import LiveNetwork
from rl_plugins.sb3.common.arguments import by_name, pass_on
from rl_plugins.sb3.common.columns import Column
from rl_plugins.sb3.common.masks import batch_key
from rl_plugins.sb3.common.replay_buffers import Draw, IndexedReplayBuffer
from rl_plugins.sb3.common.settings import SHARE, UNIT, WEIGHT, WHOLE_FROM_0, Range, setting
from rl_plugins.sb3.common.tensors import observation_tensors
from rl_plugins.sb3.dqn import DQN
from rl_plugins.sb3.option_dqn.policies import CnnPolicy, MlpPolicy, MultiInputPolicy
from rl_plugins.sb3.options import growth, holding, taking

_FALLING_RATE = LinearSchedule(2e-3, 1e-4, 1.0)
_LOGGED_STEPS = 1000


class OptionDQN(DQN):
    """Q-learning over the actions and over given, reused or discovered options (Sutton et al. 1999).

    ``predict`` returns the running option as its state: pass that back in, with ``episode_start``. An index
    past the last option is an action that was chosen for one step.

    Args:
        options: a list of ``Option``. They are never trained.
        n_discovered: how many eigenoptions to learn from the same buffer, with no reward.
        option_probability: the chance that an exploring choice is an option, and not an action.
        action_noise_probability: the chance of a random action within an option, if that is under ε.
        discovered_termination: the chance that a discovered option ends at each step.
        discovery_gamma: the discount of the discovered options' own rewards.
        orthonormality: as for ``LaplacianLoss``.
        exploration_final_eps: ε applies to each choice, not to each step.
        **kwargs: any other argument of ``DQN`` but ``n_steps``, ``noisy`` and ``candidate_key``.
    """

    _name = "OptionDQN"
    _unsaved = ("_recent",)
    policy_aliases = by_name(MlpPolicy, CnnPolicy, MultiInputPolicy)

    options: tuple[Option, ...] = setting(fixed=True)
    n_discovered: int = setting(WHOLE_FROM_0, fixed=True)
    option_probability: float = setting(UNIT)
    action_noise_probability: float = setting(UNIT)
    discovered_termination: float = setting(SHARE)
    discovery_gamma: float = setting(UNIT)
    orthonormality: float = setting(WEIGHT)
    n_steps = setting(Range("1, since an option may leave a path after any step", lambda n: n == 1))
    _units: Any = None

    predict, inspect_options = holding.predict, holding.inspect_options
    _follow_env_spaces, set_parameters = holding.follow_env_spaces, holding.set_parameters

    def __init__(
        self,
        policy: Any,
        env: GymEnv | str,
        learning_rate: float | Schedule = _FALLING_RATE,
        *,
        options: Sequence[Option] = (),
        n_discovered: int = 0,
        option_probability: float = 0.9,
        action_noise_probability: float = 0.2,
        discovered_termination: float = 0.1,
        discovery_gamma: float = 0.9,
        orthonormality: float = 0.3,
        buffer_size: int = 100_000,
        batch_size: int = 64,
        target_update_interval: int = 40,
        exploration_fraction: float = 0.02,
        exploration_final_eps: float = 0.3,
        double: bool = True,
        loss_function: str = "l2",
        **kwargs: Any,
    ) -> None:
        if unfit := [name for name in ("noisy", "candidate_key") if kwargs.get(name)]:
            raise ValueError(f"OptionDQN explores by options among fixed actions, and takes no {unfit[0]}.")
        options = checked_options(options)
        super().__init__(**pass_on(OptionDQN, locals()), **kwargs)

    @property
    def option_names(self) -> list[str]:
        """The given options, and then the discovered ones."""
        return holding.names_of(self.options) + [f"discovered {i}" for i in range(self.n_discovered)]

    def option(self, option: int | str, vec_normalize: taking.Normalizer = None) -> Option:
        """A given option, or a frozen copy of a discovered one. ``vec_normalize`` is as for ``export``."""
        return self._options_at([int(holding.option_index(self, option))], vec_normalize)[0]

    def learned_options(self, vec_normalize: taking.Normalizer = None) -> list[Option]:
        """Frozen copies of all discovered options, which share one pass through their network."""
        return self._options_at(range(len(self.options), len(self.option_names)), vec_normalize)

    def _options_at(self, indices: Sequence[int], vec_normalize: taking.Normalizer) -> list[Option]:
        n, ends = len(self.options), self.discovered_termination
        source: Any = max(indices, default=-1) >= n and taking.reading_values(
            self, self.policy.eigenoptions, vec_normalize
        )
        return [
            self.options[i] if i < n else Option(Head(source, partial(greedy_policy, i - n)), ends)
            for i in indices
        ]

    def add_options(self, options: Option | Sequence[Option]) -> None:
        """Give a trained model more options. They follow the given ones, and learn from its buffer too."""
        at, new, n_actions = len(self.options), checked_options(options), self.policy._n_outputs
        holding.give_more(self, new)
        for network in (self.q_net, self.q_net_target):
            rows = (
                slice(None) if self.dueling else slice(-n_actions, None)
            )  # dueling subtracts the mean of all
            head: Any = getattr(network.head, "advantage", network.head)
            growth.grow_layer(head[-1], at, growth.mean_of(rows, len(new)), self.policy.optimizer)
        self._last_state = None

    def _policy_additions(self) -> dict[str, Any]:
        own = {"n_discovered": self.n_discovered, "chances": self._chances}
        return super()._policy_additions() | own | holding.policy_arguments(self)

    @property
    def _chances(self) -> tuple[float, float, float]:
        return self.option_probability, self.action_noise_probability, self.discovered_termination

    # Acting

    def _agent(self) -> Agent:
        return self._current_policy().agent

    def _current_policy(self) -> Any:
        if self.policy.chances != self._chances:  # a new tuple would have a graph check everything again
            self.policy.chances = self._chances
        self.policy.epsilon.fill_(self.exploration_rate)
        return self.policy

    def _acting_module(self) -> Any:
        return self.policy

    def _exported_agent(self, raw_observation: Any) -> Agent:
        return self._current_policy().agent_on(raw_observation)

    def _draw_explorers(self, n: int) -> list[int]:
        return []  # the agent explores, since it knows where a choice is due

    def _predict(self, *inputs: Any) -> Any:  # type: ignore[override]
        self._current_policy()
        return super()._predict(*inputs)

    def _warm_up_action(self) -> np.ndarray:
        self.exploration_rate = 1.0  # until this step ends
        return self._agent_actions()

    def _agent_actions(self) -> np.ndarray:
        actions, columns = super()._agent_actions(), self._last_columns
        starts = columns["option_switched"].numpy(force=True) | np.asarray(self._last_episode_starts, bool)
        self._recent.append((self._last_state[0], starts))  # type: ignore[index]
        if "action_masks" in columns:
            columns["action_mask"] = columns.pop("action_masks")
        return actions

    @cached_property
    def _recent(self) -> deque[Any]:
        return deque(maxlen=_LOGGED_STEPS)

    def _record_diagnostics(self) -> None:
        super()._record_diagnostics()
        if self._recent:
            options, starts = map(np.concatenate, zip(*self._recent, strict=True))
            holding.record_use(self, options, int(starts.sum()))

    # Training

    def _check_options(self) -> dict[str, Any]:
        return super()._check_options() | {"keeps_finals": True}

    def _buffer_settings(self) -> tuple[Any, ...]:
        return ("options",) if self.option_names else ()

    def _declare_columns(self, buffer: IndexedReplayBuffer) -> None:
        if self._masks_from_env:
            n = self.policy._n_outputs
            buffer.declare(
                action_masks=Column("action_mask", bool, (n,), lambda x: np.ones((len(x), n), bool))
            )

    def _batch_entries(self, buffer: IndexedReplayBuffer, draw: Draw) -> dict[Any, Any]:
        """Options are asked about each batch, so a buffer serves whatever options a model has."""
        entries = super()._batch_entries(buffer, draw)
        if self.options:
            now, following = (buffer.observations_at(*draw.first, following=flag) for flag in (False, True))
            is_dict = isinstance(now, dict)
            both = (
                {key: np.concatenate([now[key], following[key]]) for key in now}
                if is_dict
                else np.concatenate([now, following])
            )
            advice = self.policy.advice(
                observation_tensors(both, self.observation_space, (-1,), "cpu"), is_raw=True
            )
            for key, part in zip(ADVICE_KEYS, advice, strict=True):
                entries[key], entries["next", key] = part.chunk(2)
        return entries

    def _loss_parts(self) -> dict[str, Any]:
        names = ("representation", "eigenoptions", "eigenoptions_target", "options")
        return (
            super()._loss_parts()
            | {name: getattr(self.policy, name) for name in names}
            | {"kind": OptionDQNLoss}
        )

    @staticmethod
    def _build_loss(kind: Any, network: Any, target: Any, noisy: bool, mask_key: Any, **parts: Any) -> Any:  # type: ignore[override]
        representation, heads, heads_target = map(
            parts.pop, ("representation", "eigenoptions", "eigenoptions_target")
        )
        return kind(
            LiveNetwork(network, ["observation"], ["option_value"], target, noisy=noisy),
            representation and LiveNetwork(representation, ["observation"], ["representation"]),
            heads and LiveNetwork(heads, ["observation"], ["eigenoption_value"], heads_target),
            n_given=len(parts.pop("options")),
            action_mask_key=batch_key(mask_key),
            **parts,
        )

    def _loss_coefficients(self) -> dict[str, float]:
        names = ("discovered_termination", "discovery_gamma", "orthonormality")
        return super()._loss_coefficients() | {name: getattr(self, name) for name in names}
