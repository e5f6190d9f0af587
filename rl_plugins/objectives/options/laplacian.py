"""Learning the Laplacian representation."""

from dataclasses import dataclass

from tensordict import NestedKey, TensorDict, TensorDictBase, TensorDictParams, unravel_key
from tensordict.nn import TensorDictModuleBase, dispatch
from torch import nn

from rl_plugins.functional import laplacian_terms
from rl_plugins.objectives.base.contract import Reduction, TemporalDifferenceLoss, checked_reduction
from rl_plugins.objectives.base.networks import as_module


class LaplacianLoss(TemporalDifferenceLoss):
    """The smoothest functions of the state, in order: the eigenvectors of the transitions' graph Laplacian.

    It reads no reward and no action. The first component tends to a constant, and the second runs along the
    longest way through the states. The batch must be shuffled transitions, as from a replay buffer.

    See "Towards Better Laplacian Representation in Reinforcement Learning with Generalized Graph Drawing",
    https://arxiv.org/abs/2107.05545.

    Args:
        representation: writes ``representation``, ``[*, D]``. A plain module is given ``observation``.
        orthonormality: the weight of the penalty that keeps the components apart. A component shrinks to 0
            if, at unit variance, its mean squared change in a step would be over twice this.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``.

    Examples:
        >>> import torch
        >>> loss = LaplacianLoss(torch.nn.Linear(3, 4))
        >>> roughness, penalty = loss(observation=torch.randn(8, 3), next_observation=torch.randn(8, 3))
        >>> roughness.shape
        torch.Size([])
    """

    @dataclass
    class _AcceptedKeys:
        representation: NestedKey = "representation"
        priority_weight: NestedKey = "priority_weight"

    default_keys = _AcceptedKeys
    out_keys = ["loss_roughness", "loss_orthonormality"]  # noqa: RUF012
    _schedulable_buffers = frozenset({"orthonormality"})

    representation: TensorDictModuleBase
    representation_params: TensorDictParams
    target_representation_params: TensorDictParams

    def __init__(
        self, representation: nn.Module, *, orthonormality: float = 0.3, reduction: Reduction | None = None
    ) -> None:
        super().__init__()
        self.reduction = checked_reduction(reduction)
        self.convert_to_functional(as_module(representation, "representation"), "representation")
        self._register_coefficients(orthonormality=orthonormality)

    def _forward_value_estimator_keys(self, **keys: NestedKey) -> None:
        """There is no value estimator."""

    @property
    def in_keys(self) -> list[NestedKey]:
        observed = self.representation.in_keys
        return [*observed, *(unravel_key(("next", key)) for key in observed)]

    @dispatch(auto_batch_size=False)  # two observations alone would make every dimension a batch's
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return TensorDict(laplacian_losses(self, tensordict)[0])


def laplacian_losses(loss: TemporalDifferenceLoss, data: TensorDictBase) -> tuple[dict, tuple]:
    """The two terms of a loss that has a ``representation``, and its outputs now and at the next state."""
    key = loss.tensor_keys.representation
    now, following = (loss._run("representation", each)[key] for each in (data, data.get("next")))
    valid, weight = loss._read_valid(data, now.shape[:-1]), loss._read_weight(data, now.shape[:-1])
    roughness, penalty = laplacian_terms(now, following, valid, weight)
    terms = {
        "loss_roughness": loss._reduced(roughness, valid, weight),
        "loss_orthonormality": loss._reduced(loss.orthonormality * penalty, valid, weight),
    }
    return terms, (now.detach(), following.detach())
