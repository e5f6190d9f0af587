"""Returns over several steps."""

import torch
from torch import Tensor

from rl_plugins.functional.tensors import require_shape

_PRIZE_OVER_COSTS = 2000


def lambda_returns(
    reward: Tensor,
    next_value: Tensor,
    done: Tensor,
    terminated: Tensor,
    gamma: float | Tensor,
    lmbda: float | Tensor,
    time_dim: int = -1,
) -> Tensor:
    """G_t = r_t + γ ((1 - λ) V_{t+1} + λ G_{t+1}), in log₂ T vectorized steps.

    Where the episode is ``done``, and at the last step, G bootstraps from V alone; where it ``terminated``,
    from nothing.
    """
    for name, tensor in (("next_value", next_value), ("done", done), ("terminated", terminated)):
        require_shape(name, tensor, reward.shape)
    reward, next_value, done, terminated = (
        tensor.movedim(time_dim, -1) for tensor in (reward, next_value, done, terminated)
    )
    length = reward.shape[-1]
    runs_on = ~(done | terminated) & (torch.arange(length, device=done.device) < length - 1)
    trace = lmbda * runs_on.to(reward.dtype)
    returns = reward + gamma * (1 - trace) * torch.where(terminated, 0, next_value)
    # Invariant: G_t = returns_t + carry_t · G_{t+span}. Each round doubles the span.
    carry, span = gamma * trace, 1
    while span < length:
        returns = returns + carry * torch.nn.functional.pad(returns[..., span:], (0, span))
        carry = carry * torch.nn.functional.pad(carry[..., span:], (0, span))
        span *= 2
    return returns.movedim(-1, time_dim)


def n_step_window(ended: Tensor, gamma: float) -> tuple[Tensor, Tensor]:
    """The weights γⁱ of an n-step return's rewards, and how many steps it covers.

    ``ended`` ``[*, n]`` marks steps after which the trajectory does not go on. Later steps get weight 0.
    """
    inside = ended.cumsum(-1) - ended.long() == 0
    return inside * gamma ** torch.arange(ended.shape[-1], device=ended.device), inside.sum(-1)


def n_step_discount(length: Tensor, gamma: float | Tensor) -> Tensor:
    """γⁿ, which multiplies the value at the end of a window of ``length`` steps."""
    return gamma**length


def trajectory_ends(done: Tensor, trajectory: Tensor | None, is_init: Tensor | None, dim: int) -> Tensor:
    """The steps that the next along ``dim`` does not continue: episode ends, and where data was joined."""
    steps = done.shape[dim] - 1
    breaks = torch.zeros_like(done.narrow(dim, 1, steps))
    if trajectory is not None:
        breaks = breaks | (trajectory.narrow(dim, 1, steps) != trajectory.narrow(dim, 0, steps))
    if is_init is not None:
        breaks = breaks | is_init.narrow(dim, 1, steps).bool()
    return done | torch.cat([breaks, torch.zeros_like(done.narrow(dim, 0, 1))], dim)


def discounted_sum(rewards: Tensor, weights: Tensor) -> Tensor:
    """Σ weight · reward over the steps of ``rewards`` ``[*, steps, N]``. A weight of 0 hides even a NaN."""
    require_shape("weights", weights, rewards.shape[:-1])
    weights = weights.unsqueeze(-1).to(rewards.dtype)
    return torch.where(weights != 0, weights * rewards, 0).sum(-2)


def running_returns(rewards: Tensor, terminated: Tensor, gamma: float, before: Tensor) -> Tensor:
    """G_t = r_t + γ G_t-1 along ``[time]``, from G = ``before``, and from 0 again after a termination."""
    is_first = terminated.bool().roll(1).index_fill(0, rewards.new_zeros(1, dtype=torch.long), False)
    backward = [x.flip(0).unsqueeze(-1) for x in (rewards, before.expand_as(rewards), is_first)]
    return (
        lambda_returns(backward[0], backward[1], backward[2], backward[2], gamma, 1.0, 0).flip(0).squeeze(-1)
    )


def return_size(low: Tensor, high: Tensor, mean: Tensor, horizon: Tensor, avoidable: Tensor) -> Tensor:
    """About how large returns can be, from statistics of single steps; 1 if no step has had a reward.

    Args:
        low: the least reward. ``high`` is the greatest, and ``mean`` their mean.
        horizon: the number of steps that a return sums, with discounting.
        avoidable: the share of steps that were free, times the share that were not; neither counts an
            episode's last. If no step has paid and its costs can be avoided, a task's point is probably a
            prize that dwarfs them.
    """
    size = torch.maximum(torch.maximum(-low, high), mean.abs() * horizon)
    size = torch.where(high > 0, size, size * (1 + _PRIZE_OVER_COSTS * avoidable))
    return torch.where(size > 0, size, 1)
