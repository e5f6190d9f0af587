"""VariBAD policies."""

from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, NatureCNN
from stable_baselines3.common.type_aliases import Schedule
from torch import nn

from rl_plugins.recipes.base.meta import EncoderChoice, NetArch
from rl_plugins.recipes.varibad import VariBAD, VariBADSettings
from rl_plugins.sb3.common.arguments import saved_arguments
from rl_plugins.sb3.meta.policy import TaskPolicy


class MlpPolicy(TaskPolicy):
    """A trial ``encoder``, a ``critic`` and, for SAC, an ``actor``, each with its own features extractor.

    ``net_arch`` is one list of layer sizes, or a dict of those for ``pi``, ``qf`` and ``encoder``.
    ``activation_fn`` is that of the actor and critics: the encoders need a smooth one, and use SiLU.
    The state of ``predict`` is the belief about the task. ``observe`` moves it, and it outlasts episodes.
    """

    recipe_class = VariBAD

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
        base: str = VariBADSettings.base,
        encoder: EncoderChoice = VariBADSettings.encoder,
        latent_dim: int = VariBADSettings.latent_dim,
        predicts: str = VariBADSettings.predicts,
        action_mask_key: str | None = None,
    ) -> None:
        self._build(MlpPolicy, locals())

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return saved_arguments(MlpPolicy, self, **self._settings)


class CnnPolicy(MlpPolicy):
    """For images."""

    default_extractor = NatureCNN


class MultiInputPolicy(MlpPolicy):
    """For Dict observations."""

    default_extractor = CombinedExtractor
