"""How likely a step is under a belief about the task, which shows when the task has changed."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus
from torchrl.modules import MLP

from rl_plugins._migrations.state_dicts import upgrade_step_predictor
from rl_plugins.modules.moments import RunningMoments

_LEAST_SCALE = 0.02  # of a target's spread over all tasks
_BATCHES_TO_TRAIN = 1000


class StepPredictor(nn.Module):
    """From s, a and the mean and variance of z to a Laplace distribution for r, and for each part of s' - s.

    Args:
        n_inputs: the width of s and a, with which an encoder's row starts.
        n_changes: the width of s' - s, or 0 to predict the reward alone.
    """

    def __init__(
        self, n_inputs: int, n_changes: int, latent_dim: int, hidden: Sequence[int] = (64, 64)
    ) -> None:
        super().__init__()
        self.n_inputs, self.n_changes = n_inputs, n_changes
        self.network = MLP(
            n_inputs + 2 * latent_dim, 2 * (1 + n_changes), num_cells=list(hidden), activation_class=nn.SiLU
        )
        self.reward_moments = RunningMoments()
        self.change_moments = RunningMoments(n_changes) if n_changes else None

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        upgrade_step_predictor(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)

    @property
    def is_trained(self) -> Tensor:
        return self.reward_moments.num_batches_tracked >= _BATCHES_TO_TRAIN

    def track(self, rows: Tensor, mask: Tensor) -> None:
        """Take in the scale of a training batch."""
        for moments, values in self._targets(rows):
            moments.track(values, mask)

    def forward(self, mean: Tensor, variance: Tensor, rows: Tensor) -> Tensor:
        """The negative log-likelihood of ``[*, N, width]`` rows, given a belief ``[*, latent_dim]``."""
        latent = torch.cat([mean, variance.sqrt()], -1).unsqueeze(-2).expand(*rows.shape[:-1], -1)
        centre, spread = self.network(torch.cat([rows[..., : self.n_inputs], latent], -1)).chunk(2, -1)
        seen = torch.cat([moments.standardized(values) for moments, values in self._targets(rows)], -1)
        scale = softplus(spread) + _LEAST_SCALE
        terms = (seen - centre).abs() / scale + scale.log()
        # With this weight, the noise of a wide observation does not drown the reward.
        return terms[..., 0] + terms[..., 1:].sum(-1) / max(self.n_changes, 1) ** 0.5

    def _targets(self, rows: Tensor) -> list[tuple[RunningMoments, Tensor]]:
        reward, changes = rows[..., self.n_inputs : self.n_inputs + 1], rows[..., self.n_inputs + 1 :]
        return [
            (self.reward_moments, reward),
            *([] if self.change_moments is None else [(self.change_moments, changes)]),
        ]
