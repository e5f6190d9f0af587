"""A streaming Gaussian process whose cost does not grow with its data."""

import math
from copy import deepcopy
from typing import Any

import gpytorch
import numpy as np
import torch
from gpytorch.constraints import GreaterThan
from gpytorch.kernels import Kernel
from torch import Tensor, nn

from rl_plugins._migrations.state_dicts import upgrade_reward_gp
from rl_plugins._util.gradients import without_gradients
from rl_plugins._util.memory import require_memory
from rl_plugins.functional import sparse_gp
from rl_plugins.functional.minimize import minimize
from rl_plugins.functional.outliers import without_wild
from rl_plugins.functional.tensors import require_shape
from rl_plugins.modules.gp.calibration import Calibration
from rl_plugins.modules.gp.inducing_points import select_inducing
from rl_plugins.modules.gp.kernels import RBFBasis, covariance, default_kernel, is_scaled_rbf, rbf_settings
from rl_plugins.modules.gp.linear_algebra import Array, product, squared_norms, with_rows

_FIRST_FIT = 32
_FIT_ITERATIONS, _ROUTINE_ITERATIONS = 15, 4
_SURPRISE = 1.5  # growth of the rewards' spread that calls for a fit ahead of schedule
# Each change of inducing points loses a little of the data, so a newcomer must be clearly better.
_INCUMBENT_PREFERENCE = 4.0
_NOVEL = 0.01  # a variance, left unexplained by the inducing points, that is too large to wait
# Rewards teach little where the variance is this share of the noise, and they err by so many deviations.
_KNOWN, _EXPECTED = 0.25, 3.0
_JITTER = 1e-11
_LARGEST_BLOCK, _BACKLOG = 256, 512
_FEW_ROWS = 256
_PREDICTED_AT_ONCE = 2**18  # rows times inducing points


def _zeros(*shape: int, dtype: torch.dtype = torch.float64) -> Tensor:
    return nn.Buffer(torch.zeros(shape, dtype=dtype))


def _like(example: Array, *tensors: Tensor) -> tuple[Array, ...]:
    return tensors if isinstance(example, Tensor) else tuple(tensor.numpy() for tensor in tensors)


def _tensors(*arrays: Array) -> tuple[Tensor, ...]:
    return tuple(array if isinstance(array, Tensor) else torch.from_numpy(array) for array in arrays)


