"""PEARL policies."""

from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, NatureCNN
from stable_baselines3.common.type_aliases import Schedule
from torch import nn

from rl_plugins._migrations.state_dicts import upgrade_pearl_policy
from rl_plugins.recipes.base.meta import EncoderChoice, NetArch
from rl_plugins.recipes.pearl import PEARL, PEARLSettings
from rl_plugins.sb3.common.arguments import saved_arguments
from rl_plugins.sb3.meta.policy import TaskPolicy


class MlpPolicy(TaskPolicy):
    """A context ``encoder``, a ``critic`` and, for SAC, an ``actor``, each with its own features extractor.

    ``net_arch`` is one list of layer sizes, or a dict of those for ``pi``, ``qf`` and ``encoder``.
    The state of ``predict`` is the belief about the task, and the episode's z, which is drawn again at each
    ``episode_start`` or, if ``deterministic``, is the posterior's mean.
    """

    recipe_class = PEARL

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
        base: str = PEARLSettings.base,
        encoder: EncoderChoice = PEARLSettings.encoder,
        latent_dim: int = PEARLSettings.latent_dim,
        context_next_observation: bool = PEARLSettings.context_next_observation,
        action_mask_key: str | None = None,
    ) -> None:
        self._build(MlpPolicy, locals())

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
