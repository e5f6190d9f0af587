"""SAC's critics as one batched network."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rl_plugins.modules.values.ensemble import EnsembleMLP


class StackedCritics(nn.Module):
    """Independent critics in one pass: from its concatenated inputs to ``[*, n_critics, out_features]``.

    Give it to a SAC loss with ``num_qvalue_nets=None``. Discrete SAC needs one output for each action.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int = 1,
        n_critics: int = 2,
        *,
        hidden: Sequence[int] = (256, 256),
        activation: type[nn.Module] = nn.ReLU,
    ) -> None:
        super().__init__()
        self.layers = EnsembleMLP(in_features, out_features, n_critics, hidden, activation)

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.layers(torch.cat(inputs, -1))
