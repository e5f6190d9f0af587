"""A streaming Gaussian process whose cost does not grow with its data."""

from copy import deepcopy

import gpytorch
import torch
from gpytorch.constraints import GreaterThan, Interval
from gpytorch.kernels import Kernel, RBFKernel, ScaleKernel
from torch import Tensor, nn

from rl_plugins._memory import require_memory
from rl_plugins.functional import sparse_gp
from rl_plugins.functional.minimize import minimize
from rl_plugins.functional.tensors import require_shape
from rl_plugins.modules.inducing_points import select_inducing

_FIRST_FIT = 32
_FIT_ITERATIONS = 15
_SURPRISE = 1.5  # growth of the rewards' spread that calls for a fit ahead of schedule
# Each change of inducing points loses a little of the data, so a newcomer must be clearly better.
_INCUMBENT_PREFERENCE = 4.0
_LARGEST_BLOCK = 256


def default_kernel(input_dim: int) -> Kernel:
    """An RBF kernel with a length scale per input, bounded so that a few early rewards cannot collapse it.

    Standardized points lie about √(2d) apart. From length scales much below that, all covariances and their
    gradients vanish, and the fit never starts.
    """
    start = input_dim**0.5
    rbf = RBFKernel(
        ard_num_dims=input_dim, lengthscale_constraint=Interval(0.05, 50 * start, initial_value=start)
    )
    return ScaleKernel(rbf, outputscale_constraint=Interval(0.05, 50.0, initial_value=1.0))


def _is_scaled_rbf(kernel: Kernel) -> bool:
    return (
        type(kernel) is ScaleKernel
        and type(kernel.base_kernel) is RBFKernel
        and kernel.active_dims is None
        and kernel.base_kernel.active_dims is None
    )


def _zeros(*shape: int, dtype: torch.dtype = torch.float64) -> Tensor:
    return nn.Buffer(torch.zeros(shape, dtype=dtype))


