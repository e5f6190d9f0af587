"""The VariBAD loss."""

from dataclasses import dataclass

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import dispatch
from torch import Tensor
from torchrl.objectives import LossModule

from rl_plugins.data.padding import real_steps
from rl_plugins.functional.task_inference import gaussian_kl
from rl_plugins.functional.tensors import masked_reduce, require_shape
from rl_plugins.modules.meta.step_predictor import StepPredictor
from rl_plugins.modules.meta.trial_encoders import TrialEncoder
from rl_plugins.objectives.meta.base import TaskLoss

# How many of a trial's sampled steps give a belief to predict from. Each predicts all of them.
_PREDICTING_STEPS = 4


class VariBADLoss(TaskLoss):
    """Off-policy VariBAD (Zintgraf et al. 2020; Dorfman et al. 2021): a loss whose networks read a belief.

    Each transition gets the mean and standard deviation of z from before it and from after it, computed anew
    from its trial. The encoder learns by prediction alone: from a belief, all the sampled steps of that
    trial, past and future. A batch is as ``TrialReplayBuffer`` gives it.

    Args:
        loss: any that ``PEARLLoss`` wraps. Its networks read ``task_latent``, ``2 · latent_dim`` wide.
        encoder: a ``TrialEncoder``.
        kl_coeff: the weight of KL(q_t ‖ q_t-1), a buffer. Only the recurrent encoder has such a term.
        hindsight: the share of transitions that get one belief from later in their trial, for both their
            state and the next. They show how to act on a task that is known. It can be scheduled.
        normalize_rewards: whether the critics' rewards are divided by their running root mean square.
        predictor: a ``StepPredictor`` to train beside the rest, by ``loss_predictor``.

    ``set_keys`` also takes the keys of ``loss``, whose reduction, masks and weights apply as they are.

    Examples:
        >>> from tensordict import TensorDict
        >>> from tensordict.nn import TensorDictModule
        >>> from torchrl.modules import MLP
        >>> from torchrl.objectives import SoftUpdate
        >>> from rl_plugins.data import TrialReplayBuffer
        >>> from rl_plugins.modules import ContextFeatures, FactorEncoder
        >>> from rl_plugins.objectives import DQNLoss
        >>> encoder = FactorEncoder(3, 2, latent_dim=4, features=ContextFeatures(True, n_actions=2))
        >>> q = TensorDictModule(MLP(3 + 2 * 4, 2), ["observation", "task_latent"], ["action_value"])
        >>> loss = VariBADLoss(DQNLoss(q), encoder)
        >>> updater = SoftUpdate(loss, tau=0.005)
        >>> buffer, ended = TrialReplayBuffer(), torch.zeros(20, 1, dtype=torch.bool)
        >>> buffer.add(TensorDict(
        ...     observation=torch.randn(20, 3), action=torch.randint(2, (20,)),
        ...     next={"observation": torch.randn(20, 3), "reward": torch.randn(20, 1),
        ...           "done": ended, "terminated": ended}, batch_size=[20]))
        >>> sorted(key for key in loss(buffer.sample(4, 8)).keys() if key.startswith("loss"))
        ['loss', 'loss_kl', 'loss_prediction']
    """

    @dataclass
    class _AcceptedKeys(TaskLoss._AcceptedKeys):
        step: NestedKey = "trial_step"

    default_keys = _AcceptedKeys
    _schedulable_buffers = frozenset({"kl_coeff", "hindsight"})
    _own_out_keys = ("loss_prediction", "loss_kl", "latent_abs_mean", "latent_variance")
    encoder: TrialEncoder

    def __init__(
        self,
        loss: LossModule,
        encoder: TrialEncoder,
        *,
        kl_coeff: float = 0.1,
        hindsight: float = 0.25,
        normalize_rewards: bool = True,
        predictor: StepPredictor | None = None,
    ) -> None:
        if not isinstance(encoder, TrialEncoder):
            raise TypeError(f"The encoder must be a TrialEncoder, not a {type(encoder).__name__}.")
        if not 0 <= hindsight < 1:
            raise ValueError(f"hindsight is a share, at least 0 and below 1; got {hindsight}.")
        super().__init__(loss, encoder, kl_coeff, normalize_rewards, predictor)
        like = self.kl_coeff
        self.register_coeff_buffer("hindsight", float(hindsight), device=like.device, dtype=like.dtype)

    @property
    def in_keys(self) -> list[NestedKey]:
        return [*super().in_keys, self.tensor_keys.step]

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        encoder, transitions = self.encoder, self._transitions(tensordict)
        self._track_rewards(tensordict, transitions)
        rows, mask, steps = self._trials(tensordict, transitions)
        encoder.track(rows, mask)
        counts = self._rows_seen(steps, mask)
        # [trial, 2 · batch, belief]: before each sampled step, and then after it
        beliefs = encoder.beliefs(encoder.prior_belief(*tensordict.shape), rows, mask, counts)
        with torch.no_grad():  # the RL loss does not train the encoder
            latent, next_latent = encoder.summary(beliefs.detach()).chunk(2, -2)
        output = self._wrapped_loss(self._with_latent(transitions, latent, next_latent), tensordict)

        before, after = (half[..., :_PREDICTING_STEPS, :] for half in beliefs.chunk(2, -2))
        valid = real_steps(transitions)
        error = encoder.prediction_error(after, rows.take_along_dim(steps.unsqueeze(-1), -2))
        is_pair = valid[..., :_PREDICTING_STEPS, None] & valid.unsqueeze(-2)
        kl = torch.zeros_like(error[..., 0])
        if encoder.has_bottleneck:
            kl = gaussian_kl(*encoder.posterior(after), *encoder.posterior(before))
        mean, spread = latent.chunk(2, -1)
        return output.update(
            {
                "loss_prediction": masked_reduce(error, is_pair, self.loss.reduction),
                "loss_kl": self.kl_coeff * masked_reduce(kl, is_pair.any(-1), self.loss.reduction),
                "latent_abs_mean": masked_reduce(mean.abs().mean(-1), valid),
                "latent_variance": masked_reduce(spread.square().mean(-1), valid),
                **self._predictor_term(encoder, rows, mask),
            }
        )

    def _rows_seen(self, steps: Tensor, mask: Tensor) -> Tensor:
        """How many rows each transition's belief holds before it, and then how many after it."""
        n, left = steps.shape[-1], mask.sum(-1, keepdim=True) - steps
        later = steps + 1 + (torch.rand(steps.shape, device=steps.device) * left).long()
        is_hindsight = torch.arange(n, device=steps.device) >= (1 - self.hindsight) * n
        return torch.cat([torch.where(is_hindsight, later, own) for own in (steps, steps + 1)], -1)

    def _trials(self, data: TensorDictBase, transitions: TensorDictBase) -> tuple[Tensor, Tensor, Tensor]:
        """The rows of the whole trials, their mask, and where in them the transitions stand."""
        rows, mask = self.encoder.read(*self._context(data))
        self._require_tasks(rows.shape[:-2], data)
        if (steps := transitions.get(key := self.tensor_keys.step, None)) is None:
            raise KeyError(f"VariBADLoss needs {key!r}, as TrialReplayBuffer gives it. See set_keys().")
        require_shape(key, steps, transitions.shape)
        return rows, mask, steps

    def _expected_latent(self, data: TensorDictBase) -> Tensor:
        prior = self.encoder.prior_belief(*data.shape)
        return self.encoder.summary(self.encoder.beliefs(prior, *self._trials(data, self._transitions(data))))
