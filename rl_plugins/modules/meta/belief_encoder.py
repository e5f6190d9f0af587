"""What a task's encoder offers to the loss that trains it and to the agent that acts on it."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.nn.functional import softplus

from rl_plugins.functional.tensors import require_shape
from rl_plugins.modules.meta.context_features import ContextFeatures

_MIN_VARIANCE = 1e-7
_WINDOW = 200


class BeliefEncoder(nn.Module):
    """Maps a context, ``[*, transitions, in_features]``, to the mean and variance of z, ``[*, latent_dim]``.

    The context may also be a TensorDict of transitions, which ``features`` turns into such rows. ``mask``,
    ``[*, transitions]``, is false on padding. To adapt as data arrives, carry a belief instead: a vector of
    ``belief_size`` that starts as zeros, grows by ``update`` and is read by ``posterior``.

    A subclass sets ``belief_size``, and defines ``absorb`` and ``posterior``. Training and acting both run
    those two. ``has_bottleneck = False`` makes z the mean, with no KL term.
    """

    belief_size: int
    has_bottleneck = True

    def __init__(self, in_features: int, latent_dim: int, features: ContextFeatures | None = None) -> None:
        if in_features < 1 or latent_dim < 1:
            raise ValueError(f"in_features and latent_dim must be positive, got {in_features}, {latent_dim}.")
        super().__init__()
        self.in_features, self.latent_dim = in_features, latent_dim
        self.features = features or ContextFeatures()

    def absorb(self, belief: Tensor, rows: Tensor, mask: Tensor) -> Tensor:
        """``belief`` after those of ``rows`` where ``mask`` holds. The others are zeros."""
        raise NotImplementedError

    def posterior(self, belief: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and variance of z."""
        raise NotImplementedError

    def forward(self, context: Tensor | TensorDictBase, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return self.posterior(self.update(None, context, mask))

    def prior_belief(self, *shape: int) -> Tensor:
        """The belief before any context."""
        like = next(self.parameters(), next(self.buffers(), torch.zeros(())))
        return like.new_zeros(*shape, self.belief_size)

    def update(
        self, belief: Tensor | None, context: Tensor | TensorDictBase, mask: Tensor | None = None
    ) -> Tensor:
        """``belief``, or the prior's if that is None, after ``context`` as well."""
        rows, mask = self.read(context, mask)
        prior = self.prior_belief(*rows.shape[:-2])
        belief = prior if belief is None else belief
        require_shape("belief", belief, prior.shape)
        return self.absorb(belief, rows, mask)

    def read(self, context: Tensor | TensorDictBase, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The context as checked rows, with zeros for its padding, and its mask."""
        rows = context if isinstance(context, Tensor) else self.features(context)
        if rows.ndim < 2 or rows.shape[-1] != self.in_features:
            raise ValueError(
                f"The context has shape {tuple(rows.shape)}, but this encoder takes [*, transitions, "
                f"{self.in_features}]: in_features must be the width of s, a, r and, if it is used, s'."
            )
        mask = torch.ones_like(rows[..., 0], dtype=torch.bool) if mask is None else mask.bool()
        require_shape("mask", mask, rows.shape[:-1])
        return torch.where(mask.unsqueeze(-1), rows.to(self.prior_belief().dtype), 0), mask

    def sample(self, mean: Tensor, variance: Tensor) -> Tensor:
        """A draw of z that passes gradients to both."""
        return mean + variance.sqrt() * torch.randn_like(mean) if self.has_bottleneck else mean


class WindowedEncoder(BeliefEncoder):
    """Lets any module be PEARL's encoder. The belief is the latest ``window`` rows themselves.

    Args:
        module: from rows ``[*, window, in_features]`` and a mask ``[*, window]`` to the mean and variance of
            z. Rows are in time order, with the padding first. With no context z is N(0, I), so some of the
            mask always holds. Its ``has_bottleneck``, if it has one, is obeyed.

    Examples:
        >>> class Pooled(nn.Linear):
        ...     def forward(self, rows, mask):
        ...         mean = super().forward(rows.sum(-2) / mask.sum(-1, keepdim=True))
        ...         return mean, torch.ones_like(mean) / mask.sum(-1, keepdim=True)
        >>> encoder = WindowedEncoder(Pooled(5, 2), in_features=5, latent_dim=2, window=10)
        >>> encoder(torch.randn(4, 5))[1].tolist()
        [0.25, 0.25]
    """

    def __init__(
        self,
        module: nn.Module,
        in_features: int,
        latent_dim: int,
        window: int = _WINDOW,
        features: ContextFeatures | None = None,
    ) -> None:
        if window < 1:
            raise ValueError(f"window must be at least 1, got {window}.")
        super().__init__(in_features, latent_dim, features)
        self.module, self.window, self.belief_size = module, window, window * (in_features + 1)
        self.has_bottleneck = getattr(module, "has_bottleneck", True)

    def absorb(self, belief: Tensor, rows: Tensor, mask: Tensor) -> Tensor:
        new = torch.cat([rows, mask.unsqueeze(-1).to(rows)], -1)
        joined = torch.cat([belief.unflatten(-1, (self.window, -1)), new], -2)
        n = joined.shape[-2]
        order = (joined[..., -1].long() * n + torch.arange(n, device=rows.device)).argsort(-1)
        latest = order[..., -self.window :, None].expand(*order.shape[:-1], self.window, joined.shape[-1])
        return joined.gather(-2, latest).flatten(-2)

    def posterior(self, belief: Tensor) -> tuple[Tensor, Tensor]:
        window = belief.unflatten(-1, (self.window, -1))
        rows, mask = window[..., :-1], window[..., -1] > 0
        is_informed = mask[..., -1:]
        mean, variance = self.module(rows, mask | ~is_informed)
        for name, output in (("the encoder's mean", mean), ("the encoder's variance", variance)):
            require_shape(name, output, (*belief.shape[:-1], self.latent_dim))
        return torch.where(is_informed, mean, 0), torch.where(is_informed, variance, int(self.has_bottleneck))


def as_encoder(module: Any, **given: Any) -> BeliefEncoder:
    """``module``, or a ``WindowedEncoder`` if only its own ``forward`` says what it computes.

    ``given`` stands in for any of that class's arguments that ``module`` does not have as attributes.
    """
    if type(module).forward is BeliefEncoder.forward:
        return module
    names = ("in_features", "latent_dim", "window", "features")
    found = {name: getattr(module, name) for name in names if hasattr(module, name)}
    if not isinstance(found.get("features"), ContextFeatures):  # a common name for a module's own layers
        found.pop("features", None)
    if missing := [name for name in names[:2] if name not in found | given]:
        raise TypeError(
            f"{type(module).__name__} needs the attributes {missing} to be an encoder; or wrap it in "
            "WindowedEncoder(module, in_features, latent_dim)."
        )
    return WindowedEncoder(module, **found | given)


def as_gaussian(parameters: Tensor) -> tuple[Tensor, Tensor]:
    """A network's output as a mean and a variance."""
    mean, spread = parameters.chunk(2, -1)
    return mean, softplus(spread) + _MIN_VARIANCE
