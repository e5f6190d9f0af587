"""How often the reward GP's mean ± 2σ holds the noise-free reward at fresh inputs, and how wide it is.

``--set widen=False`` gives the GP's own σ.
"""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from sklearn.datasets import load_diabetes, load_linnerud
from torch import Tensor

from benchmarks.common import parser, report
from rl_plugins.modules import RewardGP

FRESH, BLOCK, FOLDS, ACTIONS = 2000, 32, 10, 4


def normal(n: int, d: int) -> Tensor:
    return torch.randn(n, d, dtype=torch.float64)


def correlated(n: int, d: int) -> Tensor:
    """Mixtures of three causes, with a little of their own."""
    return normal(n, 3) @ normal(3, d) / 3**0.5 + 0.05 * normal(n, d)


def badly_scaled(n: int, d: int) -> Tensor:
    return (normal(n, d) + 100) * torch.logspace(-6, 6, d)


def with_actions(n: int, d: int) -> Tensor:
    return torch.cat([normal(n, d - ACTIONS), torch.eye(ACTIONS)[torch.randint(ACTIONS, (n,))]], -1)


def one_hot(n: int, d: int) -> Tensor:
    return torch.eye(d, dtype=torch.float64)[torch.randint(d, (n,))]


def grid(n: int, d: int) -> Tensor:
    return torch.randint(10, (n, d)).double() / 3 - 1.5


def drifting(n: int, d: int) -> Tensor:
    """Episodes of 50 small steps, whose starts move by six standard deviations in the first input."""
    x = (normal(n // 50, d)[:, None] + 0.1 * normal(n, d).view(-1, 50, d).cumsum(1)).view(n, d)
    x[:, 0] += torch.linspace(-3, 3, n)
    return x


def smooth(x: Tensor) -> Tensor:
    return (1.5 * x[:, 0]).sin() + 0.5 * x[:, 0] * x[:, 1].cos()


def rescaled(x: Tensor) -> Tensor:
    return 1e4 + 1e3 * smooth((x - x.mean(0)) / x.std(0))


def linear(x: Tensor) -> Tensor:
    return x @ normal(x.shape[1], 1)[:, 0]


def step(x: Tensor) -> Tensor:
    return (x[:, 0] + x[:, 1] > 0.5).double()


def rare(x: Tensor) -> Tensor:
    return (x[:, 0] > 2).double()


def detailed(x: Tensor) -> Tensor:
    return x[:, 0] + (8 * x[:, 0]).sin() * (8 * x[:, 1]).sin()


def rippled(x: Tensor) -> Tensor:
    return x[:, 0] + (3 * x).sin().prod(-1) * 2 ** (x.shape[1] / 2 - 1)


def by_action(x: Tensor) -> Tensor:
    return (x[:, :ACTIONS].sin() * x[:, -ACTIONS:]).sum(-1)


class Case(NamedTuple):
    inputs: Callable[[int, int], Tensor]
    dim: int
    reward: Callable[[Tensor], Tensor]
    n: int = 3000
    noise: float = 0.1  # in standard deviations of the reward


CASES = {
    **{f"smooth-{d}": Case(normal, d, smooth) for d in (2, 6, 20, 100, 400)},
    **{f"linear-{d}": Case(normal, d, linear) for d in (30, 400)},
    **{f"correlated-{d}": Case(correlated, d, smooth) for d in (20, 400)},
    "badly-scaled-10": Case(badly_scaled, 10, rescaled),
    "actions-12": Case(with_actions, 12, by_action),
    **{f"one-hot-{d}": Case(one_hot, d, linear, noise=0.5) for d in (50, 400)},
    **{f"step-{d}": Case(normal, d, step) for d in (2, 10)},
    "rare-6": Case(normal, 6, rare, noise=0.0),
    "detail-2": Case(normal, 2, detailed),
    **{f"ripples-{d}": Case(normal, d, rippled) for d in (4, 8)},
    "noisy-detail-2": Case(normal, 2, detailed, noise=1.0),
    "noise-free-4": Case(normal, 4, smooth, noise=0.0),
    "noisy-grid-2": Case(grid, 2, step, noise=1.0),
    **{f"noisy-{d}": Case(normal, d, smooth, noise=1.0) for d in (2, 10)},
    **{f"few-{d}": Case(normal, d, smooth, n=100) for d in (2, 20, 400)},
    "few-step-2": Case(normal, 2, step, n=100),
    "very-few-5": Case(normal, 5, smooth, n=20),
    **{f"drift-{d}": Case(drifting, d, smooth) for d in (3, 20)},
    "drift-step-6": Case(drifting, 6, step),
}
REAL = {"diabetes": load_diabetes, "linnerud": load_linnerud}


def taught(x: Tensor, y: Tensor, **settings: Any) -> RewardGP:
    gp = RewardGP(x.shape[1], **settings)
    for block in zip(x.split(BLOCK), y.split(BLOCK), strict=True):
        gp.observe(*block)
    return gp


def synthetic(case: Case, **settings: Any) -> tuple[RewardGP, Tensor, Tensor, Tensor]:
    """A stream's fresh inputs are its next ones; the GP goes on learning after each block of them."""
    x = case.inputs(case.n + FRESH, case.dim)
    truth = case.reward(x)
    y = truth + case.noise * truth.std() * torch.randn(len(x))
    n_unscaled = {with_actions: ACTIONS}.get(case.inputs, 0)
    gp, predictions = taught(x[: case.n], y[: case.n], n_unscaled=n_unscaled, **settings), []
    for block, rewards in zip(x[case.n :].split(BLOCK), y[case.n :].split(BLOCK), strict=True):
        predictions.append(torch.stack(gp.predict(block)))
        if case.inputs is drifting:
            gp.observe(block, rewards)
    return gp, truth[case.n :], *torch.cat(predictions, -1)


def real(load: Callable[..., Any], **settings: Any) -> tuple[RewardGP, Tensor, Tensor, Tensor]:
    """Cross-validation, on every target. The truth is unknown, so σ must hold the noisy targets."""
    x, targets = map(torch.from_numpy, load(return_X_y=True))
    found = []
    for y in targets.view(len(x), -1).T:
        y, order = (y - y.mean()) / y.std(), torch.randperm(len(x))
        for fold in order.chunk(FOLDS):
            rest = order[~torch.isin(order, fold)]
            gp = taught(x[rest], y[rest], **settings)
            found.append(torch.stack([y[fold], *gp.predict(x[fold])]))
    return gp, *torch.cat(found, -1)


def run(variant: str, seed: int, **settings: Any) -> dict[str, Any]:
    torch.manual_seed(seed)
    measure = partial(real, REAL[variant]) if variant in REAL else partial(synthetic, CASES[variant])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        gp, truth, mean, std = measure(**settings)
    return {
        "coverage": float(((mean - truth).abs() <= 2 * std).double().mean()),
        "width": float(4 * std.mean() / truth.std()),
        "r2": float(1 - (mean - truth).square().mean() / truth.var()),
        "running_coverage": gp.coverage,
        "widening": gp.widening,
        "warnings": sum("bounds do not hold" in str(warning.message) for warning in caught),
    }


if __name__ == "__main__":
    report(parser(__doc__, [*CASES, *REAL]).parse_args(), run)
