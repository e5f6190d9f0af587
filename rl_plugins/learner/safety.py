"""Training a safety critic's head."""

from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDictBase
from torch.optim import Optimizer

from rl_plugins._util.batch import FlatBatch
from rl_plugins.learner.learner import Learner
from rl_plugins.learner.result import UpdateResult
from rl_plugins.learner.targets import TargetUpdate
from rl_plugins.modules import SafetyCritic
from rl_plugins.objectives import SafetyLoss

LEARNING_RATE, TAU = 1e-3, 0.1
_UPDATES_PER_VIOLATION, _VIOLATIONS_BEFORE_DECAY = 300, 20


def violation_updates(n_new: int, n_so_far: int) -> int:
    """The extra updates that ``n_new`` violations earn a safety head, so that they are not repeated.

    Each of the first 20 earns 300, and later ones ever fewer. ``n_so_far`` includes the new ones.
    """
    share = _VIOLATIONS_BEFORE_DECAY / max(n_so_far, _VIOLATIONS_BEFORE_DECAY)
    return int(n_new * share * _UPDATES_PER_VIOLATION)


class SafetyLearner(Learner):
    """A ``Learner`` for ``critic.head`` that tells the critic its errors, which set the reserve.

    Args:
        loss: by default, a ``SafetyLoss`` on the head.
        optimizer: by default, Adam.
        tau: how far each update moves the target. It is large, since a lagging head costs violations.
        **kwargs: for ``Learner``.
    """

    def __init__(
        self,
        critic: SafetyCritic,
        loss: SafetyLoss | None = None,
        optimizer: Optimizer | None = None,
        *,
        tau: float = TAU,
        **kwargs: Any,
    ) -> None:
        if critic.head is None:
            raise ValueError("This critic has look_ahead=False, and so no head to train.")
        loss = SafetyLoss(critic.head) if loss is None else loss
        optimizer = torch.optim.Adam(loss.parameters(), LEARNING_RATE) if optimizer is None else optimizer
        super().__init__(loss, optimizer, target_updater=TargetUpdate(loss, tau=tau), **kwargs)
        self.critic = critic

    def update(self, batch: TensorDictBase | FlatBatch, *, wait: bool = True) -> UpdateResult:
        """As ``Learner.update``, on a batch from ``rl_plugins.data.CostMargins``."""
        result = super().update(batch, wait=wait)
        assert result.priority is not None
        self.critic.note_errors(result.priority)
        return result

    def retrain(self, sample: Callable[[], TensorDictBase | FlatBatch]) -> None:
        """After a change of the cost limit, update on new batches from ``sample`` until the head may act."""
        while self.critic.is_stale:
            self.update(sample())
