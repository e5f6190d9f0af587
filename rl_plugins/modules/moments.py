"""The scale of what a loss has been shown."""

import torch
from torch import Tensor, nn

_LEAST_WEIGHT = 1e-3
# A column that hardly moves must not have its rounding errors blown up.
_LEAST_SHARE = 1e-6


class RunningMoments(nn.Module):
    """The mean and variance of each of ``size`` columns, over about the last thousand batches.

    It has no epsilon, so its results are the same in any units. Until ``track`` is called it changes nothing.

    Attributes:
        is_frozen: makes ``track`` do nothing, as it does in evaluation mode.
    """

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor

    def __init__(self, size: int = 1) -> None:
        super().__init__()
        self.is_frozen = False
        # BatchNorm's names, which a Learner restores after a bad batch.
        self.register_buffer("running_mean", torch.zeros(size))
        self.register_buffer("running_var", torch.ones(size))
        self.register_buffer("num_batches_tracked", torch.zeros(()))

    def track(self, values: Tensor, mask: Tensor | None = None) -> None:
        """Take in ``values`` ``[*, size]``, where ``mask`` ``[*]`` holds."""
        if self.is_frozen or not self.training:
            return
        values = values.detach().reshape(-1, len(self.running_mean)).to(self.running_mean)
        kept = (
            torch.ones_like(values[:, :1], dtype=torch.bool) if mask is None else mask.bool().reshape(-1, 1)
        )
        n = kept.sum().clamp_min(1)
        mean = torch.where(kept, values, 0).sum(0) / n
        variance = torch.where(kept, values - mean, 0).square().sum(0) / n
        weight = kept.any() * (1 / (self.num_batches_tracked + 1)).clamp_min(_LEAST_WEIGHT)
        shift = mean - self.running_mean
        self.running_var.copy_(
            (1 - weight) * (self.running_var + weight * shift.square()) + weight * variance
        )
        self.running_mean.add_(weight * shift)
        self.num_batches_tracked.add_(kept.any())

    def hide_until_tracked(self) -> None:
        """Give 0 for any value until ``track``, so that what comes before does not depend on the units."""
        if not self.num_batches_tracked:
            self.running_var.fill_(1e38)

    def standardized(self, values: Tensor) -> Tensor:
        """``values`` less the mean, over the standard deviation."""
        least = _LEAST_SHARE * self._mean_square().mean()
        return (values - self.running_mean) / _root(self.running_var.maximum(least))

    def scaled(self, values: Tensor) -> Tensor:
        """``values`` over the root mean square. A shift would change what ending an episode is worth."""
        return values / _root(self._mean_square())

    def _mean_square(self) -> Tensor:
        return self.running_var + self.running_mean.square()


def _root(square: Tensor) -> Tensor:
    return torch.where(square > 0, square, 1).sqrt()
