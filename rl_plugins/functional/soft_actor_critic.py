"""The tanh-Gaussian policy of SAC (Haarnoja et al. 2018)."""

import math

from torch import Tensor
from torch.nn.functional import softplus

from rl_plugins.functional.tensors import require_shape


def tanh_gaussian(loc: Tensor, scale: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """u = μ + σ · noise, ``[*, actions]``, and the log density of the action tanh(u), ``[*]``.

    The density comes from u, not from the action, so it stays exact where tanh rounds to ±1.
    """
    require_shape("scale", scale, loc.shape)
    require_shape("noise", noise, loc.shape)
    pre_tanh = loc + scale * noise
    log_normal = -0.5 * noise.square() - scale.log() - 0.5 * math.log(2 * math.pi)
    log_slope = 2 * (math.log(2) - pre_tanh - softplus(-2 * pre_tanh))  # log(1 - tanh²)
    return pre_tanh, (log_normal - log_slope).sum(-1)
