"""Noticing that the task has changed, by Page's (1954) cumulative sum of log-likelihood ratios."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rl_plugins.functional.tensors import require_shape
from rl_plugins.modules.meta.belief_encoder import BeliefEncoder
from rl_plugins.modules.meta.step_predictor import StepPredictor

# All in nats. A step's share is bounded, so that a few wild readings decide nothing.
_MOST_PER_STEP, _DRIFT = 2.0, 0.25
_THRESHOLD, _GIVING_UP = 20.0, 3.0


@dataclass(frozen=True)
class ChangeTest:
    """Keeps a rival beside the encoder's belief, which holds only the latest steps.

    Both predict each step before they take it in, and the surprise sums how much better the rival does. If
    it falls too far behind, the rival starts again from the prior. If it gets far enough ahead, it replaces
    the belief. So even a false alarm only leaves a belief that has lately predicted better.

    Its beliefs are the encoder's, the rival, and the surprise, in units of the threshold.
    """

    encoder: BeliefEncoder
    predictor: StepPredictor

    @property
    def belief_size(self) -> int:
        return 2 * self.encoder.belief_size + 1

    def prior_belief(self) -> Tensor:
        return self.encoder.prior_belief().new_zeros(self.belief_size)

    def update(self, belief: Tensor, rows: Tensor, mask: Tensor | None) -> Tensor:
        """As ``BeliefEncoder.update``."""
        rows, mask = self.encoder.read(rows, mask)
        require_shape("belief", belief, (*rows.shape[:-2], self.belief_size))
        for row, counts in zip(rows.split(1, -2), mask.split(1, -1), strict=True):
            belief = torch.where(counts, self._step(belief, row), belief)
        return belief

    def _step(self, belief: Tensor, row: Tensor) -> Tensor:
        before, shape = belief[..., -1:], (*belief.shape[:-1], 2, -1)
        # One batch dimension, since a user's encoder may take no more.
        pair = belief[..., :-1].reshape(-1, self.encoder.belief_size)
        rows = row.expand(shape).reshape(-1, 1, row.shape[-1])
        misfit, rivals_misfit = (
            self.predictor(*self.encoder.posterior(pair), rows).reshape(*shape[:-1], 1).unbind(-2)
        )
        gain = ((misfit - rivals_misfit).clamp(-_MOST_PER_STEP, _MOST_PER_STEP) - _DRIFT) / _THRESHOLD
        surprise = torch.where(
            self.predictor.is_trained, torch.where(_is_decided(before), 0, before) + gain, 0
        )
        own, rival = self.encoder.update(pair, rows).reshape(*shape[:-1], pair.shape[-1]).unbind(-2)
        own, rival = torch.where(surprise > 1, rival, own), torch.where(_is_decided(surprise), 0, rival)
        return torch.cat([own, rival, surprise], -1)


def _is_decided(surprise: Tensor) -> Tensor:
    return (surprise > 1) | (surprise <= -_GIVING_UP / _THRESHOLD)
