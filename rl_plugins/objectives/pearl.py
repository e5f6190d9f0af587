"""The PEARL loss."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDictBase, unravel_key
from tensordict.nn import TensorDictModuleBase, dispatch
from torch import Tensor
from torchrl import objectives
from torchrl.objectives import LossModule, ValueEstimators
from torchrl.objectives.value import TD0Estimator

from rl_plugins.functional.task_inference import kl_to_standard_normal
from rl_plugins.functional.tensors import require_shape
from rl_plugins.modules.context_encoders import ContextEncoder
from rl_plugins.objectives._contract import TemporalDifferenceLoss
from rl_plugins.objectives._time import memory_keys

_CRITIC_TERMS = ("loss", "loss_qvalue")


class PEARLLoss(LossModule):
    """PEARL (Rakelly et al. 2019): an off-policy loss whose networks see z, a latent inferred from context.

    The encoder learns from the critic's term plus ``kl_coeff`` · KL(q(z | c) ‖ N(0, I)), summed over tasks.
    The actor and the targets see z without its gradient. A batch is as ``TaskReplayBuffer`` gives it:
    entries ``[task, transition, ...]``, with those of the context under ``context``.

    Args:
        loss: a SAC, discrete SAC or DQN loss whose networks read ``task_latent``. TorchRL's own SAC losses
            work too, but run twice, since their actor term would reach z.
        encoder: a ``ContextEncoder``.
        kl_coeff: λ, a buffer. An encoder without a bottleneck has no KL term.

    ``set_keys`` also takes the keys of ``loss``, whose reduction, masks and weights apply as they are.

    Examples:
        >>> from tensordict import TensorDict
        >>> from tensordict.nn import TensorDictModule
        >>> from torchrl.modules import MLP
        >>> from rl_plugins.modules import ContextFeatures, GaussianContextEncoder
        >>> from rl_plugins.objectives import DQNLoss
        >>> encoder = GaussianContextEncoder(3 + 2 + 1, latent_dim=4, features=ContextFeatures(n_actions=2))
        >>> q = TensorDictModule(MLP(3 + 4, 2), ["observation", "task_latent"], ["action_value"])
        >>> loss = PEARLLoss(DQNLoss(q), encoder)
        >>> updater = objectives.SoftUpdate(loss, tau=0.005)
        >>> ended = torch.zeros(5, 8, 1, dtype=torch.bool)
        >>> steps = TensorDict(
        ...     observation=torch.randn(5, 8, 3), action=torch.randint(2, (5, 8)),
        ...     next={"observation": torch.randn(5, 8, 3), "reward": torch.randn(5, 8, 1),
        ...           "done": ended, "terminated": ended}, batch_size=[5])
        >>> sorted(key for key in loss(steps.set("context", steps.clone())).keys() if key.startswith("loss"))
        ['loss', 'loss_kl']
    """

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

    def __init__(self, loss: LossModule, encoder: ContextEncoder, *, kl_coeff: float = 0.1) -> None:
        if not isinstance(loss, objectives.SACLoss | objectives.DiscreteSACLoss | objectives.DQNLoss):
            raise TypeError(f"PEARLLoss wraps a SAC, discrete SAC or DQN loss, not {type(loss).__name__}.")
        if not kl_coeff >= 0:
            raise ValueError(f"kl_coeff cannot be negative, got {kl_coeff}.")
        super().__init__()
        self.loss, self.encoder = loss, encoder
        self.tensor_keys.priority = loss.tensor_keys.priority
        like = encoder.prior_belief()
        self.register_coeff_buffer("kl_coeff", float(kl_coeff), device=like.device, dtype=like.dtype)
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

    @property
    def in_keys(self) -> list[NestedKey]:
        keys = self.tensor_keys
        supplied = {unravel_key(keys.latent), unravel_key(("next", keys.latent))}
        context = [unravel_key((keys.context, key)) for key in self.encoder.features.in_keys]
        return [key for key in self.loss.in_keys if key not in supplied] + context

    @property
    def out_keys(self) -> list[NestedKey]:
        return [*self.loss.out_keys, "loss_kl", "kl", "latent_abs_mean", "latent_variance"]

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

    def make_value_estimator(self, value_type: Any = None, **hyperparams: Any) -> "PEARLLoss":
        """Set γ. Only ``TD0`` applies, since a task's sampled transitions are in no order."""
        if (
            value_type not in (None, ValueEstimators.TD0, TD0Estimator)
            and type(value_type) is not TD0Estimator
        ):
            raise NotImplementedError(f"PEARLLoss has TD0 alone, not {value_type}.")
        self.loss.make_value_estimator(value_type, **hyperparams)
        return self

    def set_keys(self, **keys: NestedKey) -> None:
        own = {field.name for field in fields(self.tensor_keys)}
        self.loss.set_keys(**{name: key for name, key in keys.items() if name not in own - {"priority"}})
        super().set_keys(**{name: key for name, key in keys.items() if name in own})

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        mean, variance = self._posterior(tensordict)
        latent = self.encoder.sample(mean, variance)
        batch = self._with_latent(tensordict, latent)
        output = self.loss(batch)
        if not isinstance(self.loss, TemporalDifferenceLoss | objectives.DQNLoss):
            blind = self.loss(self._with_latent(tensordict, latent.detach()))
            output = blind.update(output.select(*_CRITIC_TERMS, strict=False))
        tensordict.set(self.tensor_keys.priority, batch.get(self.loss.tensor_keys.priority))

        kl = kl_to_standard_normal(mean, variance) if self.encoder.has_bottleneck else 0 * mean.sum(-1)
        return output.clone(False).update(
            {
                "loss_kl": self.kl_coeff * (kl if self.loss.reduction == "none" else kl.sum()),
                "kl": kl.detach().mean(),
                "latent_abs_mean": mean.detach().abs().mean(),
                "latent_variance": variance.detach().mean(),
            }
        )

    @torch.no_grad()
    def statistics(self, tensordict: TensorDictBase) -> dict[str, float]:
        """The wrapped loss's ``statistics``, if it has any, with z at the posterior's mean."""
        if not hasattr(self.loss, "statistics"):
            return {}
        return self.loss.statistics(self._with_latent(tensordict, self._posterior(tensordict)[0]))

    def _posterior(self, data: TensorDictBase) -> tuple[Tensor, Tensor]:
        keys = self.tensor_keys
        if (context := data.get(keys.context, None)) is None:
            raise KeyError(f"PEARLLoss needs {keys.context!r}, which is not in the batch. See set_keys().")
        mean, variance = self.encoder(context, data.get(keys.context_mask, None))
        if mean.shape[:-1] != data.shape:
            raise ValueError(
                f"{keys.context!r} holds contexts for {tuple(mean.shape[:-1])} tasks, but the batch size is "
                f"{tuple(data.shape)}. The batch size must be [task], as TaskReplayBuffer gives it."
            )
        return mean, variance

    def _with_latent(self, data: TensorDictBase, latent: Tensor) -> TensorDictBase:
        """The transitions as a ``[task, transition]`` batch, each with its task's z."""
        keys = self.tensor_keys
        if unravel_key(keys.latent) not in self.loss.in_keys:
            raise ValueError(
                f"No network of the wrapped loss reads {keys.latent!r}, so none would see the task."
            )
        batch = data.exclude(keys.context, keys.context_mask, keys.priority).clone(False)
        reward_key = ("next", self.loss.tensor_keys.reward)
        shape = batch[reward_key].shape[: data.ndim + 1]
        for key, leaf in batch.items(True, True):
            require_shape(key, leaf, (*shape, *leaf.shape[len(shape) :]))
        batch.batch_size = shape
        if self._is_recurrent:  # the transitions are in no order, so each starts from its stored hidden state
            starts = torch.ones((*shape, 1), dtype=torch.bool, device=latent.device)
            batch.set("is_init", starts).set(("next", "is_init"), starts)
        latent = latent.unsqueeze(-2).expand(*shape, -1)
        return batch.set(keys.latent, latent).set(("next", keys.latent), latent.detach())
