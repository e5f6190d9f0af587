"""Where stored steps led, for a model that refuses NaN."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rl_plugins._util.observations import ObservationKey, as_keys, read_observation
from rl_plugins.data.padding import real_steps


def next_observation(batch: TensorDictBase, key: ObservationKey) -> Any:
    """The next observation, with 0 for what is not finite in padding or at a terminal state.

    No target reads those, and simulators often end an episode because it diverged.
    """
    is_unread = ~real_steps(batch)
    if (terminated := batch.get(("next", "terminated"), None)) is not None:
        is_unread = is_unread.to(terminated.device) | terminated.reshape(*batch.shape, -1).bool().all(-1)

    def cleaned(part: Tensor) -> Tensor:
        rows = is_unread.to(part.device).reshape(*batch.shape, *[1] * (part.ndim - batch.ndim))
        return torch.where(rows & ~part.isfinite(), torch.zeros_like(part), part)

    return read_observation(batch["next"].select(*as_keys(key)).apply(cleaned), key)
