"""From a task's transitions to a belief about its latent z (Rakelly et al. 2019)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torchrl.modules import MLP

from rl_plugins.functional.task_inference import (
    gated_recurrence,
    gaussian_factor_sums,
    gaussian_product,
    masked_sum,
)
from rl_plugins.modules.meta.belief_encoder import BeliefEncoder, as_gaussian
from rl_plugins.modules.meta.context_features import ContextFeatures

# A gate of about 0.02 at the start, so that the recurrent encoder remembers a whole context.
_GATE_BIAS = -4.0
LATENT_DIM = 5


class ContextEncoder(BeliefEncoder):
    """The base of PEARL's encoders, which embed each transition with one network and combine the results."""

    def __init__(
        self,
        in_features: int,
        latent_dim: int = LATENT_DIM,
        hidden: Sequence[int] = (128, 128),
        activation: type[nn.Module] = nn.ReLU,
        features: ContextFeatures | None = None,
    ) -> None:
        super().__init__(in_features, latent_dim, features)
        self.network = MLP(
            in_features, self._set_up(hidden), num_cells=list(hidden), activation_class=activation
        )

    def absorb(self, belief: Tensor, rows: Tensor, mask: Tensor) -> Tensor:
        return self._absorb(belief, self.network(rows), mask)

    def _set_up(self, hidden: Sequence[int]) -> int:
        """Set ``belief_size``, and return the size of a transition's embedding."""
        raise NotImplementedError

    def _absorb(self, belief: Tensor, embeddings: Tensor, mask: Tensor) -> Tensor:
        raise NotImplementedError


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
        return belief + torch.cat(gaussian_factor_sums(*as_gaussian(embeddings), mask), -1)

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
        mean, variance = as_gaussian(self.head(belief[..., 1:]))
        informed = belief[..., :1] > 0
        return torch.where(informed, mean, 0), torch.where(informed, variance, 1)
