"""What PEARL's and VariBAD's losses share: an off-policy loss whose networks also read the task."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Self

import numpy as np
import torch
from tensordict import NestedKey, TensorDictBase, unravel_key
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl import objectives
from torchrl.objectives import LossModule, ValueEstimators
from torchrl.objectives.value import TD0Estimator

from rl_plugins._migrations.state_dicts import upgrade_loss
from rl_plugins.data.padding import real_steps
from rl_plugins.functional.task_inference import windows_and_following
from rl_plugins.functional.tensors import masked_reduce, require_shape
from rl_plugins.modules.meta.belief_encoder import BeliefEncoder
from rl_plugins.modules.meta.step_predictor import StepPredictor
from rl_plugins.modules.moments import RunningMoments
from rl_plugins.objectives.actor_critic.xqc import XQCLoss
from rl_plugins.objectives.base.stock_n_step import suits_stock_loss
from rl_plugins.objectives.base.time import memory_keys

_PREDICTED_STEPS = 16
# The losses that can be wrapped, each with the terms that train its Q functions.
_CRITIC_TERMS: dict[type[LossModule], tuple[str, ...]] = {
    objectives.DQNLoss: ("loss",),
    objectives.SACLoss: ("loss_qvalue",),
    objectives.DiscreteSACLoss: ("loss_qvalue",),
    objectives.TD3Loss: ("loss_qvalue",),
    objectives.TD3BCLoss: ("loss_qvalue",),
    objectives.DDPGLoss: ("loss_value",),
    objectives.CrossQLoss: ("loss_qvalue",),
    objectives.REDQLoss: ("loss_qvalue",),
    objectives.IQLLoss: ("loss_qvalue",),
    objectives.CQLLoss: ("loss_qvalue", "loss_cql"),
    objectives.DiscreteCQLLoss: ("loss_qvalue", "loss_cql"),
}


def critic_terms(loss: LossModule) -> tuple[str, ...]:
    """The outputs of ``loss`` that train its Q functions."""
    for kind, terms in _CRITIC_TERMS.items():
        if isinstance(loss, kind):
            return terms
    known = ", ".join(kind.__name__ for kind in _CRITIC_TERMS)
    raise TypeError(f"This loss wraps an off-policy one: {known}; not {type(loss).__name__}.")


class TaskLoss(LossModule):
    """Runs ``loss`` on ``[task, transition]``, with a latent that ``encoder`` infers from a context."""

    @dataclass
    class _AcceptedKeys:
        context: NestedKey = "context"
        context_mask: NestedKey = "context_mask"
        latent: NestedKey = "task_latent"
        priority: NestedKey = "td_error"

    default_keys = _AcceptedKeys
    default_value_estimator = ValueEstimators.TD0
    _schedulable_buffers = frozenset({"kl_coeff"})
    _is_recurrent = False
    _own_out_keys: ClassVar[tuple[str, ...]]

    def __init__(
        self,
        loss: LossModule,
        encoder: BeliefEncoder,
        kl_coeff: float,
        normalize_rewards: bool,
        predictor: StepPredictor | None,
    ) -> None:
        critic_terms(loss)
        if not kl_coeff >= 0:
            raise ValueError(f"kl_coeff cannot be negative, got {kl_coeff}.")
        super().__init__()
        self.loss, self.encoder, self.predictor = loss, encoder, predictor
        self.tensor_keys.priority = loss.tensor_keys.priority
        like = encoder.prior_belief()
        self.register_coeff_buffer("kl_coeff", float(kl_coeff), device=like.device, dtype=like.dtype)
        if normalize_rewards:
            self.reward_moments = RunningMoments().to(like)
        # Target updaters look for these among a loss's direct children.
        for name, target in loss.named_children():
            if name.startswith("target_"):
                self.add_module(name, target)
                self.add_module(name.removeprefix("target_"), getattr(loss, name.removeprefix("target_")))
        self._has_update_associated = loss._has_update_associated
        loss.value_estimator  # noqa: B018  (TorchRL creates both on first use, too late for a nested load)
        getattr(loss, "target_entropy", None)
        networks = [part for part in vars(loss).values() if isinstance(part, TensorDictModuleBase)]
        self._is_recurrent = bool(memory_keys(*networks))

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value.item() if isinstance(value, np.generic) else value)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        upgrade_loss(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)

    @property
    def in_keys(self) -> list[NestedKey]:
        keys = self.tensor_keys
        supplied = {unravel_key(keys.latent), unravel_key(("next", keys.latent))}
        context = [unravel_key((keys.context, key)) for key in self.encoder.features.in_keys]
        return [key for key in self.loss.in_keys if key not in supplied] + context

    @property
    def out_keys(self) -> list[NestedKey]:
        return [*self.loss.out_keys, *self._own_out_keys, *["loss_predictor"] * (self.predictor is not None)]

    @property
    def value_estimator(self) -> Any:
        """That of the wrapped loss."""
        return self.loss.value_estimator

    @property
    def loss_mask_key(self) -> Any:
        """That of the wrapped loss."""
        return self.loss.loss_mask_key

    @loss_mask_key.setter
    def loss_mask_key(self, key: Any) -> None:
        self.loss.loss_mask_key = key

    def make_value_estimator(self, value_type: Any = None, **hyperparams: Any) -> Self:
        """Set γ. Only ``TD0`` applies, since a task's sampled transitions are in no order."""
        if (
            value_type not in (None, ValueEstimators.TD0, TD0Estimator)
            and type(value_type) is not TD0Estimator
        ):
            raise NotImplementedError(f"{type(self).__name__} has TD0 alone, not {value_type}.")
        self.loss.make_value_estimator(value_type, **hyperparams)
        return self

    def set_keys(self, **keys: NestedKey) -> None:
        own = {field.name for field in fields(self.tensor_keys)}
        self.loss.set_keys(**{name: key for name, key in keys.items() if name not in own - {"priority"}})
        super().set_keys(**{name: key for name, key in keys.items() if name in own})

    @torch.no_grad()
    def statistics(self, tensordict: TensorDictBase) -> dict[str, float]:
        """The wrapped loss's ``statistics``, if it has any, with no draw of z."""
        if not hasattr(self.loss, "statistics"):
            return {}
        latent = self._expected_latent(tensordict)
        return self.loss.statistics(self._with_latent(self._transitions(tensordict), latent, latent))

    def normalize_weights(self) -> None:
        """That of the wrapped loss, if it is an ``XQCLoss``."""
        if isinstance(self.loss, XQCLoss):
            self.loss.normalize_weights()

    def _expected_latent(self, data: TensorDictBase) -> Tensor:
        raise NotImplementedError

    def _context(self, data: TensorDictBase) -> tuple[TensorDictBase, Tensor | None]:
        keys = self.tensor_keys
        if (context := data.get(keys.context, None)) is None:
            raise KeyError(
                f"{type(self).__name__} needs {keys.context!r}, which is not in the batch. See set_keys()."
            )
        return context, data.get(keys.context_mask, None)

    def _require_tasks(self, shape: torch.Size, data: TensorDictBase) -> None:
        if shape != data.shape:
            raise ValueError(
                f"{self.tensor_keys.context!r} holds contexts for {tuple(shape)} tasks, but the batch size "
                f"is {tuple(data.shape)}. The batch size must be [task], as the task buffers give it."
            )

    def _transitions(self, data: TensorDictBase) -> TensorDictBase:
        """Those of ``data`` as a ``[task, transition]`` batch."""
        keys = self.tensor_keys
        if unravel_key(keys.latent) not in self.loss.in_keys:
            raise ValueError(
                f"No network of the wrapped loss reads {keys.latent!r}, so none would see the task."
            )
        batch = data.exclude(keys.context, keys.context_mask, keys.priority).clone(False)
        shape = batch["next", self.loss.tensor_keys.reward].shape[: data.ndim + 1]
        for key, leaf in batch.items(True, True):
            require_shape(key, leaf, (*shape, *leaf.shape[len(shape) :]))
        batch.batch_size = shape
        if self._is_recurrent:  # the transitions are in no order, so each starts from its stored hidden state
            starts = torch.ones((*shape, 1), dtype=torch.bool, device=self.kl_coeff.device)
            batch.set("is_init", starts).set(("next", "is_init"), starts)
        return batch

    def _track_rewards(self, data: TensorDictBase, transitions: TensorDictBase) -> None:
        self.encoder.features.track(*self._context(data))
        if hasattr(self, "reward_moments"):
            reward = transitions["next", self.loss.tensor_keys.reward]
            self.reward_moments.track(reward, real_steps(transitions))

    def _predictor_term(self, encoder: BeliefEncoder, rows: Tensor, mask: Tensor) -> dict[str, Tensor]:
        """From a run of each context, it predicts the steps that follow. This trains nothing else."""
        if (predictor := self.predictor) is None:
            return {}
        rows, turn = rows.detach(), predictor.reward_moments.num_batches_tracked
        window, steps, is_real = windows_and_following(mask, _PREDICTED_STEPS, turn)
        with torch.no_grad(), _as_in_acting(encoder):
            mean, variance = encoder.posterior(encoder.update(None, rows, window))
        following = rows.take_along_dim(steps.unsqueeze(-1), -2)
        predictor.track(following, is_real)
        misfit = predictor(mean.detach(), variance.detach(), following)
        return {"loss_predictor": masked_reduce(misfit, is_real, self.loss.reduction)}

    def _with_latent(self, transitions: TensorDictBase, latent: Tensor, following: Tensor) -> TensorDictBase:
        """The wrapped loss's batch. A latent is ``[task, 1 or transition, size]``."""
        batch, key, shape = transitions.clone(False), self.tensor_keys.latent, (*transitions.shape, -1)
        if hasattr(self, "reward_moments"):
            reward_key = ("next", self.loss.tensor_keys.reward)
            batch.set(reward_key, self.reward_moments.scaled(batch[reward_key]))
        return batch.set(key, latent.expand(shape)).set(("next", key), following.detach().expand(shape))

    def _wrapped_loss(self, batch: TensorDictBase, data: TensorDictBase) -> TensorDictBase:
        """The wrapped loss's outputs on ``batch``. Its priorities go into ``data``."""
        if (fits := suits_stock_loss(self.loss, batch)) is not None:  # a graph cannot raise
            key = ("next", self.loss.tensor_keys.reward)
            batch.set(key, torch.where(fits, batch[key], torch.nan))
        output = self.loss(batch)
        if (priority := batch.get(self.loss.tensor_keys.priority, None)) is not None:
            data.set(self.tensor_keys.priority, priority)
        return output.clone(False)


@contextmanager
def _as_in_acting(module: nn.Module) -> Iterator[None]:
    """So that a pass moves no batch norm's statistics, and draws no dropout."""
    training = [part for part in module.modules() if part.training]
    try:
        for part in training:
            part.training = False
        yield
    finally:
        for part in training:
            part.training = True
