"""Acting on a belief about the task."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from rl_plugins.functional.acting import mask_scores
from rl_plugins.functional.tensors import require_shape
from rl_plugins.modules.agents.gaussian import TanhGaussianAgent
from rl_plugins.modules.agents.protocol import Agent, Decision, Layout, Mask, State
from rl_plugins.modules.agents.values import GreedyAgent
from rl_plugins.modules.meta.belief_encoder import BeliefEncoder, as_encoder
from rl_plugins.modules.meta.change import ChangeTest
from rl_plugins.modules.meta.step_predictor import StepPredictor
from rl_plugins.modules.meta.trial_encoders import TrialEncoder


@dataclass(frozen=True)
class LatentPolicy:
    """SAC's way of acting or, with no actor, DQN's, on networks that read a latent beside the observation."""

    actor: nn.Module | None
    critic: nn.Module
    is_discrete: bool
    epsilon: float

    def __call__(self, observation: Any, latent: Tensor, deterministic: bool, mask: Mask) -> Tensor:
        """Indices, or flat vectors in [-1, 1]."""
        actor = self.actor
        no_flags: Any = None  # these agents do not read is_first
        if actor is None:
            agent: Agent = GreedyAgent(lambda seen: self.critic(seen, latent), self.epsilon)
        elif not self.is_discrete:
            agent = TanhGaussianAgent(lambda seen: actor(seen, latent))
        else:
            logits = mask_scores(actor(observation, latent), mask)
            return logits.argmax(-1) if deterministic else logits.softmax(-1).multinomial(1).squeeze(-1)
        return agent.act(observation, (), no_flags, deterministic, mask).action


@dataclass(unsafe_hash=True)
class TaskAgent(Agent):
    """Every transition adds to a belief, which is the first part of the state.

    Args:
        policy: from an observation, a latent, ``deterministic`` and a mask to an action. None where a later
            module acts on the latent.
        predictor: with one, the task may change, and the belief is as ``ChangeTest`` keeps it.
    """

    encoder: BeliefEncoder
    policy: Callable[[Any, Tensor, bool, Mask], Tensor] | None = None
    predictor: StepPredictor | None = None
    # Whether a step changes how the rest of its own episode is played.
    adapts_within_episodes: ClassVar[bool]

    @staticmethod
    def checked_encoder(module: nn.Module) -> BeliefEncoder:
        """A user's module, as this agent's encoder."""
        return as_encoder(module)

    @staticmethod
    def latent_size(encoder: BeliefEncoder) -> int:
        """The width of what the policy reads of the belief."""
        return encoder.latent_dim

    @property
    def beliefs(self) -> BeliefEncoder | ChangeTest:
        """What makes, moves and reads the first part of the state."""
        return self.encoder if self.predictor is None else ChangeTest(self.encoder, self.predictor)

    def for_one_task(self) -> Self:
        """The agent for a caller who knows that the task stays as it is."""
        return replace(self, predictor=None)

    def surprise(self, state: State) -> Tensor:
        """The evidence that the task has changed. It exceeds 1 at the step where the belief is replaced."""
        if self.predictor is None:
            raise ValueError(
                "Without a StepPredictor there is no surprise. An encoder with rows of its own has none."
            )
        require_shape("belief", belief := state[0], (*belief.shape[:-1], self.beliefs.belief_size))
        return belief[..., -1]

    def state_layout(self) -> Layout:
        return {"task_belief": ((self.beliefs.belief_size,), self.encoder.prior_belief().dtype)}

    def _encoders_part(self, belief: Tensor) -> Tensor:
        return belief[..., : self.encoder.belief_size]

    def observe(self, state: State, transition: TensorDictBase) -> State:
        """Takes one step for each belief, or a run of them. It skips those whose ``is_context`` is false."""
        belief, *others = state
        device = self.encoder.prior_belief().device  # an environment's transform may be on another
        transition = transition.to(device)
        rows, is_context = self.encoder.features(transition), transition.get("is_context", None)
        rows = rows.unsqueeze(-2) if rows.ndim == belief.ndim else rows
        mask = None if is_context is None else is_context.reshape(rows.shape[:-1])
        return self.beliefs.update(belief.to(device), rows, mask).to(belief.device), *others

    def belief_after(self, context: TensorDictBase, start: Tensor | None = None) -> Tensor:
        """The present encoder's belief from a trial's ``context``, after ``start`` or the prior."""
        return self.observe((self.beliefs.prior_belief() if start is None else start,), context)[0]

    def episode_state(self, belief: Tensor, deterministic: bool) -> State:
        """The state for an episode that starts from ``belief``."""
        return (belief,)

    def without_redraws(self) -> "TaskAgent":
        """The agent for a caller that draws any z itself, where an episode starts."""
        return self


@dataclass(unsafe_hash=True)
class PosteriorSamplingAgent(TaskAgent):
    """PEARL's: each episode draws one latent z from the belief.

    Args:
        redraws: whether ``act`` draws z where an episode starts.
    """

    redraws: bool = True
    adapts_within_episodes = False

    @property
    def traceable(self) -> bool:  # type: ignore[override]
        return not self.redraws

    def state_layout(self) -> Layout:
        latent = ((self.encoder.latent_dim,), self.encoder.prior_belief().dtype)
        return super().state_layout() | {"task_latent": latent}

    def draw(self, belief: Tensor, deterministic: bool) -> Tensor:
        """z for a new episode: a draw from the posterior, or its mean."""
        mean, variance = self.encoder.posterior(self._encoders_part(belief))
        return mean if deterministic else self.encoder.sample(mean, variance)

    def episode_state(self, belief: Tensor, deterministic: bool) -> State:
        return belief, self.draw(belief, deterministic)

    def without_redraws(self) -> "PosteriorSamplingAgent":
        return replace(self, redraws=False)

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


@dataclass(unsafe_hash=True)
class BayesAdaptiveAgent(TaskAgent):
    """VariBAD's: every step reads the belief's mean and spread, and nothing is drawn from it."""

    encoder: TrialEncoder
    adapts_within_episodes = True

    @staticmethod
    def checked_encoder(module: nn.Module) -> TrialEncoder:
        if not isinstance(module, TrialEncoder):
            raise TypeError(f"The encoder must be a TrialEncoder, not a {type(module).__name__}.")
        return module

    @staticmethod
    def latent_size(encoder: BeliefEncoder) -> int:
        return 2 * encoder.latent_dim

    def latent(self, belief: Tensor) -> Tensor:
        """What the policy reads of ``belief``."""
        return self.encoder.summary(self._encoders_part(belief))

    def act(
        self, observation: Any, state: State, is_first: Tensor, deterministic: bool = False, mask: Mask = None
    ) -> Decision:
        assert self.policy is not None
        return Decision(self.policy(observation, self.latent(state[0]), deterministic, mask), state, {})
