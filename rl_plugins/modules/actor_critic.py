"""An actor and a state-value critic on shared features, for any kind of action."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from gymnasium import spaces
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Normal

from rl_plugins._util.spaces import action_sizes
from rl_plugins.functional import pick
from rl_plugins.functional.acting import by_part, draw_index, mask_scores
from rl_plugins.functional.policy_gradient import categorical_entropy
from rl_plugins.functional.tensors import require_shape
from rl_plugins.modules.agents.protocol import Agent, Decision, Mask, State
from rl_plugins.modules.agents.recurrent import RecurrentAgent
from rl_plugins.modules.memory import Memory

ACTOR_GAIN = 0.01  # of the last layer, so that the first policy is nearly uniform


class GaussianActor(nn.Module):
    """A mean from ``layers``, and a learned σ, which may also read the input of the last layer."""

    def __init__(self, layers: nn.Sequential, log_std_init: float, state_dependent_std: bool) -> None:
        super().__init__()
        self.hidden, self.mean = layers[:-1], layers[-1]
        n_actions, width = self.mean.weight.shape  # type: ignore[misc]
        self.log_std = nn.Parameter(torch.full((n_actions,), float(log_std_init)))
        self.log_std_weight = nn.Parameter(torch.zeros(width, n_actions)) if state_dependent_std else None

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        hidden, weight = self.hidden(features), self.log_std_weight
        log_std = self.log_std if weight is None else self.log_std + hidden @ weight
        mean = self.mean(hidden)
        return mean, log_std.exp().expand_as(mean)


class ActionDistribution:
    """The distribution that an actor's outputs stand for, over a batch of one dimension."""

    def __init__(self, outputs: Any, space: spaces.Space, mask: Mask) -> None:
        self.shape, self.sizes = space.shape or (), action_sizes(space)
        self.gaussian: Any = None
        if not self.sizes:
            if isinstance(outputs, Tensor):
                raise TypeError("For continuous actions, the actor must return the Gaussian's mean and σ.")
            require_shape("the actor's mean", outputs[0], (outputs[0].shape[0], spaces.flatdim(space)))
            self.gaussian = Normal(outputs[0], outputs[1], validate_args=False)
            return
        require_shape("the actor's logits", outputs, (outputs.shape[0], spaces.flatdim(space)))
        if isinstance(space, spaces.MultiBinary):  # each logit is that of a 1
            outputs = torch.stack([torch.zeros_like(outputs), outputs], -1).flatten(1)
        self.log_probs = by_part(mask_scores(outputs, mask), self.sizes).log_softmax(-1)

    def choose(self, deterministic: bool) -> Tensor:
        if self.gaussian is not None:
            return self.gaussian.mean if deterministic else self.gaussian.sample()
        index = self.log_probs.argmax(-1) if deterministic else draw_index(self.log_probs.exp())
        return index.reshape(-1, *self.shape)

    def log_prob(self, action: Tensor) -> Tensor:
        action = action.reshape(action.shape[0], -1)
        return (pick(self.log_probs, action) if self.sizes else self.gaussian.log_prob(action)).sum(-1)

    def entropy(self) -> Tensor:
        return (categorical_entropy(self.log_probs) if self.sizes else self.gaussian.entropy()).sum(-1)

    def as_torch(self) -> Distribution:
        return Categorical(logits=self.log_probs, validate_args=False) if self.sizes else self.gaussian


@dataclass
class SamplingAgent(Agent):
    """Draws from the distribution that ``actor`` gives, and keeps the action's log-probability."""

    actor: Callable[[Any], Any]
    action_space: Any
    column_keys = ("action_log_prob",)

    def act(
        self, observation: Any, state: State, is_first: Tensor, deterministic: bool = False, mask: Mask = None
    ) -> Decision:
        distribution = ActionDistribution(self.actor(observation), self.action_space, mask)
        action = distribution.choose(deterministic)
        return Decision(action, state, {"action_log_prob": distribution.log_prob(action)})


class ActorCritic(TensorDictModuleBase):
    """Both the actor and the critic of a ``ClipPPOLoss`` or an ``A2CLoss``.

    Args:
        features: reads a batch of observations for ``actor`` and ``critic``.
        actor: gives the logits, end to end for an action of several parts; or the Gaussian's mean and σ.
        critic: gives ``[batch, 1]`` values.
        memory: stands between the features and those two.
        mask_key: where a batch has the valid actions, if anywhere.
    """

    dist_sample_keys = ("action",)
    log_prob_keys = ("action_log_prob",)

    def __init__(
        self,
        features: nn.Module,
        actor: nn.Module,
        critic: nn.Module,
        action_space: spaces.Space,
        memory: Memory | None,
        mask_key: NestedKey,
    ) -> None:
        super().__init__()
        self.features, self.memory, self.actor, self.critic = features, memory, actor, critic
        self.action_space, self.mask_key = action_space, mask_key
        self.in_keys, self.out_keys = ["observation", *["memory"] * (memory is not None)], ["state_value"]

    @property
    def agent(self) -> Agent:
        if self.memory is None:
            return SamplingAgent(self._policy, self.action_space)
        return RecurrentAgent(
            self._remember, self.memory.state_size, SamplingAgent(self.actor, self.action_space)
        )

    def _policy(self, observation: Any) -> Any:
        return self.actor(self.features(observation))

    def _remember(self, observation: Any, memory: Tensor) -> tuple[Tensor, Tensor]:
        features = self.features(observation)
        for_actor, _, following = self.memory(features, features, memory)  # type: ignore[misc]
        return for_actor, following

    def _inputs(self, steps: TensorDictBase) -> tuple[Any, Any]:
        """What the actor and the critic read, with one batch dimension."""
        features = self.features(_rows(steps, "observation"))
        if self.memory is None:
            return features, features
        features = features.reshape(*steps.shape, -1)
        for_actor, for_critic, _ = self.memory(
            features, features, steps["memory"], steps.get("continues", None)
        )
        return for_actor.flatten(0, -2), for_critic.flatten(0, -2)

    def _distribution(self, inputs: Any, steps: TensorDictBase) -> ActionDistribution:
        mask = _rows(steps, self.mask_key)
        return ActionDistribution(
            self.actor(inputs), self.action_space, None if mask is None else mask.bool()
        )

    def _value(self, inputs: Any, steps: TensorDictBase) -> Tensor:
        require_shape("the critic's output", value := self.critic(inputs), (steps.shape.numel(), 1))
        return value.reshape(steps.shape)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return tensordict.set(
            "state_value", self._value(self._inputs(tensordict)[1], tensordict).unsqueeze(-1)
        )

    def evaluate_actions(self, steps: TensorDictBase) -> tuple[Tensor, Tensor, Tensor]:
        """Each step's value, its action's log-probability, and the policy's entropy."""
        for_actor, for_critic = self._inputs(steps)
        distribution = self._distribution(for_actor, steps)
        log_prob, entropy = distribution.log_prob(_rows(steps, "action")), distribution.entropy()
        return self._value(for_critic, steps), log_prob.reshape(steps.shape), entropy.reshape(steps.shape)

    def distributions(self, steps: TensorDictBase) -> Sequence[Distribution]:
        """The policy at ``steps``, as independent parts."""
        return [self._distribution(self._inputs(steps)[0], steps).as_torch()]


def _rows(steps: TensorDictBase, key: NestedKey) -> Any:
    """An entry with one batch dimension, as plain modules take it."""
    value, last = steps.get(key, None), steps.ndim - 1
    if value is None or isinstance(value, Tensor):
        return value if value is None else value.flatten(0, last)
    return {name: part.flatten(0, last) for name, part in value.items()}
