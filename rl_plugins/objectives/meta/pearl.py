"""The PEARL loss."""

from collections.abc import Iterator
from contextlib import contextmanager

from tensordict import NestedKey, TensorDictBase
from tensordict.nn import dispatch
from torch import Tensor, nn
from torchrl import objectives
from torchrl.objectives import LossModule

from rl_plugins.functional.task_inference import kl_to_standard_normal
from rl_plugins.modules.meta.belief_encoder import as_encoder
from rl_plugins.modules.meta.step_predictor import StepPredictor
from rl_plugins.objectives.base.contract import TemporalDifferenceLoss
from rl_plugins.objectives.meta.base import TaskLoss, critic_terms


class PEARLLoss(TaskLoss):
    """PEARL (Rakelly et al. 2019): an off-policy loss whose networks see z, a latent inferred from context.

    The encoder learns from the critic's term plus ``kl_coeff`` · KL(q(z | c) ‖ N(0, I)), summed over tasks.
    The actor and the targets see z without its gradient. A batch is as ``TaskReplayBuffer`` gives it:
    entries ``[task, transition, ...]``, with those of the context under ``context``.

    Args:
        loss: one whose networks read ``task_latent``: SAC, discrete SAC, XQC or DQN, or TorchRL's TD3,
            TD3+BC, DDPG, CrossQ, REDQ, IQL or CQL. TorchRL's run twice, or their other terms would reach z.
        encoder: a ``BeliefEncoder``, or a plain module as ``WindowedEncoder`` describes it, with the
            attributes ``in_features`` and ``latent_dim``.
        kl_coeff: λ, a buffer. An encoder without a bottleneck has no KL term.
        normalize_rewards: whether the critics' rewards are divided by their running root mean square. With
            ``ContextFeatures(standardize_reward=True)`` too, the rewards' units do not matter.
        predictor: a ``StepPredictor`` to train beside the rest, by ``loss_predictor``.

    ``set_keys`` also takes the keys of ``loss``, whose reduction, masks and weights apply as they are.

    Examples:
        >>> import torch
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

    _own_out_keys = ("loss_kl", "kl", "latent_abs_mean", "latent_variance")

    def __init__(
        self,
        loss: LossModule,
        encoder: nn.Module,
        *,
        kl_coeff: float = 0.1,
        normalize_rewards: bool = False,
        predictor: StepPredictor | None = None,
    ) -> None:
        # One that has a belief of its own stays as it is, and so keeps its place in a state_dict.
        own = encoder if hasattr(encoder, "prior_belief") else as_encoder(encoder)
        super().__init__(loss, own, kl_coeff, normalize_rewards, predictor)  # type: ignore[arg-type]

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        transitions = self._transitions(tensordict)
        self._track_rewards(tensordict, transitions)
        encoder = as_encoder(self.encoder)
        rows, mask = encoder.read(*self._context(tensordict))
        mean, variance = encoder(rows, mask)
        self._require_tasks(mean.shape[:-1], tensordict)
        latent = self.encoder.sample(mean, variance).unsqueeze(-2)
        batch = self._with_latent(transitions, latent, latent)
        with _keeping_gradient(self.loss, self.tensor_keys.latent, batch):
            output = self._wrapped_loss(batch, tensordict)
        if not isinstance(self.loss, TemporalDifferenceLoss | objectives.DQNLoss):
            blind = self.loss(self._with_latent(transitions, latent.detach(), latent))
            output = blind.clone(False).update(output.select(*critic_terms(self.loss)))

        kl = kl_to_standard_normal(mean, variance) if self.encoder.has_bottleneck else 0 * mean.sum(-1)
        return output.update(
            {
                "loss_kl": self.kl_coeff * (kl if self.loss.reduction == "none" else kl.sum()),
                "kl": kl.detach().mean(),
                "latent_abs_mean": mean.detach().abs().mean(),
                "latent_variance": variance.detach().mean(),
                **self._predictor_term(encoder, rows, mask),
            }
        )

    def _expected_latent(self, data: TensorDictBase) -> Tensor:
        mean, _ = as_encoder(self.encoder)(*self._context(data))
        self._require_tasks(mean.shape[:-1], data)
        return mean.unsqueeze(-2)


@contextmanager
def _keeping_gradient(loss: LossModule, key: NestedKey, batch: TensorDictBase) -> Iterator[None]:
    """``DDPGLoss`` detaches its critic's inputs. Its first pass, the one that trains it, gets z back."""
    if not isinstance(loss, objectives.DDPGLoss):
        yield
        return

    def restore(_: nn.Module, inputs: tuple[TensorDictBase, ...]) -> None:
        handle.remove()
        inputs[0].set(key, batch[key])

    with loss.value_network.register_forward_pre_hook(restore) as handle:
        yield
