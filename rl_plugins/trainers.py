"""The learner, inside TorchRL's ``Trainer``."""

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import TensorDictReplayBuffer
from torchrl.trainers import Trainer
from torchrl.trainers.trainers import OptimizationStepper

from rl_plugins.learner import Learner

__all__ = ["LearnerStepper"]


class LearnerStepper(OptimizationStepper):
    """A ``Trainer``'s ``optimization_stepper`` that updates through a ``Learner``.

    That adds compiling, clipping per member, and a target update and a scheduler step with every update.

    Args:
        learner: holds the optimizer, so the trainer needs none.
        replay_buffer: a prioritized buffer to update. With a stepper, the trainer skips that hook.
    """

    def __init__(self, learner: Learner, replay_buffer: TensorDictReplayBuffer | None = None) -> None:
        self.learner, self.replay_buffer = learner, replay_buffer

    def register(self, trainer: Trainer, name: str = "optimization_stepper") -> None:
        """Called by the trainer's constructor."""
        if trainer.loss_module is not self.learner.loss:
            raise ValueError("The trainer's loss_module must be the learner's loss.")
        if trainer.clip_norm is not None:
            raise ValueError("The trainer's clip_norm would do nothing: give the learner max_grad_norm.")
        super().register(trainer, name)

    def step(self, trainer: Trainer, sub_batch: TensorDictBase) -> TensorDictBase:
        """One update. The trainer logs what this returns: the loss's outputs."""
        result = self.learner.update(sub_batch)
        if self.replay_buffer is not None:
            self.replay_buffer.update_tensordict_priority(sub_batch)
        return TensorDict({name: value.to(torch.float32).mean() for name, value in result.outputs.items()})

    def state_dict(self) -> dict[str, Any]:
        """The learner's state, for the trainer's checkpoints."""
        return self.learner.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore a ``state_dict``."""
        self.learner.load_state_dict(state_dict)
