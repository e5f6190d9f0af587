"""Many Q networks as one batched network."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchrl.envs import ExplorationType, exploration_type

from rl_plugins._memory import require_memory
from rl_plugins.functional import scaled_noise
from rl_plugins.modules.q_networks import Dueling

_NOISE_SCALE = 0.5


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
        return torch.bmm(x.to(weight.dtype).expand(len(weight), -1, -1), weight) + bias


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


class WithPrior(nn.Module):
    """``network + scale · prior``, where the prior never trains (Osband et al. 2018)."""

    def __init__(self, network: nn.Module, prior: nn.Module | None, scale: float) -> None:
        if not scale >= 0:
            raise ValueError(f"prior_scale cannot be negative, got {scale}.")
        super().__init__()
        self.network = network
        self.prior = None if prior is None else prior.requires_grad_(False).eval()
        self.scale = scale

    def train(self, mode: bool = True) -> "WithPrior":
        self.training = mode
        self.network.train(mode)
        return self

    def forward(self, *inputs: Any) -> Tensor:
        values = self.network(*inputs)
        return values if self.prior is None else values + self.scale * self.prior(*inputs).detach()


def ensemble_head(in_features: int, n_actions: int, *args: Any, dueling: bool, **kwargs: Any) -> nn.Module:
    """An ``EnsembleMLP``, or a dueling pair of them."""
    advantage = EnsembleMLP(in_features, n_actions, *args, **kwargs)
    return Dueling(EnsembleMLP(in_features, 1, *args, **kwargs), advantage) if dueling else advantage


class EnsembleQNetwork(WithPrior):
    """Q_k = f_k + ``prior_scale`` · prior_k for every member k, as ``[*, members, actions]``.

    Args:
        in_features: the size of the observation, or of the encoder's output.
        n_actions: the number of outputs of each member; 1 for use in a ``CandidateScorer``.
        n_members: how many members there are. Each starts from different weights and has its own prior.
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
        prior_scale: float = 5.0,
        dueling: bool = False,
        noisy: bool = False,
        copies: int = 1,
        index_input: bool = False,
        make_encoder: Callable[[], nn.Module] | None = None,
    ) -> None:
        def build(noisy: bool) -> nn.Module:
            options = {"copies": copies, "noisy": noisy, "index_input": index_input}
            head = ensemble_head(
                in_features, n_actions, n_members, hidden, activation, dueling=dueling, **options
            )
            return head if make_encoder is None else nn.Sequential(make_encoder(), head)

        super().__init__(build(noisy), build(False) if prior_scale else None, prior_scale)
