"""How far a GP's bounds must widen, judged by its predictions of rewards that it had not yet seen."""

import math
import warnings

import torch
from torch import Tensor, nn

_MEMORY = 1024  # observations
_SCALE_WINDOW, _COVERAGE_WINDOW = 256, 512
_SHORT, _RECOVERED = 0.8, 0.9
_MISS_RATE = math.erfc(2**0.5)  # of a Gaussian, beyond two standard deviations
_LARGEST_FACTOR = 100.0
_NEAR = 0.3  # standard deviations, in every input
_FEWEST_PAIRS = 8
_SIGNIFICANT = 2.5  # standard errors
_OUTLIER = 20.0  # times the median of a squared Gaussian, which is three standard deviations
# Neighbours share only part of an error that varies about as fast as they are apart.
_SHARED = 1 / 3


class Calibration(nn.Module):
    """Scores the latest observations, and turns a variance v into factor · (v + doubt · noise).

    ``factor`` makes recent errors as rare as the GP says. ``doubt`` is the share of the GP's noise that is
    not shown to be noise, and so may be reward that the GP has missed.
    """

    def __init__(self, input_dim: int) -> None:
        super().__init__()

        def zeros(*shape: int, dtype: torch.dtype = torch.float64) -> Tensor:
            return nn.Buffer(torch.zeros(shape, dtype=dtype))

        # Newest first.
        self.observations, self.covered = zeros(_MEMORY, input_dim + 1), zeros(_COVERAGE_WINDOW)
        self.scores = zeros(_MEMORY, 5)
        self.n_observations, self.n_scores = zeros(dtype=torch.long), zeros(dtype=torch.long)
        self.factor, self.doubt = nn.Buffer(torch.ones((), dtype=torch.float64)), zeros()
        self.misfit = zeros()
        self.has_warned = zeros(dtype=torch.bool)

    @property
    def coverage(self) -> float:
        return float(self.covered[: int(self.n_observations)].mean())

    @property
    def widening(self) -> float:
        noise_ratio = self.scores[: self._recent(_SCALE_WINDOW), -1]
        return math.sqrt(self.factor * (1 + self.doubt * noise_ratio.median())) if self.n_scores else 1.0

    def neighbours(self, rows: Tensor, centre: Tensor, spread: Tensor) -> tuple[Tensor, Tensor]:
        """For each of ``rows`` the nearest remembered observation, and how far its furthest input is."""
        known = self.observations[: int(self.n_observations)]
        if not len(known):
            return rows, torch.full_like(rows[:, 0], math.inf)
        x, others = ((part[:, :-1] - centre) / spread for part in (rows, known))
        nearest = torch.addmm(others.square().sum(-1), x, others.T, alpha=-2).min(-1).indices
        return known[nearest], (x - others[nearest]).abs().amax(-1)

    def remember(self, rows: Tensor, errors: Tensor) -> None:
        """Keep ``rows``, whose ``errors`` are in standard deviations before widening."""
        _push(self.observations, rows)
        _push(self.covered, errors.square() <= 4 * self.factor)
        self.n_observations += len(rows)

    def warn_if_short(self) -> None:
        """Once for each spell of short coverage."""
        if (coverage := self.coverage) >= _RECOVERED:
            self.has_warned.fill_(False)
        if coverage >= _SHORT or self.has_warned or self.n_observations < _COVERAGE_WINDOW:
            return
        self.has_warned.fill_(True)
        warnings.warn(
            f"The GP's bounds do not hold: {coverage:.0%} of its last {_COVERAGE_WINDOW} observations "
            "were within two standard deviations of its predictions, where 95% should be. The likely cause "
            "is a reward that changes over time, or a kernel that does not suit it. Give the GP inputs that "
            "explain the change, or start a new GP; and leave fit_interval and widen on.",
            stacklevel=2,
        )

    def adjust(
        self, errors: Tensor, neighbour_errors: Tensor, distances: Tensor, noise_ratio: Tensor, is_exact: bool
    ) -> None:
        """Take in new errors and their neighbours', both in the new ones' standard deviations."""
        is_near = distances <= _NEAR
        own = errors.square()
        power = torch.where(is_near, (own + neighbour_errors.square()) / 2, own)
        gap = (errors - neighbour_errors).square() / 2
        _push(self.scores, torch.stack([own, power, gap, distances, noise_ratio], -1))
        self.n_scores += len(errors)
        _, power, gap, distances, _ = self.scores[: self._recent(_MEMORY)].T
        doubt = _doubt(power, gap, distances, is_exact)
        self.doubt.fill_(doubt)
        self.factor.fill_(_factor(self.scores[: self._recent(_SCALE_WINDOW), 0], is_trusted=doubt == 0))

    def _recent(self, limit: int) -> int:
        """The older half of the scores judge a GP that knew much less."""
        n = int(self.n_scores)
        return min(n, max(n // 2, 32), limit)


def _push(record: Tensor, new: Tensor) -> None:
    record.copy_(torch.cat([new.flip(0), record])[: len(record)])


def _doubt(power: Tensor, gap: Tensor, distances: Tensor, is_exact: bool) -> float:
    """Noise makes neighbours disagree, so half their squared ``gap`` is all of the errors' ``power``."""
    is_near = distances <= _NEAR
    gap, is_repeat = gap[is_near], distances[is_near] == 0
    if not (pairs := len(gap)):
        return 1.0
    # A few large gaps between distinct inputs are more likely a step in the reward.
    shown = torch.where(is_repeat, gap, gap.clamp_max(_OUTLIER * gap.median())).mean()
    missed = 1 - float(shown / power.mean().clamp_min(1e-300))
    standard_error = math.sqrt(3 / pairs - 2 / len(power))
    untested = 1 - pairs / max(len(power) / 2, _FEWEST_PAIRS)
    # An exact GP has the benefit of the doubt. An approximation may miss what these pairs cannot rule out.
    if is_exact:
        missed = (missed - _SIGNIFICANT * standard_error) / _SHARED
    else:
        missed = max(missed, 0) / _SHARED + standard_error
    return min(max(missed, untested, 0.0), 1.0)


def _factor(squared_errors: Tensor, is_trusted: bool) -> float:
    """The growth of variance that leaves a little fewer misses than a Gaussian has."""
    expected = _MISS_RATE * len(squared_errors)
    if is_trusted and (squared_errors > 4).sum() <= expected + _SIGNIFICANT * math.sqrt(expected):
        return 1.0
    allowed = max(int(expected - math.sqrt(expected)), 0)
    return min(max(float(squared_errors.topk(allowed + 1).values[-1]) / 4, 1.0), _LARGEST_FACTOR)
