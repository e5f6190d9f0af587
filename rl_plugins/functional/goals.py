"""Formulas for options that lead to any goal. Their values are minus the steps to it."""

import math

from torch import Tensor

from rl_plugins.functional.acting import mask_scores

_LEAST_REMAINDER, _LEAST_DELAY_LOSS = 0.1, 1e-3
_ERROR_OF_A_MEDIAN = 1.86  # under Gaussian noise, in median absolute deviations over √n
_NEXT_BEST, _LEAST_CHANCE = 1e-4, 1e-30


def steps_to_goal(value: Tensor, gamma: float) -> Tensor:
    """The n for which ``value`` is -(1 + γ + … + γⁿ⁻¹). Near the limit of that sum, it goes on linearly."""
    remainder = 1 + (1 - gamma) * value
    bounded = remainder.clamp(min=_LEAST_REMAINDER)
    return (bounded.log() + (remainder - bounded) / _LEAST_REMAINDER) / math.log(gamma)


def usual_reward(rewards: Tensor) -> Tensor:
    """The median, or 0 if noise could explain it: an episode's end would multiply that by the horizon."""
    median = rewards.median()
    standard_error = _ERROR_OF_A_MEDIAN * (rewards - median).abs().median() / math.sqrt(len(rewards))
    return median * (median.abs() > 3 * standard_error)


def delay_loss(gamma: float) -> float:
    """The share of a reward that is lost by getting it a step later. It stays above 0 without discounting."""
    return max(1 - gamma, _LEAST_DELAY_LOSS)


def goal_worth(reward: Tensor, terminated: Tensor, usual: Tensor, of_action: Tensor, gamma: float) -> Tensor:
    """What a step adds to a return of ``usual`` rewards. Where those are costs, ending the episode pays.

    ``of_action`` is the usual reward of the step's action. One that is cheap everywhere marks no goal.
    """
    expected = usual.maximum(of_action.clamp(max=0))
    return reward - expected - terminated * usual * gamma / delay_loss(gamma)


def ranked_policy(values: Tensor, mask: Tensor | None = None) -> Tensor:
    """Nearly all probability on the best action, and on the next best if a mask is applied later."""
    values = mask_scores(values, mask)
    rank = (values.unsqueeze(-2) > values.unsqueeze(-1)).sum(-1)
    weight = (_NEXT_BEST ** rank.to(values.dtype)).clamp_min(_LEAST_CHANCE)
    weight = weight if mask is None else weight * mask
    return weight / weight.sum(-1, keepdim=True).clamp_min(_LEAST_CHANCE)
