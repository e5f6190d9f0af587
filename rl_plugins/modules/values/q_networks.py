"""Q-network parts: dueling streams, noisy layers and candidate scoring."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torchrl.modules import MLP, NoisyLinear

from rl_plugins.functional import dueling_values
from rl_plugins.functional.tensors import require_shape

_SCORED_AT_ONCE = 2**17  # candidates in a batch; blocks bound the memory that a layer needs in passing


class Dueling(nn.Module):
    """Combines a value stream, ``[*, 1]``, and an advantage stream, ``[*, actions]``."""

    def __init__(self, value: nn.Module, advantage: nn.Module) -> None:
        super().__init__()
        self.value = value
        self.advantage = advantage

    def forward(self, features: Tensor) -> Tensor:
        return dueling_values(self.value(features), self.advantage(features))


def q_network(
    in_features: int,
    n_actions: int,
    hidden: Sequence[int] = (64, 64),
    activation: type[nn.Module] = nn.ReLU,
    *,
    dueling: bool = False,
    noisy: bool = False,
) -> nn.Module:
    """An MLP from features to action values, optionally dueling and of TorchRL's ``NoisyLinear`` layers."""

    def stream(outputs: int) -> nn.Module:
        layer = NoisyLinear if noisy else nn.Linear
        return nn.Sequential(
            *MLP(in_features, outputs, num_cells=list(hidden), activation_class=activation, layer_class=layer)
        )

    return Dueling(stream(1), stream(n_actions)) if dueling else stream(n_actions)


def resample_noise(network: nn.Module) -> None:
    """Draw new noise in every ``NoisyLinear`` of ``network``."""
    for layer in network.modules():
        if isinstance(layer, NoisyLinear):
            layer.reset_noise()


def noise_scale(network: nn.Module) -> float:
    """The mean |σ| over the weights of ``network``'s noisy layers."""
    scales = [value.flatten() for name, value in network.named_parameters() if name.endswith("weight_sigma")]
    if not scales:
        raise ValueError("The network has no noisy layer.")
    return float(torch.cat(scales).detach().abs().mean())


class CandidateScorer(nn.Module):
    """Scores each candidate of a padded set with the same network (Zhu and Van Roy 2021).

    ``scorer`` maps one candidate's features, followed by the context's if given, to ``[*, 1]``, or to
    ``[*, members, 1]`` for an ensemble. The result has the candidates as its last dimension. Padding is
    scored as zeros, whatever it holds; the loss and the acting rule need the mask too, to leave it out.
    """

    def __init__(self, scorer: nn.Module) -> None:
        super().__init__()
        self.scorer = scorer

    def forward(self, candidates: Tensor, mask: Tensor, context: Tensor | None = None) -> Tensor:
        require_shape("candidate mask", mask, candidates.shape[:-1])
        if torch.compiler.is_exporting() or mask.numel() <= _SCORED_AT_ONCE:
            return self._scores(candidates, mask, context)
        size = max(_SCORED_AT_ONCE * mask.shape[-1] // mask.numel(), 1)
        blocks = zip(candidates.split(size, -2), mask.split(size, -1), strict=True)
        return torch.cat([self._scores(*block, context) for block in blocks], -1)

    def _scores(self, candidates: Tensor, mask: Tensor, context: Tensor | None) -> Tensor:
        features = torch.where(mask.bool().unsqueeze(-1), candidates, 0)
        if context is not None:
            require_shape("context", context, (*mask.shape[:-1], context.shape[-1]))
            features = torch.cat([features, context.unsqueeze(-2).expand(*mask.shape, -1)], -1)
        scores = self.scorer(features)
        if scores.shape[-1] != 1:
            raise ValueError(f"The scorer must give one score per candidate, not {scores.shape[-1]}.")
        return scores.squeeze(-1).movedim(mask.ndim - 1, -1)
