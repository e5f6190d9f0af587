"""What ``PPO`` and ``A2C`` share: SB3's policies and rollout buffer, and batches from it."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor
from torch.distributions import Distribution
from torchrl.modules.distributions.utils import has_analytic_kl

from rl_plugins.learner.batch import FlatBatch
from rl_plugins.modules import Agent
from rl_plugins.sb3.actor_critic.logs import TrainingLog
from rl_plugins.sb3.actor_critic.policies import CnnPolicy, MlpPolicy, MultiInputPolicy
from rl_plugins.sb3.common.acting import PolicyAgent, forget_last_pass
from rl_plugins.sb3.common.arguments import by_name
from rl_plugins.sb3.common.on_policy import OnPolicy
from rl_plugins.sb3.common.policy import prefer_fast_steps
from rl_plugins.sb3.common.rollout_buffers import Step, add_to
from rl_plugins.sb3.common.tensors import as_tensors, observation_leaves


class ActorCritic(OnPolicy):
    """Acts with any ``ActorCriticPolicy``, and leaves returns and advantages to SB3's buffer."""

    _action_spaces = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
    _unsaved = (*OnPolicy._unsaved, "_log")
    policy_aliases = by_name(MlpPolicy, CnnPolicy, MultiInputPolicy)
    normalize_advantage: bool
    _log: TrainingLog | None = None

    def _setup_model(self) -> None:
        self._check_setup()
        super()._setup_model()
        prefer_fast_steps(self.policy.optimizer)

    def _agent(self) -> Agent:
        return PolicyAgent(self.policy, ("values", "log_probs"))

    def _loss_coefficients(self) -> dict[str, float]:
        return {"entropy_coeff": self.ent_coef, "critic_coeff": self.vf_coef}

    def _store_step(self, buffer: Any, step: Step) -> None:
        """SB3's buffer treats every end as terminal, so it expects γV(final observation) in the reward."""
        for env in step.dones.nonzero()[0]:
            final = step.infos[env].get("terminal_observation")
            if final is not None and step.infos[env].get("TimeLimit.truncated", False):
                with self._timed("acting"):
                    value = self._values(self.policy.obs_to_tensor(final)[0])
                    step.rewards[env] += (self.gamma * value).item()
        add_to(buffer, step, *step.columns.values())

    def _end_rollout(self, buffer: Any) -> dict[str, Any]:
        values = self._values(as_tensors(deepcopy(self._last_obs), self.device))
        buffer.compute_returns_and_advantage(last_values=values, dones=self._last_episode_starts)
        return {"values": values}

    @torch.no_grad()
    def _values(self, observation: Any) -> Tensor:
        return self.policy.predict_values(observation)

    def _batches(self, size: int | None) -> Iterator[FlatBatch]:
        for sample in self.rollout_buffer.get(size):
            entries = {
                **observation_leaves(sample.observations),
                "action": self._as_scored(sample.actions),
                "action_log_prob": sample.old_log_prob,
                "state_value": sample.old_values,
                "advantage": sample.advantages,
                "value_target": sample.returns,
            }
            yield FlatBatch(entries, (len(sample.actions),))

    def _as_scored(self, actions: Tensor) -> Tensor:
        """The buffer's actions as ``evaluate_actions`` takes them."""
        return actions.long().flatten() if isinstance(self.action_space, spaces.Discrete) else actions

    def _policy_parts(self, observations: Any, rows: slice) -> Sequence[Distribution]:
        buffer = self.rollout_buffer
        actions = buffer.to_torch(buffer.actions.reshape(-1, buffer.action_dim)[rows].astype("float32"))
        forget_last_pass(self.policy)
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
