"""What ``PPO`` and ``A2C`` share under SB3: its policies, and filling its rollout buffer."""

from copy import deepcopy
from functools import cached_property
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from rl_plugins._util.library_code import is_library_code
from rl_plugins._util.tensors import as_tensor, as_tensors
from rl_plugins.learner.gradients import prefer_fast_steps
from rl_plugins.modules import Agent
from rl_plugins.modules.memory import Memory
from rl_plugins.sb3.actor_critic.policies import COLUMNS, CnnPolicy, MlpPolicy, MultiInputPolicy, PolicyView
from rl_plugins.sb3.actor_critic.recurrent import CnnLstmPolicy, MlpLstmPolicy, MultiInputLstmPolicy
from rl_plugins.sb3.actor_critic.rollouts import BufferRollout
from rl_plugins.sb3.common.acting import Actor, PolicyAgent, forget_last_pass
from rl_plugins.sb3.common.arguments import by_name
from rl_plugins.sb3.common.buffers.rollout_buffers import Step, add_to
from rl_plugins.sb3.common.on_policy import OnPolicy
from rl_plugins.sb3.common.views import NetworksView

_CONTRIB_POLICIES = {
    "MaskableActorCriticPolicy": MlpPolicy,
    "MaskableActorCriticCnnPolicy": CnnPolicy,
    "MaskableMultiInputActorCriticPolicy": MultiInputPolicy,
}


class _Networks(NetworksView):
    """Any ``ActorCriticPolicy`` is the recipe's ``actor_critic``."""

    _view: PolicyView | None = None

    @property
    def actor_critic(self) -> PolicyView:
        if self._view is None or self._view.policy is not self.model.policy:
            self._view = PolicyView(self.model.policy)
        return self._view

    @property
    def agent(self) -> Agent:
        policy = self.model.policy
        return policy.agent if isinstance(policy, MlpLstmPolicy) else PolicyAgent(policy, COLUMNS, policy)

    @property
    def memory(self) -> Memory | None:
        return policy.memory if isinstance(policy := self.model.policy, MlpLstmPolicy) else None


class ActorCritic(OnPolicy):
    """Acts with any ``ActorCriticPolicy``, and leaves returns and advantages to SB3's buffer.

    Masks and memories are kept beside that buffer, so that it can be any subclass of SB3's.
    """

    _networks_view = _Networks
    _unsaved: ClassVar[tuple[str, ...]] = ("_critic", "_columns", "_columns_unread")
    policy_aliases = by_name(
        MlpPolicy, CnnPolicy, MultiInputPolicy, MlpLstmPolicy, CnnLstmPolicy, MultiInputLstmPolicy
    )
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

    def learn(self, *args: Any, use_masking: bool | None = None, **kwargs: Any) -> Self:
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

    def _replay(self) -> BufferRollout:
        return BufferRollout(self.rollout_buffer, self._columns or {})

    def train(self) -> None:
        self._columns_unread = False
        super().train()
        if (log_std := getattr(self.policy, "log_std", None)) is not None:
            self.logger.record("train/std", log_std.detach().exp().mean().item())

    def __getstate__(self) -> dict[str, Any]:
        forget_last_pass(self.policy)  # it holds the last update's graph, which cannot be copied
        return super().__getstate__()
