"""SB3's networks and settings, as the SAC losses take them."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn
from torchrl.modules import ProbabilisticActor, TanhNormal

from rl_plugins.objectives._networks import LiveNetwork

PENALTIES = ("mean_penalty", "log_std_penalty", "pre_tanh_penalty")


def tanh_gaussian_actor(
    network: nn.Module, in_keys: Sequence[str], call: Callable[..., Any] | None = None
) -> ProbabilisticActor:
    """``network``, which returns μ and σ, as an actor in [-1, 1]."""
    module = LiveNetwork(network, in_keys, ["loc", "scale"], call=call)
    return ProbabilisticActor(module, ["loc", "scale"], distribution_class=TanhNormal)


def parse_ent_coef(ent_coef: str | float) -> tuple[float, bool]:
    """SB3's ``ent_coef`` as the first α, and whether it is learned."""
    learned = isinstance(ent_coef, str) and ent_coef.startswith("auto")
    try:
        alpha = 1.0 if ent_coef == "auto" else float(str(ent_coef).removeprefix("auto_"))
    except ValueError:
        alpha = -1.0
    if not (alpha > 0 or (alpha == 0 and not learned)):
        raise ValueError(
            f"ent_coef must be 'auto', like 'auto_0.1', or a number from 0 up; got {ent_coef!r}."
        )
    return alpha, learned
