"""Many Q networks as one batched network."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torchrl.envs import ExplorationType, exploration_type

from rl_plugins._util.memory import require_memory
from rl_plugins.functional import scaled_noise
from rl_plugins.modules.values.q_networks import Dueling
from rl_plugins.modules.values.scales import Scales

_NOISE_SCALE, _NARROW = 0.5, 8
_AUTO_WEIGHT = 5.0  # of a prior beside the network, before both are put in the task's units


class EnsembleLinear(nn.Module):
    """Linear layers, from ``[members, batch, in]`` or ``[batch, in]`` to ``[members, batch, out]``.

    Indices, ``[batch]``, stand for one-hot rows and are looked up. With ``copies``, the members are repeated:
    the copies start equal and then train apart. ``noisy`` adds factorized noise, drawn at each call while the
    exploration type is ``RANDOM``.
    """

    def __init__(
        self, in_features: int, out_features: int, n_members: int, copies: int = 1, noisy: bool = False
    ) -> None:
        if n_members < 1:
            raise ValueError(f"n_members must be at least 1, got {n_members}.")
        super().__init__()
        std = in_features**-0.5
        weight = nn.init.trunc_normal_(torch.empty(n_members, in_features, out_features)) * std
        self.weight = nn.Parameter(weight.repeat(copies, 1, 1))
        self.bias = nn.Parameter(torch.zeros(copies * n_members, 1, out_features))
        self.noisy = noisy
        if noisy:
            self.weight_sigma = nn.Parameter(torch.full_like(self.weight, _NOISE_SCALE * std))
            self.bias_sigma = nn.Parameter(torch.full_like(self.bias, _NOISE_SCALE * std))

    def forward(self, x: Tensor) -> Tensor:
        weight: Tensor = self.weight
        bias: Tensor = self.bias
        if self.noisy and exploration_type() is ExplorationType.RANDOM:
            incoming = scaled_noise(torch.randn_like(weight[..., :1]))
            outgoing = scaled_noise(torch.randn_like(bias))
            weight = weight + self.weight_sigma * incoming * outgoing
            bias = bias + self.bias_sigma * outgoing
        if x.ndim == 1:
            return weight.index_select(1, x) + bias
        x = x.to(weight.dtype).expand(len(weight), -1, -1)
        if weight.shape[-1] < _NARROW:  # on a CPU, the transposed product is four times as fast
            return torch.bmm(weight.mT, x.mT).mT + bias
        return torch.bmm(x, weight) + bias


class EnsembleMLP(nn.Sequential):
    """From ``[*, in]``, or from indices ``[*]`` if ``index_input``, to ``[*, members, out]``."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        n_members: int,
        hidden: Sequence[int],
        activation: type[nn.Module] = nn.ReLU,
        *,
        copies: int = 1,
        noisy: bool = False,
        index_input: bool = False,
    ) -> None:
        sizes = list(zip((in_features, *hidden), (*hidden, out_features), strict=True))
        n_weights = (
            copies * int(n_members) * sum((int(inputs) + 1) * int(outputs) for inputs, outputs in sizes)
        )
        # Each float32 weight also has a target, a gradient and Adam's two moments.
        require_memory(5 * 4 * n_weights, f"Training an ensemble of n_members={n_members}")
        layers: list[nn.Module] = []
        for inputs, outputs in sizes:
            layers += [EnsembleLinear(inputs, outputs, n_members, copies, noisy), activation()]
        super().__init__(*layers[:-1])
        self.index_input = index_input

    def forward(self, x: Tensor) -> Tensor:
        batch = x.shape if self.index_input else x.shape[:-1]
        output = super().forward(x.reshape(-1).long() if self.index_input else x.reshape(-1, x.shape[-1]))
        return output.transpose(0, 1).reshape(*batch, len(output), output.shape[-1])


class HyperMLP(EnsembleMLP):
    """An ``EnsembleMLP`` whose members share one network: member k is μ + z_k · u (Li et al. 2024).

    The network gives μ and ``index_dim`` directions u. The z_k are fixed points of the unit sphere, in
    opposite pairs, and the same for every such module.
    """

    def __init__(
        self, in_features: int, out_features: int, n_members: int, *args: Any, index_dim: int, **kwargs: Any
    ) -> None:
        if index_dim < 1 or n_members < 2:
            raise ValueError(
                f"A shared network needs index_dim >= 1 and n_members >= 2, got {index_dim} and {n_members}."
            )
        if kwargs.get("copies", 1) != 1:
            raise ValueError("Members that share a network have one head each: drop index_dim or copies.")
        require_memory(4 * n_members * index_dim, f"n_members={n_members} with index_dim={index_dim}")
        super().__init__(in_features, (1 + index_dim) * out_features, 1, *args, **kwargs)
        points = torch.randn(math.ceil(n_members / 2), index_dim, generator=torch.Generator().manual_seed(0))
        points = nn.functional.normalize(torch.cat([points, -points])[:n_members])
        self.mixture = nn.Buffer(nn.functional.pad(points, (1, 0), value=1.0))

    def forward(self, x: Tensor) -> Tensor:
        parts = super().forward(x).squeeze(-2).unflatten(-1, (-1, self.mixture.shape[1]))
        return nn.functional.linear(parts, self.mixture).transpose(-1, -2)


