"""PEARL policies."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any, ClassVar

import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import (
    BaseFeaturesExtractor,
    CombinedExtractor,
    FlattenExtractor,
    NatureCNN,
)
from stable_baselines3.common.type_aliases import Schedule
from torch import Tensor, nn
from torchrl.modules import MLP

from rl_plugins.functional.acting import mask_scores
from rl_plugins.modules import (
    ContextEncoder,
    ContextFeatures,
    DeterministicContextEncoder,
    GaussianContextEncoder,
    RecurrentContextEncoder,
    StackedCritics,
)
from rl_plugins.modules.agents.belief import BeliefAgent
from rl_plugins.modules.agents.values import GreedyAgent
from rl_plugins.sb3.common.arguments import saved_arguments, split_arguments
from rl_plugins.sb3.common.masks import check_mask_key
from rl_plugins.sb3.common.policy import AgentPolicy, Features, set_mode

_ENCODERS: dict[str | None, type[ContextEncoder]] = {
    "gaussian": GaussianContextEncoder,
    "deterministic": DeterministicContextEncoder,
    "recurrent": RecurrentContextEncoder,
    None: DeterministicContextEncoder,
}
_LOG_STD_RANGE = (-20, 2)


class _Head(nn.Module):
    """``layers`` on an observation's features, joined to z and any other input."""

    def __init__(self, features: Features, layers: nn.Module) -> None:
        super().__init__()
        self.features, self.layers = features, layers

    def forward(self, observation: Any, *others: Tensor) -> Any:
        return self.layers(torch.cat([self.features(observation), *others], -1))


