"""PEARL policies."""

from collections.abc import Sequence
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, NatureCNN
from stable_baselines3.common.type_aliases import Schedule
from torch import Tensor, nn

from rl_plugins._migrations.state_dicts import upgrade_pearl_policy
from rl_plugins.modules import (
    ContextEncoder,
    DeterministicContextEncoder,
    GaussianContextEncoder,
    RecurrentContextEncoder,
)
from rl_plugins.modules.agents.belief import BeliefAgent
from rl_plugins.modules.belief_encoder import as_encoder
from rl_plugins.sb3.common.arguments import saved_arguments
from rl_plugins.sb3.common.policy import Features
from rl_plugins.sb3.meta.policy import EncoderChoice, NetArch, TaskPolicy

_ENCODERS: dict[str | None, type[ContextEncoder]] = {
    "gaussian": GaussianContextEncoder,
    "deterministic": DeterministicContextEncoder,
    "recurrent": RecurrentContextEncoder,
    None: DeterministicContextEncoder,
}


class MlpPolicy(TaskPolicy):
    """A context ``encoder``, a ``critic`` and, for SAC, an ``actor``, each with its own features extractor.

    ``net_arch`` is one list of layer sizes, or a dict of those for ``pi``, ``qf`` and ``encoder``.
    The state of ``predict`` is the belief about the task, and the episode's z, which is drawn again at each
    ``episode_start`` or, if ``deterministic``, is the posterior's mean.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Box | spaces.Discrete,
        lr_schedule: Schedule,
        net_arch: NetArch = None,
        activation_fn: type[nn.Module] = nn.ReLU,
        n_critics: int = 2,
        features_extractor_class: type[BaseFeaturesExtractor] | None = None,
        features_extractor_kwargs: dict[str, Any] | None = None,
        normalize_images: bool = True,
        optimizer_class: type[torch.optim.Optimizer] = torch.optim.Adam,
        optimizer_kwargs: dict[str, Any] | None = None,
        *,
        base: str = "sac",
        encoder: EncoderChoice = "gaussian",
        latent_dim: int = 5,
        context_next_observation: bool = True,
        action_mask_key: str | None = None,
    ) -> None:
        self._build(MlpPolicy, locals())

    def _make_encoder(self, features: Features, hidden: Sequence[int], **settings: Any) -> tuple[Any, int]:
        choice, latent_dim, has_next = (
            settings[x] for x in ("encoder", "latent_dim", "context_next_observation")
        )
        rows = self._context_features(features, has_next, standardize_reward=True)
        width = features.size * (1 + has_next) + spaces.flatdim(self.action_space) + 1
        if callable(choice):
            sizes = {"in_features": width, "latent_dim": latent_dim}
            encoder = as_encoder(choice(width, latent_dim), **sizes)
            encoder.features = rows
            return encoder, latent_dim
        if choice not in _ENCODERS:
            raise ValueError(f"encoder must be one of {list(_ENCODERS)} or a class, got {choice!r}.")
        encoder = _ENCODERS[choice](
            width, latent_dim, hidden if choice else [], settings["activation_fn"], rows
        )
        if choice is None:
            for parameter in encoder.requires_grad_(False).network.parameters():
                parameter.zero_()
        return encoder, latent_dim

    @property
    def agent(self) -> BeliefAgent:
        return BeliefAgent(self.encoder, self._act_within)

    def episode_state(self, belief: Tensor, deterministic: bool) -> tuple[Tensor, ...]:
        return belief, self.draw_latent(belief, deterministic)

    def draw_latent(self, belief: Tensor, deterministic: bool) -> Tensor:
        """z for a new episode: a draw from the posterior, or its mean."""
        return self.agent.draw(belief, deterministic)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        upgrade_pearl_policy(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return saved_arguments(MlpPolicy, self, **self._settings)


class CnnPolicy(MlpPolicy):
    """For images."""

    default_extractor = NatureCNN


class MultiInputPolicy(MlpPolicy):
    """For Dict observations."""

    default_extractor = CombinedExtractor
