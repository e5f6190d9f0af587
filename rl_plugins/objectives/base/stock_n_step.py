"""The n-step checks for TorchRL's own losses, which make none."""

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl import objectives
from torchrl.objectives.deprecated import REDQLoss_deprecated

from rl_plugins.data.layout import DISCOUNT_KEY, LENGTH_KEY, is_n_step
from rl_plugins.data.padding import real_steps
from rl_plugins.functional.acting import require_all
from rl_plugins.objectives.base.contract import TemporalDifferenceLoss
from rl_plugins.objectives.base.multi_step import MULTI_STEP_DISCOUNT_KEY, has_end_flags, has_same_gamma

# These never read a transition's length, and so discount by γ whatever it is.
SINGLE_STEP_LOSSES = (
    objectives.IQLLoss,
    objectives.REDQLoss,
    REDQLoss_deprecated,
    objectives.TdMpc2Loss,
    objectives.TransitiveQLoss,
)


def suits_stock_loss(loss: objectives.LossModule, data: TensorDictBase) -> Tensor | None:
    """Raise unless ``loss`` gives the n-step transitions in ``data`` their right targets.

    Returns the same verdict as a tensor, for a graph; or None if there is nothing to check.
    """
    if isinstance(loss, TemporalDifferenceLoss) or not is_n_step(data):
        return None

    def read(key: str | tuple[str, ...]) -> Tensor | None:
        value = data.get(key, None)
        return None if value is None else value.reshape(*data.shape, -1)

    discount, steps, valid = read(DISCOUNT_KEY), read(LENGTH_KEY), real_steps(data).unsqueeze(-1)
    steps = torch.ones_like(valid).long() if steps is None else steps
    valid, verdicts = valid.to(steps.device), []
    if isinstance(loss, SINGLE_STEP_LOSSES):
        verdicts.append((steps == 1) | ~valid)
        require_all(
            verdicts[0],
            f"TorchRL's {type(loss).__name__} discounts an n-step transition by γ, not by γⁿ. Give it single "
            "steps: take NStep or MultiStepTransform out of the buffer.",
        )
    if isinstance(loss, objectives.DistributionalDQNLoss):
        gamma, keys = loss.gamma, loss.tensor_keys
    elif loss.default_value_estimator is not None:
        gamma, keys = loss.value_estimator.gamma, loss.value_estimator.tensor_keys
    else:
        return verdicts[0].all() if verdicts else None
    if discount is None:
        ended, discount = ~valid, read(MULTI_STEP_DISCOUNT_KEY)
        for flag in (keys.done, keys.terminated, "truncated"):
            if (flags := read(("next", flag))) is not None:
                ended = ended | flags.bool().any(-1, keepdim=True)
        verdicts.append(has_end_flags(steps, ended))
    if discount is not None:
        verdicts.append(has_same_gamma(discount, steps, gamma, valid))
    return torch.stack([verdict.all() for verdict in verdicts]).all()
