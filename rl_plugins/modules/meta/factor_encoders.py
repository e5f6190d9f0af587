"""Trial encoders whose belief is a product of Gaussian factors, kept as two running sums."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rl_plugins.functional.regression import (
    gaussian_surprise,
    regression_evidence,
    regression_posterior,
    regression_prediction,
)
from rl_plugins.modules.meta.context_features import ContextFeatures
from rl_plugins.modules.meta.trial_encoders import TrialEncoder, networks

_LEAST_NOISE = 1e-3
# The noise must fall by orders of magnitude, at the learning rate of the networks' weights.
_NOISE_PACE = 10
# Any would do, since φ can take any scale. With this, an untrained belief moves by about 1.
_FACTOR_NOISE = 1e-2
# Beside the reward, dynamics start quiet, or their many untrained factors would drown its one.
_DYNAMICS_START = 0.1


class _SummingEncoder(TrialEncoder):
    """Each target of each row observes φᵀz, with noise. A belief is a count, and the sum of that evidence."""

    longest_trial: Tensor

    def __init__(
        self,
        observation_size: int,
        action_size: int,
        latent_dim: int,
        features: ContextFeatures | None,
        predicts: str,
    ) -> None:
        super().__init__(observation_size, action_size, latent_dim, features, predicts)
        self.belief_size = 1 + latent_dim * (latent_dim + 1)
        self.register_buffer("longest_trial", torch.zeros(()))

    def regression(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For each row and target: φ, what φᵀz was seen to be, and the noise's variance."""
        raise NotImplementedError

    def beliefs(self, belief: Tensor, rows: Tensor, mask: Tensor, counts: Tensor) -> Tensor:
        evidence = regression_evidence(*self.regression(rows)).flatten(-2)
        is_past = torch.arange(rows.shape[-2], device=rows.device) < counts.unsqueeze(-1)
        counted = (is_past & mask.unsqueeze(-2)).to(evidence)
        return belief.unsqueeze(-2) + torch.cat([counted.sum(-1, keepdim=True), counted @ evidence], -1)

    def track(self, rows: Tensor, mask: Tensor) -> None:
        super().track(rows, mask)
        if self.training:
            self.longest_trial.copy_(self.longest_trial.maximum(mask.sum(-1).max()))

    def posterior(self, belief: Tensor) -> tuple[Tensor, Tensor]:
        mean, covariance = self._gaussian(belief)
        return mean, covariance.diagonal(dim1=-2, dim2=-1)

    def _gaussian(self, belief: Tensor) -> tuple[Tensor, Tensor]:
        """More steps than any trial of training count as that many: the policy knows no surer belief."""
        count, longest = belief[..., :1].detach(), self.longest_trial
        weight = torch.where((count > longest) & (longest > 0), longest / count, 1)
        return regression_posterior((weight * belief[..., 1:]).unflatten(-1, (self.latent_dim, -1)))

    def _linear_terms(self, outputs: list[Tensor], targets: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """φ, and each target less m, from the networks' outputs."""
        joined = torch.cat(outputs, -1).unflatten(-1, (-1, self.latent_dim + 1))
        return joined[..., :-1], torch.cat(list(targets), -1) - joined[..., -1]


class RegressionEncoder(_SummingEncoder):
    """A target is m(x) + φ(x)ᵀz + noise, with m, φ and the noise learned (Harrison et al. 2018).

    The posterior over z is then exact. The arguments are those of ``TrialEncoder``, and the networks'
    ``hidden`` layers and ``activation``.

    Examples:
        >>> encoder = RegressionEncoder(observation_size=2, action_size=2, latent_dim=4)
        >>> belief = encoder.update(None, torch.randn(10, 7))
        >>> bool((encoder.posterior(belief)[1] < 1).all())
        True
    """

    def __init__(
        self,
        observation_size: int,
        action_size: int,
        latent_dim: int = 4,
        hidden: Sequence[int] = (64, 64),
        activation: type[nn.Module] = nn.SiLU,
        features: ContextFeatures | None = None,
        predicts: str = "reward",
    ) -> None:
        super().__init__(observation_size, action_size, latent_dim, features, predicts)
        sizes = self.problem_sizes()
        self.networks = networks([(x, y * (latent_dim + 1)) for x, y in sizes], hidden, activation)
        self.log_noise = nn.Parameter(torch.zeros(sum(y for _, y in sizes)))

    def regression(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        inputs, targets = zip(*self.problems(rows), strict=True)
        outputs = [network(x) for network, x in zip(self.networks, inputs, strict=True)]
        features, seen = self._linear_terms(outputs, targets)
        return features, seen, ((_NOISE_PACE * self.log_noise).exp() + _LEAST_NOISE).expand_as(seen)

    def prediction_error(self, beliefs: Tensor, rows: Tensor) -> Tensor:
        features, targets, noise = self.regression(rows)
        mean, variance = regression_prediction(*self._gaussian(beliefs), features.flatten(-3, -2))
        error, noise_variance = targets.flatten(-2).unsqueeze(-2) - mean, noise.flatten(-2).unsqueeze(-2)
        return gaussian_surprise(error, variance + noise_variance).unflatten(-1, targets.shape[-2:]).sum(-1)


class FactorEncoder(_SummingEncoder):
    """Regression in which m and φ read the target too, and decoders predict from the belief's summary.

    So a target need not be linear in z: the networks learn in what form it is. A distance to a goal is not
    linear in the goal, for example, but its square is. The arguments are those of ``RegressionEncoder``.
    """

    def __init__(
        self,
        observation_size: int,
        action_size: int,
        latent_dim: int = 4,
        hidden: Sequence[int] = (64, 64),
        activation: type[nn.Module] = nn.SiLU,
        features: ContextFeatures | None = None,
        predicts: str = "reward",
    ) -> None:
        super().__init__(observation_size, action_size, latent_dim, features, predicts)
        sizes = self.problem_sizes()
        self.networks = networks([(x + y, y * (latent_dim + 1)) for x, y in sizes], hidden, activation)
        self.decoders = networks([(x + 2 * latent_dim, y) for x, y in sizes], hidden, activation)
        if predicts == "both":
            *_, last_layer = self.networks[1].children()
            for parameter in last_layer.parameters():
                parameter.data.mul_(_DYNAMICS_START)

    def regression(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        problems = self.problems(rows)
        outputs = [net(torch.cat(pair, -1)) for net, pair in zip(self.networks, problems, strict=True)]
        features, seen = self._linear_terms(outputs, [targets for _, targets in problems])
        return features, seen, torch.full_like(seen, _FACTOR_NOISE)

    def prediction_error(self, beliefs: Tensor, rows: Tensor) -> Tensor:
        """The absolute error goes on sharpening a good belief; the square makes rare rewards count."""
        errors = self.decoding_errors(self.decoders, self.summary(beliefs), rows)
        errors = errors.abs() + 0.5 * errors.square()
        if self.predicts == "both":  # the reward counts as much as a whole observation, however wide
            return errors[..., 0] + errors[..., 1:].mean(-1)
        return errors.sum(-1)
