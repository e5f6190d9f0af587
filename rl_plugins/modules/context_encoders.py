"""From a task's transitions to a belief about its latent z (Rakelly et al. 2019)."""

from collections.abc import Sequence

import torch
from tensordict import NestedKey, TensorDictBase, unravel_key
from torch import Tensor, nn
from torch.nn.functional import one_hot, softplus
from torchrl.modules import MLP

from rl_plugins.functional.task_inference import (
    gated_recurrence,
    gaussian_factor_sums,
    gaussian_product,
    masked_sum,
)
from rl_plugins.functional.tensors import require_shape

_MIN_VARIANCE = 1e-7
# A gate of about 0.02 at the start, so that the recurrent encoder remembers a whole context.
_GATE_BIAS = -4.0


class ContextFeatures(nn.Module):
    """One row for each transition of a TensorDict: s, a, r and, with ``next_observation``, s' - s.

    Args:
        next_observation: needed where tasks differ in their dynamics. The difference shows a small change
            of state more plainly than s' itself.
        n_actions: given this, actions are indices and are one-hot encoded.
        observation_encoder: maps an observation to a vector. It trains with the context encoder.
    """

    def __init__(
        self,
        next_observation: bool = False,
        *,
        n_actions: int | None = None,
        observation_encoder: nn.Module | None = None,
        observation_key: NestedKey = "observation",
        action_key: NestedKey = "action",
        reward_key: NestedKey = "reward",
    ) -> None:
        super().__init__()
        self.n_actions = n_actions
        self.observation_encoder = observation_encoder or nn.Identity()
        keys = [observation_key, action_key, ("next", reward_key)]
        self.in_keys = [unravel_key(key) for key in keys + [("next", observation_key)] * next_observation]

    def forward(self, transitions: TensorDictBase) -> Tensor:
        observation, action, reward, *following = (transitions[key] for key in self.in_keys)
        state = self.observation_encoder(observation)
        shape = state.shape[:-1]
        if self.n_actions is not None:
            require_shape(self.in_keys[1], action, shape, (*shape, 1))
            action = one_hot(action.reshape(shape).long(), self.n_actions)
        elif action.shape[:-1] != shape:
            raise ValueError(
                f"{self.in_keys[1]!r} has shape {tuple(action.shape)}; expected {tuple(shape)} and a width. "
                "For action indices, give ContextFeatures n_actions."
            )
        require_shape(self.in_keys[2], reward, (*shape, 1), shape)
        changes = [self.observation_encoder(each) - state for each in following]
        return torch.cat([state, action, reward.reshape(*shape, 1), *changes], -1)