class WithPrior(nn.Module):
    """``network + scale · prior``, where the prior never trains (Osband et al. 2018).

    With ``scales``, both read normalized observations, and their sum is in its unit. Members that
    share a network are all raised by ``optimism`` standard deviations, so that what is unknown looks good.
    """

    is_optimistic, optimism = False, 1.0

    def __init__(
        self,
        network: nn.Module,
        prior: nn.Module | None,
        scale: float | str,
        scales: Scales | None = None,
        optimism: float = 1.0,
    ) -> None:
        if scale != "auto" and (isinstance(scale, str) or not scale >= 0):
            raise ValueError(f"prior_scale must be 'auto' or a number that is not negative, got {scale!r}.")
        super().__init__()
        self.network = network
        self.prior = None if prior is None else prior.requires_grad_(False).eval()
        self.scale = _AUTO_WEIGHT if isinstance(scale, str) else scale
        self.scales = scales
        for head in () if prior is None else prior.modules():
            if isinstance(head, HyperMLP):
                # A prior on μ would turn all members away from the same untried actions.
                head.mixture[:, 0], self.is_optimistic = 0, True
        if not 0 <= optimism < math.inf:
            raise ValueError(f"optimism must be finite and at least 0, got {optimism}.")
        if optimism != 1 and not self.is_optimistic:
            raise ValueError("optimism needs index_dim, and a prior_scale other than 0.")
        self.optimism = float(optimism)

    def train(self, mode: bool = True) -> "WithPrior":
        self.training = mode
        self.network.train(mode)
        return self

    def forward(self, *inputs: Any) -> Tensor:
        if (scales := self.scales) is not None:
            inputs = (scales(inputs[0]), *inputs[1:])
        values = self.network(*inputs)
        if self.prior is None:
            return values
        prior = self.scale * self.prior(*inputs).detach()
        values = values + prior if scales is None else scales.values(values, prior)
        if self.is_optimistic:  # training takes this off again wherever there is data
            values = values + self.optimism * values.detach().std(-2, correction=0, keepdim=True)
        return values


def ensemble_head(
    in_features: int, n_actions: int, *args: Any, dueling: bool, index_dim: int | None = None, **kwargs: Any
) -> nn.Module:
    """An ``EnsembleMLP`` or, with ``index_dim``, a ``HyperMLP``; or a dueling pair of them."""
    kind: Any = EnsembleMLP if index_dim is None else partial(HyperMLP, index_dim=index_dim)
    advantage = kind(in_features, n_actions, *args, **kwargs)
    return Dueling(kind(in_features, 1, *args, **kwargs), advantage) if dueling else advantage


class EnsembleQNetwork(WithPrior):
    """Q_k = f_k + ``prior_scale`` · prior_k for every member k, as ``[*, members, actions]``.

    Args:
        in_features: the size of the observation, or of the encoder's output.
        n_actions: the number of outputs of each member; 1 for use in a ``CandidateScorer``.
        n_members: how many members there are. Each starts from different weights and has its own prior.
        prior_scale: the priors' weight, or ``"auto"`` to follow the scale of observations and returns, which
            ``EnsembleDQNLoss.calibrate`` measures.
        index_dim: makes the members share one network, which spans this many directions of doubt. Train it
            with ``EnsembleDQNLoss(target_sharing=0.5)``.
        optimism: with ``index_dim``, the number of standard deviations by which every member is raised.
        copies: heads per member; 3 for reward bounds. Head ``copy * n_members + k`` belongs to member k.
        index_input: whether observations are indices below ``in_features``; much faster than one-hot.
        make_encoder: builds a torso that the members share. It is called again for the priors' frozen one.
    """

    def __init__(
        self,
        in_features: int,
        n_actions: int,
        n_members: int = 20,
        *,
        hidden: Sequence[int] = (50, 50),
        activation: type[nn.Module] = nn.ReLU,
        prior_scale: float | str = 5.0,
        index_dim: int | None = None,
        optimism: float = 1.0,
        dueling: bool = False,
        noisy: bool = False,
        copies: int = 1,
        index_input: bool = False,
        make_encoder: Callable[[], nn.Module] | None = None,
    ) -> None:
        def build(noisy: bool) -> nn.Module:
            options = {"copies": copies, "noisy": noisy, "index_input": index_input, "index_dim": index_dim}
            head = ensemble_head(
                in_features, n_actions, n_members, hidden, activation, dueling=dueling, **options
            )
            return head if make_encoder is None else nn.Sequential(make_encoder(), head)

        shapes = {} if index_input or make_encoder else {None: (in_features,)}
        scales = Scales(shapes, shrinks_gaps=index_dim is None) if prior_scale == "auto" else None
        super().__init__(build(noisy), build(False) if prior_scale else None, prior_scale, scales, optimism)
