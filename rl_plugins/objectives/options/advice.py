"""Reading what given options would do, which ``GivenOptions`` has put in the batch."""

from tensordict import TensorDictBase
from torch import Tensor

from rl_plugins.functional.options import ADVICE_KEYS, Advice
from rl_plugins.objectives.base.contract import TemporalDifferenceLoss


def advice_keys(loss: TemporalDifferenceLoss) -> list:
    keys = [getattr(loss.tensor_keys, name) for name in ADVICE_KEYS] if loss.n_given else []
    return [*keys, *(("next", key) for key in keys)]


def read_advice(
    loss: TemporalDifferenceLoss, data: TensorDictBase, like: Tensor, width: int, following: bool
) -> Advice | None:
    """Now or in the next state, with the batch shape and dtype of ``like`` ``[*, N]``."""
    keys = [getattr(loss.tensor_keys, name) for name in ADVICE_KEYS]
    if not loss.n_given:
        if data.get(keys[0], None) is not None:
            raise ValueError(f"The batch has {keys[0]!r}, so {type(loss).__name__} needs n_given.")
        return None
    shape = (*like.shape[:-1], loss.n_given)
    policy, termination, initiation = (
        loss._read(data, ("next", key) if following else key, own)
        for key, own in zip(keys, [(*shape, width), shape, shape], strict=True)
    )
    return Advice(policy.to(like.dtype), termination.to(like.dtype), initiation.bool())