class RewardGP(nn.Module):
    """GP regression with at most ``capacity`` inducing points, in float64, on standardized data.

    It is the exact GP while the data hold no more than ``capacity`` distinct inputs, however often each is
    repeated. Beyond that, observations are projected onto the inducing points, which move to cover new
    regions. All state has a fixed size and is in ``state_dict``.

    Each reward is predicted before it is learnt from. σ widens where those predictions err more than they
    should, and takes in any error that neighbouring inputs do not show to be noise. If ``coverage`` stays
    short even so, the GP warns.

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
        widen: whether σ may widen. It never does while the hyperparameters are left as given.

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
        widen: bool = True,
    ) -> None:
        if min(input_dim, capacity, update_interval, 1 if fit_interval is None else fit_interval) < 1:
            raise ValueError("input_dim, capacity, update_interval and fit_interval must be at least 1.")
        if not noise > 1e-6:
            raise ValueError(f"noise must exceed 1e-6, got {noise}.")
        if not 0 <= n_unscaled <= input_dim:
            raise ValueError(f"n_unscaled must be in [0, {input_dim}], got {n_unscaled}.")
        require_memory(3 * 8 * int(capacity) ** 2, f"A GP with capacity={capacity} inducing points")
        super().__init__()
        self.n_unscaled, self.widen = n_unscaled, widen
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
        self.calibration = Calibration(self.input_dim)
        # Observations that are not yet in the summary.
        self.backlog, self.n_backlog = _zeros(_BACKLOG, self.input_dim + 1), _zeros(dtype=torch.long)
        self.kernel_factor, self.is_sparse = _zeros(self.capacity, self.capacity), _zeros(dtype=torch.bool)
        self.is_varied = _zeros(dtype=torch.bool)
        self.checksum = _zeros()  # of the hyperparameters that the posterior was made with
        self.variance_map = nn.Buffer(torch.tensor([1.0, 0.0], dtype=torch.float64))  # factor and addend
        self._basis: tuple[Any, RBFBasis] | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "_basis": None})

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        upgrade_reward_gp(self, state_dict, prefix)
        if (waiting := state_dict.get(prefix + "waiting")) is not None and len(waiting) != len(self.waiting):
            # Saved with another update_interval. Room for both keeps every waiting row.
            self.waiting = self.waiting.new_zeros(max(len(waiting), len(self.waiting)), self.input_dim + 1)
            room = len(self.waiting) - len(waiting)
            state_dict[prefix + "waiting"] = nn.functional.pad(waiting, (0, 0, 0, room))
        super()._load_from_state_dict(state_dict, prefix, *args)

    @property
    def n_observations(self) -> int:
        """How many rewards have been observed, those still waiting included."""
        return int(self.n_absorbed) + int(self.n_backlog) + int(self.n_waiting)

    @property
    def coverage(self) -> float:
        """The share of the last 512 rewards within two standard deviations, noise included, of the
        prediction made before learning them. About 0.95 is right. NaN before the first update."""
        return self.calibration.coverage

    @property
    def widening(self) -> float:
        """The factor by which σ is now widened at a typical recent input; 1 if it is not."""
        return self.calibration.widening

    def observe(self, inputs: Tensor, rewards: Tensor) -> None:
        """Learn from ``inputs`` ``[*, input_dim]`` and their ``rewards`` ``[*]``."""
        require_shape("rewards", rewards, inputs.shape[:-1])
        waiting, n_waiting = self.waiting, self.n_waiting
        rows = torch.cat([self._flat(inputs).to(waiting), rewards.reshape(-1, 1).to(waiting)], -1).detach()
        if not np.isfinite(rows.numpy(force=True)).all():
            raise ValueError(
                "The GP got a NaN or infinite input or reward. Mark such rewards as not observed."
            )
        start = int(n_waiting)
        if (end := start + rows.shape[0]) < self.update_interval:
            waiting[start:end] = rows
            n_waiting.fill_(end)
        else:
            self._learn(torch.cat([waiting[:start], rows]))

    @torch.no_grad()
    def flush(self) -> None:
        """Learn now from the observations that wait for ``update_interval`` to pass."""
        if self.n_waiting:
            self._learn(self.waiting[: int(self.n_waiting)].clone())

    @without_gradients
    def predict(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and standard deviation of the noise-free reward, ``[*]``, in float64 and reward units."""
        x = self._flat(inputs)
        size = max(_PREDICTED_AT_ONCE // max(self.capacity, self.input_dim), _FEW_ROWS)
        if torch.compiler.is_exporting() or x.shape[0] <= size:
            moments = self._moments(x)
        else:
            moments = x.new_empty(2, len(x), dtype=torch.float64).unbind()
            for block, mean, std in zip(*(part.split(size) for part in (x, *moments)), strict=True):
                mean[:], std[:] = self._moments(block)
        mean, std = (moment.reshape(inputs.shape[:-1]).to(inputs.device) for moment in moments)
        return mean, std

    def log_marginal_likelihood(self) -> Tensor:
        """log p(standardized rewards) under the current hyperparameters."""
        return sparse_gp.log_marginal_likelihood(*self._problem())

    @torch.no_grad()
    def fit(self) -> None:
        """Take in waiting observations, and fit the hyperparameters now."""
        self.flush()
        self._follow_edits()
        if self.n_backlog:
            self._absorb(self.backlog[: int(self.n_backlog)])
        self._fit_hyperparameters(thorough=True)
        self._refresh_posterior()
        self._refresh_widening()

    @property
    def _widens(self) -> bool:
        # Constant rewards give no scale to judge by.
        return bool(self.widen and (self.fit_interval or self.last_fit) and self.is_varied)

    def _flat(self, inputs: Tensor) -> Tensor:
        if self.summary.dtype != torch.float64:
            raise TypeError("The GP must stay in float64; keep it out of .float() and .half() calls.")
        require_shape("GP inputs", inputs, (*inputs.shape[:-1], self.input_dim))
        return inputs.reshape(-1, self.input_dim)

    def _spread(self) -> Tensor:
        std = self.input_variance.sqrt()
        return torch.where(sparse_gp.is_negligible(std, self.input_mean), 1.0, std)

    def _marking_first_moves(self, x: Tensor) -> Tensor:
        """An input that has never moved has no scale, so any move of it counts as a move by 1."""
        n_scaled = self.input_dim - self.n_unscaled
        if not torch.compiler.is_compiling() and self.input_variance[:n_scaled].all():
            return x
        x, centre = x.to(self.input_mean), self.input_mean
        is_still = (self.input_variance == 0) & (torch.arange(self.input_dim, device=x.device) < n_scaled)
        has_moved = ~sparse_gp.is_negligible((x - centre).abs(), centre)
        return torch.where(is_still & has_moved & (self.n_inducing > 0), centre + (x - centre).sign(), x)

    def _standardized(self, x: Tensor) -> Tensor:
        return (x - self.input_mean) / self._spread()

    def _gram(self, x: Tensor) -> Tensor:
        points = self._standardized(x)
        return covariance(self.kernel, points, points)

    def _prior(self, x: Tensor, n: int) -> tuple[Array, Array]:
        """The prior variance at ``x``, and the covariance of the first ``n`` inducing points with it."""
        kernel, inducing, centre = self.kernel, self.inducing, self.input_mean
        if not is_scaled_rbf(kernel):
            x, inducing = self._standardized(x.to(centre)), self._standardized(inducing[:n])
            cross = covariance(kernel, inducing, x) if n and x.shape[0] else x.new_zeros(n, x.shape[0])
            return covariance(kernel, x, x, diag=True), cross
        # Every update asks, and GPyTorch's general path is slower.
        if torch.compiler.is_compiling() or not centre.is_cpu or x.shape[0] > _FEW_ROWS:
            basis = RBFBasis.around(inducing[:n], kernel, centre, self._spread())
            return basis.variance, basis.covariance(x.to(centre))
        # Keyed by value, since collectors and users also change the state in place.
        key = n, rbf_settings(kernel), [t.numpy().tobytes() for t in (inducing, centre, self.input_variance)]
        if (cached := self._basis) is None or cached[0] != key:
            parts = RBFBasis.around(inducing[:n], kernel, centre, self._spread())
            cached = self._basis = key, RBFBasis(*(part.numpy(force=True).copy() for part in parts))
        return cached[1].variance, cached[1].covariance(x.to(centre).numpy(force=True))

    def _posterior(self, x: Tensor) -> tuple[Array, Array, Array, Array]:
        """The standardized mean, the variance before widening, k(inducing, x), and Bk."""
        is_exporting = torch.compiler.is_exporting()  # a graph's sizes cannot depend on a tensor's value
        n = self.capacity if is_exporting else int(self.n_inducing)
        prior_variance, cross = self._prior(self._marking_first_moves(x), n)
        if is_exporting:
            cross = cross * (torch.arange(n, device=cross.device) < self.n_inducing).unsqueeze(-1)
        weights, factor = _like(cross, self.mean_weights, self.variance_factor)
        explained = product(factor[:n, :n], cross, is_upper=True)
        return weights[:n] @ cross, (prior_variance - squared_norms(explained)).clip(0), cross, explained

    def _moments(self, x: Tensor) -> tuple[Tensor, ...]:
        mean, variance, *_ = self._posterior(x)
        (shift, scale), (factor, addend) = _like(mean, self.reward_scale, self.variance_map)
        return _tensors(shift + scale * mean, scale * (factor * variance + addend) ** 0.5)

    def _evidence(self) -> sparse_gp.Evidence:
        if not (n := int(self.n_inducing)):
            raise ValueError("The GP has taken in no observation yet.")
        return sparse_gp.standardized_evidence(self.summary[: n + 2, : n + 2])

    def _problem(self) -> tuple[sparse_gp.Evidence, Tensor, Tensor]:
        evidence = self._evidence()
        return evidence, self._gram(self.inducing[: int(self.n_inducing)]), self.likelihood.noise.squeeze()

    def _checksum(self) -> Tensor:
        return torch.cat([parameter.flatten() for parameter in self.parameters()]).sum()

    @torch.no_grad()
    def _learn(self, rows: Tensor) -> None:
        self.n_waiting.zero_()
        self.waiting.zero_()  # so that the state does not depend on how the rows were handed over
        self._follow_edits()
        while len(rows):
            # Small early blocks, so that some are scored, and the kernel is fitted before it picks points.
            size = min(max(int(self.n_absorbed), 4), _LARGEST_BLOCK)
            block, rows = rows[:size], rows[size:]
            is_routine, *scores = self._score(block)
            backlog = torch.cat([self.backlog[: int(self.n_backlog)], block])
            if self._may_wait(backlog) and (is_routine or self._update_in_place(block[:, :-1], *scores)):
                self.backlog[: len(backlog)] = backlog
                self.n_backlog.fill_(len(backlog))
            else:
                self._absorb(backlog)
                self._fit_if_due()
                self._refresh_posterior()
        self._refresh_widening()
        self.calibration.warn_if_short()

    def _follow_edits(self) -> None:
        if self.n_inducing and self.checksum != self._checksum():
            self._refresh_posterior()

    def _score(self, rows: Tensor) -> tuple[bool, Tensor, Tensor, Tensor]:
        """Tell the calibration how well ``rows`` are predicted.

        Returns whether they teach little, and their errors, k and Bk.
        """
        calibration, (shift, scale), n = self.calibration, self.reward_scale.tolist(), len(rows)
        noise, both = float(self.likelihood.noise), rows
        if adjusts := self._widens:
            neighbours, distances = calibration.neighbours(rows, self.input_mean, self._spread())
            both = torch.cat([rows, neighbours])
        mean, variance, cross, explained = _tensors(*self._posterior(both[:, :-1]))
        errors, variance = ((both[:, -1] - shift) / scale - mean).view(-1, n), variance[:n]
        deviations = errors / (variance + noise).sqrt()
        calibration.remember(rows, deviations[0])
        if adjusts:
            noise_ratio = noise / variance.clamp_min(1e-12)
            calibration.adjust(deviations[0], deviations[1], distances, noise_ratio, not self.is_sparse)
        is_routine = float(variance.max()) < _KNOWN * noise and float(deviations[0].abs().max()) < _EXPECTED
        return is_routine, errors[0], cross[:, :n], explained[:, :n]

    def _may_wait(self, backlog: Tensor) -> bool:
        limit = min(_BACKLOG, int(self.n_absorbed) // 4)
        return bool(self.is_sparse) and len(backlog) < limit and not any(self._reasons_to_fit(backlog[:, -1]))

    def _interpolate(self, prior_variance: Tensor, cross: Tensor, least: float) -> tuple[Tensor, Tensor]:
        """Weights ``[m, new]`` on the inducing points, and which new points they leave enough unexplained
        to earn a place: more than ``least``, and clearly more than the weakest incumbent explains."""
        n = len(cross)
        factor = self.kernel_factor[:n, :n]
        whitened = torch.linalg.solve_triangular(factor, cross, upper=False)
        weakest = factor.diagonal().min().square() if n == self.capacity else 0.0
        is_new = prior_variance - squared_norms(whitened) > max(least, _INCUMBENT_PREFERENCE * float(weakest))
        return torch.linalg.solve_triangular(factor.T, whitened, upper=True), is_new

    def _update_in_place(self, x: Tensor, errors: Tensor, cross: Tensor, explained: Tensor) -> bool:
        """Update the posterior alone, which is far cheaper than ``_absorb``, unless an input is novel."""
        n, prior = len(cross), self._gram(self._marking_first_moves(x))
        weights, is_novel = self._interpolate(prior.diagonal(), cross, _NOVEL)
        if is_novel.any():
            return False
        prior.diagonal().add_(self.likelihood.noise)
        reduction = self.variance_factor[:n, :n]
        step, new_rows = sparse_gp.posterior_step(reduction, explained, weights, prior, errors)
        self.mean_weights[:n] += step
        reduction.copy_(with_rows(reduction, new_rows))
        return True

    def _reasons_to_fit(self, more: Tensor) -> tuple[bool, bool]:
        """Whether the rewards, with ``more`` than the summary has, spread far wider; and if a fit is next."""
        absorbed, last = int(self.n_absorbed), int(self.last_fit)
        seen, (mean, std) = absorbed + len(more), self.reward_scale.tolist()
        squares = (absorbed * std**2 if self.is_varied else 0.0) + float((more - mean).square().sum())
        std = math.sqrt(squares / seen)
        if self.fit_interval is None or sparse_gp.is_negligible(std, mean):
            return False, False
        surprised = last > 0 and std > _SURPRISE * float(self.fitted_std)
        return surprised, seen - last >= min(max(last, _FIRST_FIT), self.fit_interval)

    def _fit_if_due(self) -> None:
        surprised, is_next = self._reasons_to_fit(self.backlog[:0, -1])
        if surprised or is_next:
            has_doubled = int(self.n_absorbed).bit_length() > int(self.last_fit).bit_length()
            self._fit_hyperparameters(thorough=surprised or has_doubled)

    def _absorb(self, rows: Tensor) -> None:
        """Add ``rows``, which include the backlog, to the summary, and choose inducing points among them."""
        n, x, targets = (
            int(self.n_inducing),
            rows[:, :-1],
            torch.cat([torch.ones_like(rows[:, -1:]), rows[:, -1:]], -1),
        )
        old = self.summary[: n + 2, : n + 2]
        if self.is_sparse and n == self.capacity:  # most rows have no chance, and choosing among all is slow
            prior_variance, cross = _tensors(*self._prior(self._marking_first_moves(x), n))
            weights, is_new = self._interpolate(prior_variance, cross, 0.0)
            old = with_rows(old, torch.cat([weights.T, targets], -1)[~is_new])
            x, targets = x[is_new], targets[is_new]
        self.n_backlog.zero_()
        self.n_absorbed += len(rows)
        scaled = slice(self.input_dim - self.n_unscaled)
        # Centred like the rewards, over all observations, which a kernel without an offset relies on.
        self.input_mean[scaled] += (rows[:, :-1] - self.input_mean).sum(0)[scaled] / self.n_absorbed
        points, position = torch.cat([self.inducing[:n], x]).unique(dim=0, return_inverse=True)
        # Over distinct inputs: weighted by visits, an agent that repeats itself would shrink the scale until
        # everything else looked far away, and so unsafe.
        self.input_variance[scaled] = without_wild(points).var(0, correction=0)[scaled]
        design = old.new_zeros(n + 2 + len(x), len(points))
        design[: n + 2, position[:n]] = old[:, :n]
        design[n + 2 :].scatter_(1, position[n:, None], 1.0)
        if len(points) > self.capacity:
            preference = x.new_ones(len(points)).index_fill(0, position[:n], _INCUMBENT_PREFERENCE)
            kept, dropped, weights = select_inducing(self._gram(points), preference, self.capacity)
            points, design = points[kept], design[:, kept] + design[:, dropped] @ weights
            self.is_sparse.fill_(True)
        targets = torch.cat([old[:, n:], targets])

        n = len(points)
        self.summary[: n + 2, : n + 2] = sparse_gp.triangular_summary(torch.cat([design, targets], -1))
        self.inducing[:n] = points
        self.n_inducing.fill_(n)
        evidence = self._evidence()
        self.reward_scale.copy_(torch.stack([evidence.reward_mean, evidence.reward_std]))
        self.is_varied.fill_(not evidence.is_constant)

    def _refresh_posterior(self) -> None:
        evidence, kernel, noise = self._problem()
        n = len(kernel)
        posterior = sparse_gp.posterior_factors(evidence, kernel, noise)
        self.mean_weights[:n], self.variance_factor[:n, :n] = posterior
        is_measurable = self._widens and not self.is_sparse
        self.calibration.misfit.fill_(
            sparse_gp.lack_of_fit(evidence, kernel, *posterior) if is_measurable else 0
        )
        if self.is_sparse:
            jitter = _JITTER * kernel.diagonal().max().clamp_min(1.0) * torch.eye(n).to(kernel)
            self.kernel_factor[:n, :n] = torch.linalg.cholesky(kernel + jitter)
        self.checksum.copy_(self._checksum())

    def _refresh_widening(self) -> None:
        factor, doubt, misfit = self.calibration.factor, self.calibration.doubt, self.calibration.misfit
        missed = torch.maximum(doubt * self.likelihood.noise.squeeze(), misfit)
        self.variance_map.copy_(torch.stack([factor, factor * missed]))

    def _fit_hyperparameters(self, thorough: bool) -> None:
        """Climb from the current values; if ``thorough``, also from the initial ones, in case it is stuck."""
        evidence = self._evidence()
        if evidence.is_constant:  # the best fit would be a flat function, known everywhere with certainty
            return
        pairs = zip(self.parameters(), self._initial_values, strict=True)
        if trainable := [(parameter, initial) for parameter, initial in pairs if parameter.requires_grad]:
            parameters, initial = zip(*trainable, strict=True)
            current = [parameter.detach().clone() for parameter in parameters]
            starts, iterations = (
                ([current, initial], _FIT_ITERATIONS) if thorough else ([current], _ROUTINE_ITERATIONS)
            )
            minimize(self._negative_log_posterior, parameters, starts, iterations)
        self.last_fit.copy_(self.n_absorbed)
        self.fitted_std.copy_(evidence.reward_std)

    def _negative_log_posterior(self) -> Tensor:
        total = self.log_marginal_likelihood()
        for _, module, prior, closure, _ in self.kernel.named_priors():
            total = total + prior.log_prob(closure(module)).sum()
        return -total / self.n_inducing