class _GaussianHead(_Head):
    def forward(self, observation: Any, *others: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = super().forward(observation, *others).chunk(2, -1)
        return mean, log_std.clamp(*_LOG_STD_RANGE).exp()


class MlpPolicy(AgentPolicy):
    """A context ``encoder``, a ``critic`` and, for SAC, an ``actor``, each with its own features extractor.

    ``net_arch`` is one list of layer sizes, or a dict of those for ``pi``, ``qf`` and ``encoder``.
    The state of ``predict`` is the belief about the task, and the episode's z, which is drawn again at each
    ``episode_start`` or, if ``deterministic``, is the posterior's mean.
    """

    default_extractor: ClassVar[type[BaseFeaturesExtractor]] = FlattenExtractor
    epsilon = 0.0

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Box | spaces.Discrete,
        lr_schedule: Schedule,
        net_arch: Sequence[int] | dict[str, Sequence[int]] | None = None,
        activation_fn: type[nn.Module] = nn.ReLU,
        n_critics: int = 2,
        features_extractor_class: type[BaseFeaturesExtractor] | None = None,
        features_extractor_kwargs: dict[str, Any] | None = None,
        normalize_images: bool = True,
        optimizer_class: type[torch.optim.Optimizer] = torch.optim.Adam,
        optimizer_kwargs: dict[str, Any] | None = None,
        *,
        base: str = "sac",
        encoder: str | None = "gaussian",
        latent_dim: int = 5,
        context_next_observation: bool = True,
        action_mask_key: str | None = None,
    ) -> None:
        self.is_discrete = isinstance(action_space, spaces.Discrete)
        features_extractor_class = features_extractor_class or self.default_extractor
        self._settings, inherited = split_arguments(MlpPolicy, locals())
        del self._settings["lr_schedule"]  # it may be a lambda, which would keep the policy from pickling
        super().__init__(**inherited, squash_output=not self.is_discrete)
        check_mask_key(observation_space, action_space, action_mask_key)
        self.action_mask_key = action_mask_key
        if encoder not in _ENCODERS:
            raise ValueError(f"encoder must be one of {list(_ENCODERS)}, got {encoder!r}.")
        if base == "dqn" and (n_critics != 2 or "pi" in (net_arch or ())):
            raise ValueError(
                "DQN has one critic and no actor, so n_critics and net_arch['pi'] would do nothing."
            )
        hidden, n_actions = _layer_sizes(net_arch), spaces.flatdim(action_space)

        features = self._make_features()
        rows = ContextFeatures(
            context_next_observation,
            n_actions=n_actions if self.is_discrete else None,
            observation_encoder=features,
        )
        width = features.size * (1 + context_next_observation) + n_actions + 1
        sizes = hidden["encoder"] if encoder else []
        self.encoder = _ENCODERS[encoder](width, latent_dim, sizes, activation_fn, rows)
        if encoder is None:
            for parameter in self.encoder.requires_grad_(False).network.parameters():
                parameter.zero_()

        def mlp(part: str, n_outputs: int) -> nn.Module:
            return MLP(width, n_outputs, num_cells=list(hidden[part]), activation_class=activation_fn)

        width = features.size + latent_dim
        self.actor: _Head | None = None
        if base == "dqn":
            critic = mlp("qf", n_actions)
        else:
            shape = (width, n_actions) if self.is_discrete else (width + n_actions, 1)
            critic = StackedCritics(*shape, n_critics, hidden=hidden["qf"], activation=activation_fn)
            head, n_outputs = (_Head, n_actions) if self.is_discrete else (_GaussianHead, 2 * n_actions)
            self.actor = head(self._make_features(), mlp("pi", n_outputs))
        self.critic = _Head(self._make_features(), critic)
        self.critic_target = deepcopy(self.critic).requires_grad_(False).eval()
        self.log_alpha = nn.Parameter(torch.zeros(()))

        parts = {"critic": self.critic, "encoder": self.encoder, "actor": self.actor}
        groups = [{"params": part.parameters(), "name": name} for name, part in parts.items() if part]
        groups.append({"params": [self.log_alpha], "name": "ent_coef"})  # type: ignore[dict-item]
        self.optimizer = optimizer_class(groups, **{"lr": lr_schedule(1), **self.optimizer_kwargs})

    def _make_features(self) -> Features:
        return Features(self.observation_space, self.make_features_extractor(), self.normalize_images)

    def act(
        self, observation: Any, latent: Tensor, deterministic: bool, mask: Tensor | None = None
    ) -> Tensor:
        """Actions as the buffer holds them: indices, or flat vectors in [-1, 1]."""
        if self.actor is None:
            greedy, no_flags = GreedyAgent(lambda seen: self.critic(seen, latent), self.epsilon), latent
            return greedy.act(observation, (), no_flags, deterministic, mask).action
        output = self.actor(observation, latent)
        if self.is_discrete:
            output = mask_scores(output, mask)
            return output.argmax(-1) if deterministic else output.softmax(-1).multinomial(1).squeeze(-1)
        return (output[0] if deterministic else torch.normal(*output)).tanh()

    @property
    def agent(self) -> BeliefAgent:
        return BeliefAgent(self.encoder, self._act_within)

    def _act_within(self, observation: Any, latent: Tensor, deterministic: bool, mask: Any) -> Tensor:
        """A subclass's ``act`` need not take a mask, unless there is one."""
        return self.act(observation, latent, deterministic, *[] if mask is None else [mask])

    def draw_latent(self, belief: Tensor, deterministic: bool) -> Tensor:
        """z for a new episode: a draw from the posterior, or its mean."""
        return self.agent.draw(belief, deterministic)

    def set_training_mode(self, mode: bool) -> None:
        if self.training != mode:
            for part in self.children():
                set_mode(part, mode and part is not self.critic_target)
            vars(self)["training"] = mode

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return saved_arguments(MlpPolicy, self, **self._settings)


def _layer_sizes(net_arch: Sequence[int] | dict[str, Sequence[int]] | None) -> dict[str, Sequence[int]]:
    parts = ("pi", "qf", "encoder")
    if not isinstance(net_arch, dict):
        return dict.fromkeys(parts, (128, 128) if net_arch is None else net_arch)
    if unknown := sorted(set(net_arch) - set(parts)):
        raise ValueError(f"net_arch takes {parts}, not {unknown}.")
    return {**_layer_sizes(None), **net_arch}


class CnnPolicy(MlpPolicy):
    """For images."""

    default_extractor = NatureCNN


class MultiInputPolicy(MlpPolicy):
    """For Dict observations."""

    default_extractor = CombinedExtractor
