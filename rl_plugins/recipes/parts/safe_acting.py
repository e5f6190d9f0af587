"""Keeping actions and targets to what is safe: by the bounds of rewards or of costs, or by a shield."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_plugins._util.observations import count_observations
from rl_plugins.data.transitions import Transitions
from rl_plugins.modules import Agent, RewardModel, SafetyCritic
from rl_plugins.modules.agents.values import EnsembleAgent, SafeAgent, ShieldedAgent
from rl_plugins.modules.safety.critic import Verdict
from rl_plugins.recipes.parts.gp_inputs import GPInputs


class SafeActing:
    """Judges actions by the present ``settings``, on observations in the environment's own units.

    Args:
        settings: has ``act``, ``beta``, ``safety_threshold``, ``cost_limit`` and ``probe``.
        critic: None where there are no costs.
        retrain_head: teaches the head a new limit. Without it, a head that needs this refuses to judge.
    """

    def __init__(
        self,
        settings: Any,
        inputs: GPInputs,
        rewards: RewardModel,
        critic: SafetyCritic | None,
        retrain_head: Callable[[], None] | None,
    ) -> None:
        self.settings, self.inputs, self.rewards = settings, inputs, rewards
        self._critic, self.retrain_head = critic, retrain_head

    @property
    def critic(self) -> SafetyCritic:
        """The critic, on the present limit and β."""
        if (critic := self._critic) is None:
            raise ValueError("This model has no cost_key, and so knows no costs.")
        vars(critic.costs).update(limit=self.settings.cost_limit, beta=self.settings.beta)
        return critic

    def check_rule(self) -> None:
        """Raise unless there is something to judge by."""
        settings, critic = self.settings, self._critic
        if settings.act == "shield" and (critic is None or critic.head is None):
            raise ValueError(
                "act='shield' needs a safety head, which only a model built with it has trained."
            )
        if settings.safety_threshold is not None:
            self.rewards.require_action_bounds()
        elif critic is None:
            raise ValueError(
                "act='safe' needs safety_threshold, the lowest reward that counts as safe, or a cost_key."
            )

    def refresh_head(self) -> None:
        """Retrain a head that looks ahead for another limit. An export's was fresh when it was copied."""
        is_used = self.settings.act != "safe" and not torch.compiler.is_exporting()
        if is_used and self.retrain_head is not None and self.critic.is_stale:
            self.retrain_head()

    def verdict(
        self, observation: Any, shape: Sequence[int], mask: Tensor | None = None, exploring: bool = False
    ) -> Verdict:
        """The critic's verdict on the costs of a batch of observations of ``shape``."""
        self.refresh_head()
        return self.critic(
            observation, shape, mask, look_ahead=self.settings.act != "safe", exploring=exploring
        )

    def agent(self, chooser: EnsembleAgent, epsilon: float, to_raw: Callable[[Any], Any]) -> Agent:
        """Masks what is not safe, then lets ``chooser`` choose or, with chance ``epsilon``, explores."""
        settings = self.settings

        def bounds(observation: Any, shape: torch.Size) -> tuple[Tensor, Tensor]:
            return self.rewards.action_bounds(to_raw(observation), settings.beta, shape)

        def judge(observation: Any, mask: Tensor | None, exploring: bool) -> Verdict:
            return self.verdict(to_raw(observation), [count_observations(observation)], mask, exploring)

        self.check_rule()
        agent: Agent = chooser
        if settings.safety_threshold is not None:
            agent, epsilon = (
                SafeAgent(chooser, bounds, settings.safety_threshold, epsilon, settings.probe),
                0.0,
            )
        if self._critic is None:
            return agent
        is_one_step = settings.act == "safe"
        return ShieldedAgent(agent, judge, epsilon, is_one_step, is_one_step and settings.probe)

    def allowed_after(self, replay: Transitions, rows: np.ndarray, envs: np.ndarray) -> Any:
        """The actions that the agent could take where some stored steps led."""
        shape, following = torch.Size(rows.shape), self.inputs.observations_at(replay, rows, envs, True)
        mask = self.inputs.next_mask(replay, following, rows, envs)
        if self._critic is not None:
            mask = self.verdict(following, shape, mask).allowed
        if (threshold := self.settings.safety_threshold) is None:
            return mask
        return self.rewards.allowed_actions(following, self.settings.beta, threshold, shape, mask)
