"""Acting on a belief about the task."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rl_plugins.modules.agents.protocol import Agent, Decision, Layout, Mask, State
from rl_plugins.modules.context_encoders import ContextEncoder


@dataclass(unsafe_hash=True)
class BeliefAgent(Agent):
    """PEARL's: every transition adds to a belief, from which each episode draws one latent z.

    Args:
        policy: from an observation, z, ``deterministic`` and a mask to an action. None where a later module
            acts on z.
        redraws: whether ``act`` draws z where an episode starts. If not, the caller does that with ``draw``.
    """

    encoder: ContextEncoder
    policy: Callable[[Any, Tensor, bool, Mask], Tensor] | None = None
    redraws: bool = True

    @property
    def traceable(self) -> bool:  # type: ignore[override]
        return not self.redraws

    def state_layout(self) -> Layout:
        encoder, dtype = self.encoder, self.encoder.prior_belief().dtype
        return {"task_belief": ((encoder.belief_size,), dtype), "task_latent": ((encoder.latent_dim,), dtype)}

    def draw(self, belief: Tensor, deterministic: bool) -> Tensor:
        """z for a new episode: a draw from the posterior, or its mean."""
        mean, variance = self.encoder.posterior(belief)
        return mean if deterministic else self.encoder.sample(mean, variance)

    def episode_latent(self, state: State, is_first: Tensor, deterministic: bool) -> Tensor:
        """The state's z or, where an episode starts, a new one."""
        belief, latent = state
        if self.redraws and (torch.compiler.is_compiling() or is_first.any()):
            return torch.where(is_first.unsqueeze(-1), self.draw(belief, deterministic), latent)
        return latent

    def act(
        self, observation: Any, state: State, is_first: Tensor, deterministic: bool = False, mask: Mask = None
    ) -> Decision:
        assert self.policy is not None
        latent = self.episode_latent(state, is_first, deterministic)
        return Decision(self.policy(observation, latent, deterministic, mask), (state[0], latent), {})

    def observe(self, state: State, transition: TensorDictBase) -> State:
        """Takes one step for each belief, or a run of them. It skips those whose ``is_context`` is false."""
        belief, latent = state
        device = self.encoder.prior_belief().device  # an environment's transform may be on another
        transition = transition.to(device)
        rows, is_context = self.encoder.features(transition), transition.get("is_context", None)
        rows = rows.unsqueeze(-2) if rows.ndim == belief.ndim else rows
        mask = None if is_context is None else is_context.reshape(rows.shape[:-1])
        return self.encoder.update(belief.to(device), rows, mask).to(belief.device), latent
