"""The update that every algorithm shares."""

import inspect
import math
from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torchrl.objectives import LossModule
from torchrl.objectives.utils import TargetNetUpdater

from rl_plugins._util.batch import FlatBatch
from rl_plugins._util.devices import read_scalars
from rl_plugins.learner import targets
from rl_plugins.learner.gradients import priority_key
from rl_plugins.learner.graph.cache import Mode, checked_mode
from rl_plugins.learner.graph.update import CompiledStep, TracedStep
from rl_plugins.learner.result import NonFiniteError, UpdateResult
from rl_plugins.learner.step import Step

_MAX_UNREAD = 1024


class Learner:
    """Trains any TorchRL loss: sums its ``loss*`` outputs, clips, steps the optimizer and the targets.

    Args:
        loss: a loss module with scalar ``loss*`` outputs.
        optimizer: any torch optimizer, with any parameter groups.
        loss_weights: a weight for any of the loss's outputs, by name. Other ``loss*`` outputs have weight 1,
            but for ``CQLLoss``'s ``loss_actor_bc``, which has 0. A term with weight 0 is left out.
        max_grad_norm: the largest gradient norm; for an ensemble, that of each member.
        max_grad_value: the largest gradient entry, applied before the norm.
        target_updater: a ``TargetUpdate``, ``SoftUpdate`` or ``HardUpdate``, stepped with each update.
        scheduler: a learning-rate scheduler that needs no metric, stepped after each update.
        compile: True runs the whole update as one compiled graph, from the second batch of each shape on.
            ``"background"`` trains eagerly until another process has built that graph.
            ``"trace"`` needs no compiler: it runs a traced graph of the loss and its gradients.

    Examples:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from torchrl.modules import QValueActor
        >>> from torchrl.objectives import DQNLoss
        >>> from rl_plugins.learner import Learner, TargetUpdate
        >>> loss = DQNLoss(QValueActor(torch.nn.Linear(3, 2), action_space="categorical"),
        ...                action_space="categorical")
        >>> learner = Learner(loss, torch.optim.Adam(loss.parameters()),
        ...                   target_updater=TargetUpdate(loss, interval=100))
        >>> ended = torch.zeros(8, 1, dtype=torch.bool)
        >>> batch = TensorDict(
        ...     observation=torch.randn(8, 3), action=torch.randint(2, (8,)),
        ...     next={"observation": torch.randn(8, 3), "reward": torch.ones(8, 1),
        ...           "done": ended, "terminated": ended}, batch_size=[8])
        >>> learner.update(batch).priority.shape
        torch.Size([8, 1])
    """

    def __init__(
        self,
        loss: LossModule,
        optimizer: Optimizer,
        *,
        loss_weights: Mapping[str, float] | None = None,
        max_grad_norm: float | None = None,
        max_grad_value: float | None = None,
        target_updater: TargetNetUpdater | None = None,
        scheduler: LRScheduler | None = None,
        compile: Mode = False,
    ) -> None:
        if target_updater is not None and target_updater.loss_module is not loss:
            raise ValueError("target_updater was built for a different loss.")
        if scheduler is not None:
            _check_scheduler(scheduler, optimizer)
        self.target_updater = target_updater
        self.scheduler = scheduler
        self.compile = checked_mode(compile)
        self.n_updates = 0
        self._unread: list[torch.Tensor] = []
        self._step = Step(loss, optimizer, max_grad_norm, max_grad_value)
        self.set_loss_weights(loss_weights)
        self._graph_steps: dict[Mode, Any] = {
            True: CompiledStep(self._step),
            "background": CompiledStep(self._step, in_background=True),
            "trace": TracedStep(self._step),
        }

    @property
    def loss(self) -> LossModule:
        """The loss being minimized."""
        return self._step.loss

    @property
    def optimizer(self) -> Optimizer:
        """The optimizer. Changes to its learning rates take effect at the next update."""
        return self._step.optimizer

    @property
    def clipping(self) -> tuple[float | None, float | None]:
        """``max_grad_norm`` and ``max_grad_value``."""
        return self._step.clipping

    @property
    def n_graphs(self) -> int:
        """How many graphs have been built."""
        return sum(len(step.graphs) for step in self._graph_steps.values())

    def set_loss_weights(self, loss_weights: Mapping[str, float] | None) -> None:
        """Replace all the weights. A compiled learner keeps a graph for each set of them."""
        self._step.set_weights({} if loss_weights is None else loss_weights)

    def set_clipping(self, max_grad_norm: float | None, max_grad_value: float | None = None) -> None:
        """Replace both limits. A compiled learner builds a new graph if either changes."""
        self._step.set_clipping(max_grad_norm, max_grad_value)

    def update(self, batch: TensorDictBase | FlatBatch, *, wait: bool = True) -> UpdateResult:
        """Take one step on ``batch``, and write the loss's priorities into it.

        With ``wait=False`` nothing is read back from the device, so a GPU can run behind the host. A bad
        update is still left out, but it is reported by the next ``wait()``.

        Raises:
            NonFiniteError: a loss term or gradient is NaN or infinite. Nothing was changed.
        """
        if len(self._unread) >= _MAX_UNREAD:
            self.wait()
        fused = targets.is_fusable(self.target_updater)
        step: Any = self._graph_steps[checked_mode(self.compile)] if self.compile else self._step
        result = step(batch, targets.next_weight(self.target_updater) if fused else None, wait)
        if not wait:
            self._unread.append(torch.as_tensor(result.loss))
        if result.priority is not None and not isinstance(batch, FlatBatch):
            batch.set(priority_key(self.loss), result.priority)
        if fused:
            targets.count_step(self.target_updater)
        elif self.target_updater is not None:
            self.target_updater.step()
        if self.scheduler is not None:
            self.scheduler.step()
        self.n_updates += 1
        return result

    def wait(self) -> list[float]:
        """The losses of the updates made with ``wait=False`` since the last call.

        Raises:
            NonFiniteError: some of them were left out. Schedules counted them all the same.
        """
        unread, self._unread = self._unread, []
        losses = read_scalars(unread)
        if refused := sum(map(math.isnan, losses)):
            raise NonFiniteError(
                f"The loss or gradient was not finite in {refused} of the last {len(losses)} updates, which "
                "changed no weights. Check the batches for NaN or inf, or lower the learning rate."
            )
        return losses

    def update_targets(self, tau: float = 1.0) -> None:
        """Move the targets ``tau`` of the way now, for callers that keep their own timetable."""
        self._step.targets.blend(tau)

    def state_dict(self) -> dict[str, Any]:
        """The state of the loss (with its targets), optimizer, target updater and scheduler."""
        return {"n_updates": self.n_updates, **{k: part.state_dict() for k, part in self._parts().items()}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore a ``state_dict``. Compiled graphs stay valid."""
        parts = self._parts()
        if (saved := set(state_dict) - {"n_updates"}) != set(parts):
            raise ValueError(f"The state holds {sorted(saved)}, but this learner has {sorted(parts)}.")
        for name, part in parts.items():
            part.load_state_dict(state_dict[name])
        self.n_updates = state_dict["n_updates"]

    def _parts(self) -> dict[str, Any]:
        names = ("loss", "optimizer", "target_updater", "scheduler")
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}


def _check_scheduler(scheduler: LRScheduler, optimizer: Optimizer) -> None:
    if scheduler.optimizer is not optimizer:
        raise ValueError("scheduler was built for a different optimizer.")
    try:
        inspect.signature(scheduler.step).bind()
    except TypeError:
        raise ValueError(
            f"{type(scheduler).__name__} needs a metric at each step, which the learner does not have. "
            "Leave it out, and call its step(metric) yourself: the next update uses the new learning rate."
        ) from None
