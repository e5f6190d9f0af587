"""The reward GP: agreement with scikit-learn's exact GP, and cost per step as the data grow."""

import io
import time
from copy import deepcopy
from typing import Any

import torch
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel

from benchmarks.common import parser, report
from rl_plugins.modules import RewardGP

DIM, BATCH, TIMED_STEPS, SIZES = 4, 128, 4096, (10_000, 100_000)


def sample(n: int) -> tuple[torch.Tensor, torch.Tensor]:
    x = torch.rand(n, DIM, dtype=torch.float64)
    return x, (4 * x[:, 0]).sin() * (3 * x[:, 1]).cos() + x[:, 2] * x[:, 3] + 0.1 * torch.randn(n)


def agreement() -> dict[str, Any]:
    gp = RewardGP(DIM, widen=False)
    (x, y), (queries, _) = sample(gp.capacity), sample(1000)
    gp.observe(x, y)
    kernel = ConstantKernel(gp.kernel.outputscale.item()) * RBF(gp.kernel.base_kernel.lengthscale[0].tolist())
    exact = GaussianProcessRegressor(
        kernel, alpha=gp.likelihood.noise.item(), optimizer=None, normalize_y=True
    )
    centre, scale = x.mean(0), x.std(0, correction=0)
    expected = exact.fit((x - centre) / scale, y).predict((queries - centre) / scale, return_std=True)
    errors = (
        abs(ours.numpy() - theirs).max() for ours, theirs in zip(gp.predict(queries), expected, strict=True)
    )
    return {name: float(error) for name, error in zip(("mean_error", "std_error"), errors, strict=True)}


def cost() -> dict[str, Any]:
    """A step is one new observation and one batch of predictions, with its share of updates and fits."""
    gp, models = RewardGP(DIM, update_interval=32), []
    for size in SIZES:
        gp.observe(*sample(size - gp.n_observations))
        models.append(deepcopy(gp))
    seconds, queries = [0.0, 0.0], sample(BATCH)[0]
    for x, y in zip(*sample(TIMED_STEPS), strict=True):
        for index, model in enumerate(models):  # interleaved, so that both meet the same machine
            start = time.perf_counter()
            model.observe(x, y)
            model.predict(queries)
            seconds[index] += time.perf_counter() - start
    result: dict[str, Any] = {"ratio": seconds[1] / seconds[0]}
    for size, model, total in zip(SIZES, models, seconds, strict=True):
        torch.save(model.state_dict(), file := io.BytesIO())
        result |= {f"ms_at_{size}": 1000 * total / TIMED_STEPS, f"bytes_at_{size}": file.tell()}
    return result


def run(variant: str, seed: int) -> dict[str, Any]:
    torch.manual_seed(seed)
    return agreement() if variant == "agreement" else cost()


if __name__ == "__main__":
    report(parser(__doc__, ["agreement", "cost"]).parse_args(), run)
