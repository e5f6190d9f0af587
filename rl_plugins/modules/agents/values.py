"""Acting on action values: of one network, of an ensemble, and within reward bounds."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torchrl.envs import ExplorationType, set_exploration_type

from rl_plugins.functional import (
    epsilon_greedy,
    masked_argmax,
    mean_plus_std,
    member_values,
    random_choice,
    safe_action,
    vote_scores,
)
from rl_plugins.functional.bounds import select_bound
from rl_plugins.functional.safety import best_actions, probes, safe_set
from rl_plugins.modules.agents.protocol import Agent, Decision, Layout, Mask, State
from rl_plugins.modules.safety.critic import Verdict
from rl_plugins.modules.values.q_networks import resample_noise


@dataclass(unsafe_hash=True)
class GreedyAgent(Agent):
    """Takes the best action by ``network``'s ``[*, actions]`` values or, given ``epsilon``, may explore."""

    network: Callable[[Any], Tensor]
    epsilon: float | None = None

    def act(
        self, observation: Any, state: State, is_first: Tensor, deterministic: bool = False, mask: Mask = None
    ) -> Decision:
        values = self.network(observation)
        if deterministic or self.epsilon is None:
            return Decision(masked_argmax(values, mask), state, {})
        return Decision(epsilon_greedy(values, self.epsilon, mask), state, {})


@dataclass(unsafe_hash=True)
class EnsembleAgent(Agent):
    """Takes the best action by ``network``'s ``[*, members, actions]`` values.

    Args:
        follows_member: explore by following one random member, which is the state, for a whole episode.
        pool: how the members decide otherwise: by ``"vote"``, or by their ``"mean"`` + κ·std.
        bound: for ``[*, 3 * members, actions]`` values, the bound whose heads are the members.
    """

    network: Callable[[Any], Tensor]
    follows_member: bool
    pool: Literal["vote", "mean"]
    kappa: float | Tensor = 0.0
    bound: str | None = None

    def state_layout(self) -> Layout:
        return {"member": ((), torch.long)}

    def act(
        self, observation: Any, state: State, is_first: Tensor, deterministic: bool = False, mask: Mask = None
    ) -> Decision:
        scores, state = self.scores(observation, state, is_first, deterministic, mask)
        return Decision(masked_argmax(scores, mask), state, {})

    def scores(
        self, observation: Any, state: State, is_first: Tensor, deterministic: bool, mask: Mask
    ) -> tuple[Tensor, State]:
        """One score for each action, and the new state."""
        values = self.network(observation)
        if self.bound is not None:
            values = select_bound(values, self.bound)
        if self.follows_member and not deterministic:
            scores, member = member_values(values, state[0], is_first)
            return scores, (member,)
        return vote_scores(values, mask) if self.pool == "vote" else mean_plus_std(values, self.kappa), state


@dataclass(unsafe_hash=True)
class SafeAgent(Agent):
    """Lets ``ensemble`` choose among the actions whose lower reward bound reaches ``threshold``.

    With probability ``epsilon`` it takes the one of those with the widest reward interval instead.

    Args:
        reward_bounds: from an observation and its batch shape to each action's lower and upper bound.
        probe: as for ``safe_action``.
    """

    ensemble: EnsembleAgent
    reward_bounds: Callable[[Any, torch.Size], tuple[Tensor, Tensor]]
    threshold: float
    epsilon: float | Tensor
    probe: bool = False
    column_keys = ("n_safe",)
    traceable = False  # the GP's size changes as it learns

    def state_layout(self) -> Layout:
        return self.ensemble.state_layout()

    def act(
        self, observation: Any, state: State, is_first: Tensor, deterministic: bool = False, mask: Mask = None
    ) -> Decision:
        scores, state = self.ensemble.scores(observation, state, is_first, deterministic, mask)
        lower, upper = (
            bound.to(scores.device) for bound in self.reward_bounds(observation, scores.shape[:-1])
        )
        epsilon = 0.0 if deterministic else self.epsilon
        action = safe_action(scores, lower, upper, self.threshold, epsilon, mask, probe=self.probe)
        return Decision(action, state, {"n_safe": safe_set(lower, self.threshold, mask).sum(-1)})


@dataclass(unsafe_hash=True)
class ShieldedAgent(Agent):
    """Lets ``agent`` choose among the actions that a ``SafetyCritic`` allows, or explores among them.

    Args:
        judge: from an observation, its mask and whether the agent is exploring, to the critic's verdict.
        epsilon: the chance of exploring.
        seeks_doubt: explore the action that the critic knows least, instead of any.
        probe: as for ``safe_action``. It needs a verdict on single steps.
    """

    agent: Agent
    judge: Callable[[Any, Mask, bool], Verdict]
    epsilon: float
    seeks_doubt: bool
    probe: bool = False
    column_keys = ("n_safe",)
    traceable = False

    def state_layout(self) -> Layout:
        return self.agent.state_layout()

    def act(
        self, observation: Any, state: State, is_first: Tensor, deterministic: bool = False, mask: Mask = None
    ) -> Decision:
        margins, safe, allowed, doubt = (
            x.to(is_first.device) for x in self.judge(observation, mask, not deterministic)
        )
        action, state, columns = self.agent.act(observation, state, is_first, deterministic, allowed)
        if self.epsilon and not deterministic:
            if self.probe:
                allowed = allowed | probes(margins, doubt, safe, mask)
            other = random_choice(best_actions(doubt, allowed) if self.seeks_doubt else allowed)
            action = torch.where(torch.rand(action.shape, device=action.device) < self.epsilon, other, action)
        n_safe = safe.sum(-1)
        return Decision(action, state, {"n_safe": torch.minimum(n_safe, columns.get("n_safe", n_safe))})


@dataclass(unsafe_hash=True)
class NoisyAgent(Agent):
    """``agent``, with new noise in ``network``'s noisy layers at every step, or none if deterministic."""

    agent: Agent
    network: nn.Module

    @property
    def traceable(self) -> bool:  # type: ignore[override]
        return self.agent.traceable

    @property
    def column_keys(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.agent.column_keys

    def state_layout(self) -> Layout:
        return self.agent.state_layout()

    def act(
        self, observation: Any, state: State, is_first: Tensor, deterministic: bool = False, mask: Mask = None
    ) -> Decision:
        if not deterministic:
            resample_noise(self.network)
        mode = ExplorationType.DETERMINISTIC if deterministic else ExplorationType.RANDOM
        with set_exploration_type(mode, thread_local=True):
            return self.agent.act(observation, state, is_first, deterministic, mask)
