"""XQC's networks: batch norm before every activation, and weights of unit norm (Palenicek et al. 2025)."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rl_plugins._util.memory import require_memory

CRITIC_LAYERS, ACTOR_LAYERS, N_ATOMS = (128, 128, 128), (128, 128), 51
_EPSILON = 1e-5
_INPUT_EPSILON = 1e-2  # so that an input which a batch happens to hold constant is not blown up
_LOG_STD_RANGE = (-10, 2)
_MOST_RESCALED, _MOST_SHIFTED = 3, 5  # Ioffe (2017)


class _FromBatch(NamedTuple):
    """The arguments of ``batch_statistics``."""

    tracks: bool
    valid: Tensor | None
    renormalizes: bool


class _BatchNorm(nn.Module):
    """Of ``[members, features, batch]``, where each feature's readings lie side by side in memory."""

    def __init__(self, n_members: int, n_features: int, epsilon: float, shifts: bool = True) -> None:
        super().__init__()
        shape, self.epsilon, self.momentum = (n_members, n_features, 1), epsilon, 0.01
        self.weight = nn.Parameter(torch.ones(shape))
        self.bias = (nn.Parameter if shifts else nn.Buffer)(torch.zeros(shape))
        self.running_mean, self.running_var = nn.Buffer(torch.zeros(shape)), nn.Buffer(torch.ones(shape))

    def forward(self, x: Tensor, batch: _FromBatch | None) -> Tensor:
        if batch is None:
            return self._normalized(x, self.running_mean, self.running_var, self.weight, self.bias)
        if batch.valid is None and not batch.renormalizes:  # the same formula, in a third of the time
            affine = (self.weight.flatten(), self.bias.flatten())
            output, mean, inverse_std = torch.native_batch_norm(
                x.reshape(1, -1, x.shape[-1]), *affine, None, None, True, 0.0, self.epsilon
            )
            if batch.tracks:
                self._track(mean, (inverse_std.pow(-2) - self.epsilon).clamp_min(0))
            return output.view_as(x)
        valid = torch.ones_like(x[0, 0], dtype=torch.bool) if batch.valid is None else batch.valid
        x, count = x.where(valid, 0), valid.sum().clamp_min(1)
        mean = x.sum(-1, keepdim=True) / count
        variance = tracked = (x - mean).where(valid, 0).square().sum(-1, keepdim=True) / count
        weight: Tensor = self.weight
        bias: Tensor = self.bias
        if batch.renormalizes:
            offset, inverse_std = mean.detach() - self.running_mean, (self.running_var + self.epsilon).rsqrt()
            ratio = (variance.detach() + self.epsilon).sqrt() * inverse_std
            bias = bias + weight * (offset * inverse_std).clamp(-_MOST_SHIFTED, _MOST_SHIFTED)
            weight = weight * ratio.clamp(1 / _MOST_RESCALED, _MOST_RESCALED)
            tracked = variance + offset.square()  # batches differ from each other too
        if batch.tracks:
            self._track(mean, tracked)
        return self._normalized(x, mean, variance, weight, bias)

    def _normalized(self, x: Tensor, mean: Tensor, variance: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        gain = weight * (variance + self.epsilon).rsqrt()
        return torch.addcmul(bias - gain * mean, x, gain)

    @torch.no_grad()
    def _track(self, mean: Tensor, variance: Tensor) -> None:
        self.running_mean.lerp_(mean.view_as(self.running_mean), self.momentum)
        self.running_var.lerp_(variance.view_as(self.running_var), self.momentum)


class NormalizedMLP(nn.Module):
    """Independent networks in one pass, from ``[*, in]`` to ``[*, members, out]``.

    The input passes through batch norm, and each hidden layer is a linear map, batch norm and an activation.
    In training mode too it uses running statistics, except within ``batch_statistics``.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        n_members: int,
        hidden: Sequence[int],
        activation: type[nn.Module] = nn.ReLU,
    ) -> None:
        if n_members < 1:
            raise ValueError(f"There must be at least one network, got {n_members}.")
        super().__init__()
        shapes = [
            (n_members, after, before) for before, after in pairwise((in_features, *hidden, out_features))
        ]
        require_memory(5 * 4 * sum(torch.Size(x).numel() for x in shapes), f"Training layers of {hidden}")
        self.weights = nn.ParameterList(map(torch.randn, shapes))
        self.bias = nn.Parameter(torch.zeros(n_members, out_features, 1))
        # The next batch norm would undo a shift, whose gradient is then nothing but rounding error.
        self.input_norm = _BatchNorm(n_members, in_features, _INPUT_EPSILON, shifts=False)
        self.norms = nn.ModuleList(_BatchNorm(n_members, size, _EPSILON) for size in hidden)
        self.activation = activation()
        self.from_batch: _FromBatch | None = None
        self.normalize_weights()

    def forward(self, x: Tensor) -> Tensor:
        *hidden, last = self.weights
        columns = x.reshape(-1, x.shape[-1]).to(last.dtype).T.expand(len(last), -1, -1)
        output = self.input_norm(columns, self.from_batch)
        for weight, norm in zip(hidden, self.norms, strict=True):
            output = self.activation(norm(torch.bmm(weight, output), self.from_batch))
        output = torch.baddbmm(self.bias.mT, output.mT, last.mT)
        return output.transpose(0, 1).reshape(*x.shape[:-1], *self.bias.shape[:2])

    @torch.no_grad()
    def normalize_weights(self) -> None:
        """Give each unit's weights the norm 1, so that the learning rate keeps its effect."""
        for weight in self.weights:
            weight.div_(torch.linalg.vector_norm(weight, dim=-1, keepdim=True))


def normalized_parts(module: nn.Module) -> list[NormalizedMLP]:
    return [part for part in module.modules() if isinstance(part, NormalizedMLP)]


@contextmanager
def batch_statistics(
    module: nn.Module, tracks: bool, valid: Tensor | None = None, renormalizes: bool = False
) -> Iterator[None]:
    """Within this, ``module``'s normalized networks use the statistics of their input's ``valid`` rows.

    With ``tracks``, their running statistics follow those. With ``renormalizes``, the batch's statistics
    shape only the gradients, and the outputs are those of the running ones (Ioffe 2017).
    """
    parts = normalized_parts(module)
    for part in parts:
        part.from_batch = _FromBatch(tracks, None if valid is None else valid.flatten(), renormalizes)
    try:
        yield
    finally:
        for part in parts:
            part.from_batch = None


class NormalizedCritics(NormalizedMLP):
    """XQC's critics: from its concatenated inputs to ``[*, n_critics, n_atoms]`` logits of the return.

    ``XQCLoss`` trains it, and ``functional.categorical_mean`` gives Q.

    Examples:
        >>> critics = NormalizedCritics(in_features=3 + 1)
        >>> critics(torch.randn(5, 3), torch.rand(5, 1)).shape
        torch.Size([5, 2, 51])
    """

    def __init__(
        self,
        in_features: int,
        n_atoms: int = N_ATOMS,
        n_critics: int = 2,
        *,
        hidden: Sequence[int] = CRITIC_LAYERS,
        activation: type[nn.Module] = nn.ReLU,
    ) -> None:
        if n_atoms < 2:
            raise ValueError(f"n_atoms must be at least 2, got {n_atoms}.")
        super().__init__(in_features, n_atoms, n_critics, hidden, activation)

    def forward(self, *inputs: Tensor) -> Tensor:
        return super().forward(torch.cat(inputs, -1))


class NormalizedActor(NormalizedMLP):
    """XQC's actor: from its concatenated inputs to a Gaussian's mean and σ, before the tanh."""

    def __init__(
        self,
        in_features: int,
        n_actions: int,
        *,
        hidden: Sequence[int] = ACTOR_LAYERS,
        activation: type[nn.Module] = nn.ReLU,
    ) -> None:
        super().__init__(in_features, 2 * n_actions, 1, hidden, activation)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        mean, spread = super().forward(torch.cat(inputs, -1)).squeeze(-2).chunk(2, -1)
        low, high = _LOG_STD_RANGE
        return mean, (low + (high - low) * (spread.tanh() + 1) / 2).exp()
