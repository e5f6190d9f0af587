"""What PPO and A2C share: SB3's default networks, advantages, minibatches and logs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch
from gymnasium import spaces
from tensordict import TensorDictBase
from torch import nn
from torch.distributions import Distribution

from rl_plugins._util.batch import FlatBatch, as_tensordict
from rl_plugins._util.spaces import module_name
from rl_plugins.data.rollouts import Rollout, sequences
from rl_plugins.learner.gradients import prefer_fast_steps
from rl_plugins.modules import Agent
from rl_plugins.modules.actor_critic import ACTOR_GAIN, ActorCritic, GaussianActor
from rl_plugins.modules.features import ObservationFeatures
from rl_plugins.modules.memory import Memory
from rl_plugins.modules.orthogonal import orthogonal, orthogonal_mlp
from rl_plugins.recipes.base.networks import Networks
from rl_plugins.recipes.base.on_policy import OnPolicyRecipe
from rl_plugins.recipes.base.recipe import in_group
from rl_plugins.recipes.parts.training_log import TrainingLog


class ActorCriticNetworks(Networks):
    """``actor_critic``, and its ``memory`` if it has one."""

    def __init__(self, actor_critic: ActorCritic, optimizer: torch.optim.Optimizer) -> None:
        super().__init__()
        self.actor_critic, self.optimizer = actor_critic, prefer_fast_steps(optimizer)

    @property
    def agent(self) -> Agent:
        return self.actor_critic.agent

    @property
    def memory(self) -> Memory | None:
        return self.actor_critic.memory


class ActorCriticRecipe(OnPolicyRecipe):
    """A policy that is trained on advantages, and the critic that gives them."""

    action_spaces: ClassVar[Any] = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
    training_log: TrainingLog | None = None

    # Networks

    def build_networks(  # type: ignore[override]
        self,
        actor: nn.Module | None = None,
        critic: nn.Module | None = None,
        net_arch: Sequence[int] | Mapping[str, Sequence[int]] | None = None,
        activation_fn: type[nn.Module] = nn.Tanh,
        log_std_init: float = 0.0,
        state_dependent_std: bool = False,
        memory: Mapping[str, Any] | None = None,
    ) -> nn.Module:
        """The actor and the critic, with orthogonal weights, and their optimizer.

        Args:
            actor: your own module, from a batch of observations to the logits, or to a Gaussian's mean and σ.
            critic: your own module, from a batch of observations to ``[batch, 1]`` values.
            net_arch: the sizes of the hidden layers, or ``{"pi": ..., "vf": ...}`` for the actor's and the
                critic's. By default, two of 64, or none after a CNN.
            log_std_init: a Gaussian's first log σ.
            state_dependent_std: whether that σ depends on the state.
            memory: the arguments of a ``Memory``, which makes the policy recurrent; ``{}`` for its defaults.
        """
        space, has_own = self.problem.action_space, actor is not None or critic is not None
        if (log_std_init or state_dependent_std) and not (actor is None and isinstance(space, spaces.Box)):
            raise ValueError("log_std_init and state_dependent_std need the default actor and Box actions.")
        if has_own and memory is not None:
            raise ValueError("memory needs the default actor and critic.")
        if net_arch is not None and actor is not None and critic is not None:
            raise ValueError("net_arch shapes the default networks, and would do nothing to your own.")
        features: Any = orthogonal(ObservationFeatures(self.problem.observation_space))
        lstm = None if memory is None else Memory(features.size, **memory)
        size = features.size if lstm is None else lstm.out_features
        hidden = net_arch if net_arch is not None else [] if features.is_image else [64, 64]
        hidden = hidden if isinstance(hidden, Mapping) else {"pi": hidden, "vf": hidden}
        if actor is None:
            actor = orthogonal_mlp(
                size, spaces.flatdim(space), hidden.get("pi", ()), activation_fn, ACTOR_GAIN
            )
            if isinstance(space, spaces.Box):
                actor = GaussianActor(actor, log_std_init, state_dependent_std)
            actor = nn.Sequential(features, actor) if has_own else actor
        if critic is None:
            critic = orthogonal_mlp(size, 1, hidden.get("vf", ()), activation_fn, 1.0)
            critic = nn.Sequential(features, critic) if has_own else critic
        part = self.settings.action_mask_key
        mask_key = "action_mask" if part is None else ("observation", module_name(part))
        both = ActorCritic(nn.Identity() if has_own else features, actor, critic, space, lstm, mask_key)
        return ActorCriticNetworks(both, self.make_optimizer(both.parameters()))

    def make_optimizer(self, parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
        """Under TorchRL. An SB3 policy makes the same one."""
        return torch.optim.Adam(parameters, eps=1e-5)

    # Training

    def rollout_with_advantages(self) -> Rollout:
        """GAE, which bootstraps at a timeout. SB3's ``RolloutBuffer`` has computed it already."""
        if (rollout := self.replay).has_advantages:
            return rollout
        return rollout.with_advantages(self.loss.add_advantages(as_tensordict(rollout.steps())))

    def minibatches(self, rollout: Rollout, size: int | None) -> Iterator[FlatBatch]:
        """One epoch. A recurrent policy needs runs of steps, and SB3's shuffling would drop masks."""
        if (memory := self.networks.memory) is None and not self.problem.has_masks:
            return rollout.shuffled(size)
        return sequences(rollout.steps(), size, 1 if memory is None else memory.sequence_length)

    # Logs

    def distributions(self, steps: TensorDictBase) -> Sequence[Distribution]:
        """The policy at ``steps``, as independent parts, for the exact KL in the logs."""
        return self.networks.actor_critic.distributions(steps)

    def logs(self) -> dict[str, Any]:
        if self.training_log is None:
            return super().logs()
        self.networks.set_training_mode(False)
        return super().logs() | in_group("train", self.training_log.figures(self.replay, self.distributions))