class ContextEncoder(nn.Module):
    """Maps a context, ``[*, transitions, in_features]``, to the mean and variance of z, ``[*, latent_dim]``.

    The context may also be a TensorDict of transitions, which ``features`` turns into such rows. ``mask``,
    ``[*, transitions]``, is false on padding. To adapt as data arrives, carry a belief instead: a vector of
    ``belief_size`` that starts as zeros, grows by ``update`` and is read by ``posterior``.
    """

    belief_size: int
    has_bottleneck = True

    def __init__(
        self,
        in_features: int,
        latent_dim: int = 5,
        hidden: Sequence[int] = (128, 128),
        activation: type[nn.Module] = nn.ReLU,
        features: ContextFeatures | None = None,
    ) -> None:
        if in_features < 1 or latent_dim < 1:
            raise ValueError(f"in_features and latent_dim must be positive, got {in_features}, {latent_dim}.")
        super().__init__()
        self.in_features, self.latent_dim = in_features, latent_dim
        self.features = features or ContextFeatures()
        self.network = MLP(
            in_features, self._set_up(hidden), num_cells=list(hidden), activation_class=activation
        )

    def forward(self, context: Tensor | TensorDictBase, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return self.posterior(self.update(None, context, mask))

    def prior_belief(self, *shape: int) -> Tensor:
        """The belief before any context."""
        return self.network[-1].weight.new_zeros(*shape, self.belief_size)

    def update(
        self, belief: Tensor | None, context: Tensor | TensorDictBase, mask: Tensor | None = None
    ) -> Tensor:
        """``belief``, or the prior's if that is None, after ``context`` as well."""
        rows = context if isinstance(context, Tensor) else self.features(context)
        if rows.ndim < 2 or rows.shape[-1] != self.in_features:
            raise ValueError(
                f"The context has shape {tuple(rows.shape)}, but this encoder takes [*, transitions, "
                f"{self.in_features}]: in_features must be the width of s, a, r and, if it is used, s'."
            )
        prior = self.prior_belief(*rows.shape[:-2])
        belief = prior if belief is None else belief
        require_shape("belief", belief, prior.shape)
        mask = torch.ones_like(rows[..., 0], dtype=torch.bool) if mask is None else mask.bool()
        require_shape("mask", mask, rows.shape[:-1])
        rows = torch.where(mask.unsqueeze(-1), rows.to(prior.dtype), 0)  # padding may hold NaN
        return self._absorb(belief, self.network(rows), mask)

    def posterior(self, belief: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and variance of z."""
        raise NotImplementedError

    def sample(self, mean: Tensor, variance: Tensor) -> Tensor:
        """A draw of z that passes gradients to both."""
        return mean + variance.sqrt() * torch.randn_like(mean) if self.has_bottleneck else mean

    def _set_up(self, hidden: Sequence[int]) -> int:
        """Set ``belief_size``, and return the size of a transition's embedding."""
        raise NotImplementedError

    def _absorb(self, belief: Tensor, embeddings: Tensor, mask: Tensor) -> Tensor:
        raise NotImplementedError


def _as_gaussian(parameters: Tensor) -> tuple[Tensor, Tensor]:
    mean, spread = parameters.chunk(2, -1)
    return mean, softplus(spread) + _MIN_VARIANCE


class GaussianContextEncoder(ContextEncoder):
    """Each transition gives a Gaussian factor, and q(z | c) is their product. No context gives N(0, I).

    Examples:
        >>> encoder = GaussianContextEncoder(in_features=5, latent_dim=3)
        >>> context, mask = torch.randn(2, 10, 5), torch.arange(10) < torch.tensor([[10], [0]])
        >>> mean, variance = encoder(context, mask)
        >>> variance[1].tolist()
        [1.0, 1.0, 1.0]
    """

    def _set_up(self, hidden: Sequence[int]) -> int:
        self.belief_size = 2 * self.latent_dim
        return 2 * self.latent_dim

    def _absorb(self, belief: Tensor, embeddings: Tensor, mask: Tensor) -> Tensor:
        return belief + torch.cat(gaussian_factor_sums(*_as_gaussian(embeddings), mask), -1)

    def posterior(self, belief: Tensor) -> tuple[Tensor, Tensor]:
        return gaussian_product(*belief.chunk(2, -1))


class DeterministicContextEncoder(ContextEncoder):
    """No bottleneck: z is the mean of the transitions' embeddings, and 0 without any. Its variance is 0."""

    has_bottleneck = False

    def _set_up(self, hidden: Sequence[int]) -> int:
        self.belief_size = 1 + self.latent_dim
        return self.latent_dim

    def _absorb(self, belief: Tensor, embeddings: Tensor, mask: Tensor) -> Tensor:
        return belief + torch.cat([mask.sum(-1, keepdim=True), masked_sum(embeddings, mask)], -1)

    def posterior(self, belief: Tensor) -> tuple[Tensor, Tensor]:
        mean = belief[..., 1:] / belief[..., :1].clamp_min(1)
        return mean, torch.zeros_like(mean)


class RecurrentContextEncoder(ContextEncoder):
    """Reads the context in order, and gives a Gaussian from its last state. No context gives N(0, I).

    The cell is a minimal GRU, as wide as the last hidden layer. The paper's LSTM would unroll into a graph
    that grows with the context.
    """

    def _set_up(self, hidden: Sequence[int]) -> int:
        if not hidden:
            raise ValueError("A recurrent encoder needs at least one hidden layer, which sets its width.")
        self.belief_size = 1 + hidden[-1]
        self.head = nn.Linear(hidden[-1], 2 * self.latent_dim)
        return 2 * hidden[-1]

    def _absorb(self, belief: Tensor, embeddings: Tensor, mask: Tensor) -> Tensor:
        gate_logits, candidates = embeddings.chunk(2, -1)
        state = gated_recurrence(belief[..., 1:], gate_logits + _GATE_BIAS, candidates, mask)
        return torch.cat([belief[..., :1] + mask.sum(-1, keepdim=True), state], -1)

    def posterior(self, belief: Tensor) -> tuple[Tensor, Tensor]:
        mean, variance = _as_gaussian(self.head(belief[..., 1:]))
        informed = belief[..., :1] > 0
        return torch.where(informed, mean, 0), torch.where(informed, variance, 1)
