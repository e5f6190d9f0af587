"""What ``PPO`` and ``A2C`` share: SB3's policies and rollout buffer, and batches from it."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from functools import cached_property
from typing import Any, ClassVar, TypeVar

import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from torch import Tensor
from torch.distributions import Distribution
from torchrl.modules.distributions.utils import has_analytic_kl

from rl_plugins._stock import is_library_code, is_untouched
from rl_plugins._util.batch import FlatBatch, as_tensordict
from rl_plugins._util.tensors import as_tensor, as_tensors, observation_leaves, observation_tensors
from rl_plugins.learner.gradients import prefer_fast_steps
from rl_plugins.modules import Agent
from rl_plugins.sb3.actor_critic.logs import TrainingLog
from rl_plugins.sb3.actor_critic.policies import (
    COLUMNS,
    CnnPolicy,
    MlpPolicy,
    MultiInputPolicy,
    evaluate_sequences,
)
from rl_plugins.sb3.actor_critic.recurrent import CnnLstmPolicy, MlpLstmPolicy, MultiInputLstmPolicy
from rl_plugins.sb3.common.acting import Actor, PolicyAgent, forget_last_pass
from rl_plugins.sb3.common.arguments import by_name
from rl_plugins.sb3.common.on_policy import OnPolicy
from rl_plugins.sb3.common.rollout_buffers import Step, add_to, sequences

Self = TypeVar("Self", bound="ActorCritic")
_CONTRIB_POLICIES = {
    "MaskableActorCriticPolicy": MlpPolicy,
    "MaskableActorCriticCnnPolicy": CnnPolicy,
    "MaskableMultiInputActorCriticPolicy": MultiInputPolicy,
}
_MOST_COPIED = 2**26  # bytes


class ActorCritic(OnPolicy):
    """Acts with any ``ActorCriticPolicy``, and leaves returns and advantages to SB3's buffer.

    Masks and memories are kept beside that buffer, so that it can be any subclass of SB3's.
    """

    _action_spaces = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
    _unsaved: ClassVar[tuple[str, ...]] = ("_log", "_critic", "_columns", "_columns_unread")
    policy_aliases = by_name(
        MlpPolicy, CnnPolicy, MultiInputPolicy, MlpLstmPolicy, CnnLstmPolicy, MultiInputLstmPolicy
    )
    normalize_advantage: bool
    _log: TrainingLog | None = None
    _columns: Any = None
    _columns_unread = False

    def _setup_model(self) -> None:
        self._replace_contrib_classes()
        self._check_setup()
        given, additions = self.policy_kwargs, self._policy_arguments()
        if additions and not issubclass(self.policy_class, MlpPolicy):
            raise TypeError(
                f"For {sorted(additions)}, the policy must subclass {MlpPolicy.__module__}.MlpPolicy."
            )
        self.policy_kwargs = given | additions
        try:
            super()._setup_model()
        finally:
            self.policy_kwargs = given
        prefer_fast_steps(self.policy.optimizer)

    def _replace_contrib_classes(self) -> None:
        """sb3-contrib's maskable policies have the same weights as ours. Its others have not."""
        kind = self.policy_class
        if not any(base.__module__.startswith("sb3_contrib.") for base in kind.__mro__):
            return
        if not kind.__module__.startswith("sb3_contrib.") or kind.__name__ not in _CONTRIB_POLICIES:
            raise TypeError(
                f"{kind.__name__} needs sb3-contrib's own algorithms. Here, 'MlpPolicy' obeys action masks, "
                "and 'MlpLstmPolicy' has a memory."
            )
        self.policy_class = _CONTRIB_POLICIES[kind.__name__]
        if getattr(self.rollout_buffer_class, "__module__", "").startswith("sb3_contrib."):  # a saved model
            self.rollout_buffer_class, self._masks_from_env = None, True

    def learn(self: Self, *args: Any, use_masking: bool | None = None, **kwargs: Any) -> Self:
        """Train for ``total_timesteps``, and return the model. It takes SB3's arguments.

        Args:
            use_masking: as in sb3-contrib, True requires action masks, and False ignores them in this call.
        """
        if use_masking is None:
            return super().learn(*args, **kwargs)
        usual, self.use_masking = self.use_masking, use_masking
        had_masks, self._masks_from_env = self._masks_from_env, self.action_mask_key is None
        try:
            return super().learn(*args, **kwargs)
        finally:
            self.use_masking = usual or use_masking
            self._masks_from_env = had_masks if self._checked_env is None else self._checked_env.has_masks

    def _maybe_recommend_cpu(self, mlp_class_name: str = "ActorCriticPolicy") -> None:
        super()._maybe_recommend_cpu("MlpPolicy" if self.policy_class is MlpPolicy else mlp_class_name)

    def _agent(self) -> Agent:
        policy = self.policy
        return policy.agent if isinstance(policy, MlpLstmPolicy) else PolicyAgent(policy, COLUMNS, policy)

    def _start_rollout(self, buffer: Any, n_steps: int) -> None:
        if self._columns_unread and not is_library_code(type(self).train):
            raise TypeError(
                f"{type(self).__name__}.train() scores actions without the {' and '.join(self._columns)} "
                "that they were chosen with. Have it call super().train(), or mask through action_mask_key."
            )
        kept = {"action_masks": self._masks_from_env, "memory": isinstance(self.policy, MlpLstmPolicy)}
        self._columns, self._columns_unread = {name: [] for name, is_kept in kept.items() if is_kept}, False
        if self._columns and not is_library_code(buffer.get):
            raise TypeError(
                f"{type(buffer).__name__}.get() would leave out the {' and '.join(self._columns)}. Use SB3's "
                "own get(), or mask through action_mask_key."
            )
        buffer.reset()

    def _loss_coefficients(self) -> dict[str, float]:
        return {"entropy_coeff": self.ent_coef, "critic_coeff": self.vf_coef}

    def _store_step(self, buffer: Any, step: Step) -> None:
        """SB3's buffer treats every end as terminal, so it expects γV(final observation) in the reward."""
        for env in step.dones.nonzero()[0]:
            final = step.infos[env].get("terminal_observation")
            if final is not None and step.infos[env].get("TimeLimit.truncated", False):
                with self._timed("acting"):
                    memory = [step.columns["next_memory"][env, None]] if "memory" in self._columns else []
                    value = self._values(self.policy.obs_to_tensor(final)[0], *memory)
                    step.rewards[env] += (self.gamma * value).item()
        add_to(buffer, step, step.columns["values"], step.columns["log_probs"])
        for name, rows in self._columns.items():
            rows.append(step.columns[name].to(self.device, copy=True))

    def _end_rollout(self, buffer: Any) -> dict[str, Any]:
        if memory := [as_tensor(part, self.device) for part in self._last_state or ()]:
            values = self._values(as_tensors(deepcopy(self._last_obs), self.device), *memory)
        else:
            # Once a rollout is too seldom to repay a compiler.
            critic, mode = PolicyAgent(self.policy.predict_values), "trace" if self._acting_mode else False
            found = self._critic(critic, self.policy, mode, self.device, self._last_obs, (), None, None)  # type: ignore[arg-type]
            values = as_tensor(found.actions, self.device)
        self._columns_unread = bool(self._columns)
        buffer.compute_returns_and_advantage(last_values=values, dones=self._last_episode_starts)
        return {"values": values}

    @cached_property
    def _critic(self) -> Actor:
        return Actor(self.observation_space)

    @torch.no_grad()
    def _values(self, observation: Any, *memory: Tensor) -> Tensor:
        return self.policy.predict_values(observation, *memory)

    def _rollout(self) -> FlatBatch:
        """The steps so far, ``[time, env]``, with their masks and memories."""
        buffer, device = self.rollout_buffer, self.device
        shape = (buffer.buffer_size, buffer.n_envs)
        actions = as_tensor(buffer.actions.astype("float32"), device)
        arrays = {
            **observation_leaves(
                observation_tensors(buffer.observations, self.observation_space, shape, device)
            ),
            "action": actions[..., 0].long() if isinstance(self.action_space, spaces.Discrete) else actions,
            "action_log_prob": buffer.log_probs,
            "state_value": buffer.values,
            "advantage": buffer.advantages,
            "value_target": buffer.returns,
            "is_init": buffer.episode_starts > 0,
            **{name: torch.stack(rows) for name, rows in self._columns.items()},
        }
        n = buffer.size()
        return FlatBatch({key: as_tensor(x, device)[:n] for key, x in arrays.items()}, (n, buffer.n_envs))

    def _batches(self, size: int | None) -> Iterator[FlatBatch]:
        if self._columns:
            self._columns_unread = False
            length = self.policy.memory.sequence_length if "memory" in self._columns else 1  # type: ignore[union-attr]
            yield from sequences(self._rollout(), size, length)  # type: ignore[arg-type]
            return
        # SB3's buffers shuffle the same whatever the size, and slices of one copy cost less than many copies.
        buffer = self.rollout_buffer
        is_sliced = is_untouched(buffer, RolloutBuffer) and buffer.observations.nbytes < _MOST_COPIED
        for sample in buffer.get(None if is_sliced else size):
            entries = {
                **observation_leaves(sample.observations),
                "action": self._as_scored(sample.actions),
                "action_log_prob": sample.old_log_prob,
                "state_value": sample.old_values,
                "advantage": sample.advantages,
                "value_target": sample.returns,
            }
            if not (is_sliced and size):
                yield FlatBatch(entries, (len(sample.actions),))
                continue
            for parts in zip(*(leaf.split(size) for leaf in entries.values()), strict=True):
                yield FlatBatch(dict(zip(entries, parts, strict=True)), (len(parts[0]),))

    def _as_scored(self, actions: Tensor) -> Tensor:
        """The buffer's actions as ``evaluate_actions`` takes them."""
        return actions.long().flatten() if isinstance(self.action_space, spaces.Discrete) else actions

    def _policy_parts(self, observations: Any, rows: slice) -> Sequence[Distribution]:
        buffer = self.rollout_buffer
        forget_last_pass(self.policy)
        if self._columns and not buffer.generator_ready:
            evaluate_sequences(self.policy, as_tensordict(self._rollout()).reshape(-1)[rows])
        else:
            actions = buffer.to_torch(buffer.actions.reshape(-1, buffer.action_dim)[rows].astype("float32"))
            self.policy.evaluate_actions(observations, self._as_scored(actions))
        found = getattr(getattr(self.policy, "action_dist", None), "distribution", None)
        parts: list[Any] = found if isinstance(found, list) else [found]
        # A custom policy may use a distribution for which torch knows no KL.
        return parts if all(isinstance(x, Distribution) and has_analytic_kl(x, x) for x in parts) else []

    def _record_diagnostics(self) -> None:
        super()._record_diagnostics()
        if self._log is not None:
            self._log.record(self, self._policy_parts)

    def __getstate__(self) -> dict[str, Any]:
        forget_last_pass(self.policy)  # it holds the last update's graph, which cannot be copied
        return super().__getstate__()