class RewardGP(nn.Module):
    """GP regression with at most ``capacity`` inducing points, in float64, on standardized data.

    It is the exact GP while the data hold no more than ``capacity`` distinct inputs, however often each is
    repeated. Beyond that, observations are projected onto the inducing points, which move to cover new
    regions. All state has a fixed size and is in ``state_dict``.

    Args:
        input_dim: the size of an input.
        capacity: the number of inducing points.
        kernel: any GPyTorch kernel, over standardized inputs. It is copied; see ``self.kernel``.
        noise: the initial noise variance, as a share of the rewards' variance.
        update_interval: observations wait until there are this many, then update the posterior together.
        fit_interval: hyperparameters are fitted by marginal likelihood each time the data double, from 32
            observations on, when the rewards' spread grows by half, and at least this often. Constant rewards
            are not fitted. None leaves that to ``fit``.
        n_unscaled: how many inputs, at the end, are not standardized. That suits one-hot codes: scaling would
            make a rare category look far from the others, and an unseen one near.

    Examples:
        >>> import torch
        >>> gp = RewardGP(input_dim=1, capacity=32)
        >>> x = torch.linspace(0, 6, 200).unsqueeze(-1)
        >>> gp.observe(x, x.sin().squeeze(-1))
        >>> mean, std = gp.predict(torch.tensor([[1.5708]]))
        >>> round(float(mean), 1)
        1.0
    """

    def __init__(
        self,
        input_dim: int,
        capacity: int = 256,
        *,
        kernel: Kernel | None = None,
        noise: float = 0.1,
        update_interval: int = 1,
        fit_interval: int | None = 2000,
        n_unscaled: int = 0,
    ) -> None:
        if min(input_dim, capacity, update_interval, 1 if fit_interval is None else fit_interval) < 1:
            raise ValueError("input_dim, capacity, update_interval and fit_interval must be at least 1.")
        if not noise > 1e-6:
            raise ValueError(f"noise must exceed 1e-6, got {noise}.")
        if not 0 <= n_unscaled <= input_dim:
            raise ValueError(f"n_unscaled must be in [0, {input_dim}], got {n_unscaled}.")
        require_memory(2 * 8 * int(capacity) ** 2, f"A GP with capacity={capacity} inducing points")
        super().__init__()
        self.n_unscaled = n_unscaled
        self.input_dim, self.capacity = input_dim, capacity
        self.update_interval, self.fit_interval = update_interval, fit_interval
        self.kernel = (default_kernel(input_dim) if kernel is None else deepcopy(kernel)).double()
        self.likelihood = gpytorch.likelihoods.GaussianLikelihood(noise_constraint=GreaterThan(1e-6)).double()
        self.likelihood.noise = torch.tensor(noise, dtype=torch.float64)
        self._initial_values = [parameter.detach().clone() for parameter in self.parameters()]
        self.inducing = _zeros(capacity, input_dim)
        self.summary = _zeros(capacity + 2, capacity + 2)
        self.fitted_std = _zeros()
        self.input_mean, self.input_variance = _zeros(input_dim), _zeros(input_dim)
        self.mean_weights, self.variance_factor = _zeros(capacity), _zeros(capacity, capacity)
        self.waiting = _zeros(update_interval, input_dim + 1)
        self.reward_scale = nn.Buffer(torch.tensor([0.0, 1.0], dtype=torch.float64))
        self.n_inducing, self.n_waiting = _zeros(dtype=torch.long), _zeros(dtype=torch.long)
        self.n_absorbed, self.last_fit = _zeros(dtype=torch.long), _zeros(dtype=torch.long)

    @property
    def n_observations(self) -> int:
        """How many rewards have been observed, those still waiting included."""
        return int(self.n_absorbed + self.n_waiting)

    @torch.no_grad()
    def observe(self, inputs: Tensor, rewards: Tensor) -> None:
        """Learn from ``inputs`` ``[*, input_dim]`` and their ``rewards`` ``[*]``."""
        require_shape("rewards", rewards, inputs.shape[:-1])
        rows = torch.cat([self._flat(inputs), rewards.reshape(-1, 1).to(self.summary)], -1)
        if not rows.isfinite().all():
            raise ValueError(
                "The GP got a NaN or infinite input or reward. Mark such rewards as not observed."
            )
        rows = torch.cat([self.waiting[: int(self.n_waiting)], rows])
        if len(rows) < self.update_interval:
            self.waiting[: len(rows)] = rows
            self.n_waiting.fill_(len(rows))
            return
        self._absorb_all(rows)

    @torch.no_grad()
    def predict(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The posterior mean and the latent standard deviation, ``[*]``, in float64 and reward units."""
        is_exporting = torch.compiler.is_exporting()  # a graph's sizes cannot depend on a tensor's value
        n = self.capacity if is_exporting else int(self.n_inducing)
        prior_variance, cross = self._prior(self._flat(inputs), n)
        if is_exporting:
            cross = cross * (torch.arange(n, device=cross.device) < self.n_inducing)
        variance = prior_variance - (cross @ self.variance_factor[:n, :n].T).square_().sum(-1)
        shift, scale = self.reward_scale
        moments = (shift + scale * (cross @ self.mean_weights[:n]), scale * variance.clamp_min(0).sqrt())
        mean, std = (moment.reshape(inputs.shape[:-1]).to(inputs.device) for moment in moments)
        return mean, std

    def log_marginal_likelihood(self) -> Tensor:
        """log p(standardized rewards) under the current hyperparameters."""
        return sparse_gp.log_marginal_likelihood(*self._problem())

    @torch.no_grad()
    def fit(self) -> None:
        """Take in waiting observations, and fit the hyperparameters now."""
        if self.n_waiting:
            self._absorb_all(self.waiting[: int(self.n_waiting)].clone())
        self._fit_hyperparameters()
        self._refresh_posterior()

    def _flat(self, inputs: Tensor) -> Tensor:
        if self.summary.dtype != torch.float64:
            raise TypeError("The GP must stay in float64; keep it out of .float() and .half() calls.")
        require_shape("GP inputs", inputs, (*inputs.shape[:-1], self.input_dim))
        return inputs.reshape(-1, self.input_dim).to(self.summary)

    def _standardized(self, x: Tensor) -> Tensor:
        std = self.input_variance.sqrt()
        return (x - self.input_mean) / torch.where(sparse_gp.is_negligible(std, self.input_mean), 1.0, std)

    def _covariance(self, x1: Tensor, x2: Tensor) -> Tensor:
        with gpytorch.settings.lazily_evaluate_kernels(False):
            return self.kernel(x1, x2).to_dense()

    def _prior(self, x: Tensor, n: int) -> tuple[Tensor, Tensor]:
        """The prior variance at ``x``, and its covariance with the first ``n`` inducing points."""
        points, kernel = self._standardized(torch.cat([x, self.inducing[:n]])), self.kernel
        if _is_scaled_rbf(kernel):  # every update asks, and GPyTorch's general path is slower
            variance, points = kernel.outputscale, points / kernel.base_kernel.lengthscale
            x, inducing = points.split([x.shape[0], n])
            return variance, sparse_gp.rbf_covariance(x, inducing, variance)
        x, inducing = points.split([m := x.shape[0], n])
        return kernel(x, diag=True), self._covariance(x, inducing) if n and m else x.new_zeros(m, n)

    def _evidence(self) -> sparse_gp.Evidence:
        if not (n := int(self.n_inducing)):
            raise ValueError("The GP has taken in no observation yet.")
        return sparse_gp.standardized_evidence(self.summary[: n + 2, : n + 2])

    def _problem(self) -> tuple[sparse_gp.Evidence, Tensor, Tensor]:
        evidence, points = self._evidence(), self._standardized(self.inducing[: int(self.n_inducing)])
        return evidence, self._covariance(points, points), self.likelihood.noise.squeeze()

    def _absorb_all(self, rows: Tensor) -> None:
        # Small early blocks, so that the kernel is fitted before it decides what to keep.
        while len(rows):
            size = min(max(int(self.n_absorbed), _FIRST_FIT), _LARGEST_BLOCK)
            block, rows = rows[:size], rows[size:]
            self._absorb(block[:, :-1], block[:, -1])
            if self._fit_is_due():
                self._fit_hyperparameters()
        self.n_waiting.zero_()
        self._refresh_posterior()

    def _fit_is_due(self) -> bool:
        seen, last = int(self.n_absorbed), int(self.last_fit)
        if self.fit_interval is None:
            return False
        surprised = last > 0 and bool(self._evidence().reward_std > _SURPRISE * self.fitted_std)
        return surprised or seen - last >= min(max(last, _FIRST_FIT), self.fit_interval)

    def _absorb(self, x: Tensor, y: Tensor) -> None:
        n = int(self.n_inducing)
        self.n_absorbed += len(x)
        scaled = slice(self.input_dim - self.n_unscaled)
        # Centred like the rewards, over all observations, which a kernel without an offset relies on.
        self.input_mean[scaled] += (x - self.input_mean).sum(0)[scaled] / self.n_absorbed
        points, position = torch.cat([self.inducing[:n], x]).unique(dim=0, return_inverse=True)
        # Over distinct inputs: weighted by visits, an agent that repeats itself would shrink the scale until
        # everything else looked far away, and so unsafe.
        self.input_variance[scaled] = points.var(0, correction=0)[scaled]
        old = self.summary[: n + 2, : n + 2]
        design = old.new_zeros(n + 2 + len(x), len(points))
        design[: n + 2, position[:n]] = old[:, :n]
        design[n + 2 :].scatter_(1, position[n:, None], 1.0)
        if len(points) > self.capacity:
            preference = x.new_ones(len(points)).index_fill(0, position[:n], _INCUMBENT_PREFERENCE)
            standard = self._standardized(points)
            kept, dropped, weights = select_inducing(
                self._covariance(standard, standard), preference, self.capacity
            )
            points, design = points[kept], design[:, kept] + design[:, dropped] @ weights
        targets = torch.cat([old[:, n:], torch.stack([torch.ones_like(y), y], -1)])

        n = len(points)
        self.summary[: n + 2, : n + 2] = sparse_gp.triangular_summary(torch.cat([design, targets], -1))
        self.inducing[:n] = points
        self.n_inducing.fill_(n)

    def _refresh_posterior(self) -> None:
        evidence, kernel, noise = self._problem()
        n = len(kernel)
        self.mean_weights[:n], self.variance_factor[:n, :n] = sparse_gp.posterior_factors(
            evidence, kernel, noise
        )
        self.reward_scale.copy_(torch.stack([evidence.reward_mean, evidence.reward_std]))

    def _fit_hyperparameters(self) -> None:
        """Climb from the current values and from the initial ones, since a warm start can stay stuck."""
        evidence = self._evidence()
        if evidence.is_constant:  # the best fit would be a flat function, known everywhere with certainty
            return
        pairs = zip(self.parameters(), self._initial_values, strict=True)
        if trainable := [(parameter, initial) for parameter, initial in pairs if parameter.requires_grad]:
            parameters, initial = zip(*trainable, strict=True)
            current = [parameter.detach().clone() for parameter in parameters]
            minimize(self._negative_log_posterior, parameters, [current, initial], _FIT_ITERATIONS)
        self.last_fit.copy_(self.n_absorbed)
        self.fitted_std.copy_(evidence.reward_std)

    def _negative_log_posterior(self) -> Tensor:
        total = self.log_marginal_likelihood()
        for _, module, prior, closure, _ in self.kernel.named_priors():
            total = total + prior.log_prob(closure(module)).sum()
        return -total / self.n_inducing
