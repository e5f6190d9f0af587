"""What ``SAC`` and ``PEARL`` share: SB3's networks and settings, as the SAC losses take them."""

from collections.abc import Sequence

from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.modules import ProbabilisticActor, TanhNormal

PENALTIES = ("mean_penalty", "log_std_penalty", "pre_tanh_penalty")


def tanh_gaussian_actor(network: nn.Module, in_keys: Sequence[str]) -> ProbabilisticActor:
    """``network``, which returns μ and σ, as an actor in [-1, 1]."""
    module = TensorDictModule(network, list(in_keys), ["loc", "scale"])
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
