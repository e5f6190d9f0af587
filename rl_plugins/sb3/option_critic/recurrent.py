"""Option-Critic policies with a memory."""

from typing import Any

from stable_baselines3.common.torch_layers import CombinedExtractor, NatureCNN

from rl_plugins.modules.memory import Memory
from rl_plugins.sb3.common.arguments import take_arguments
from rl_plugins.sb3.option_critic.policies import MlpPolicy


class MlpLstmPolicy(MlpPolicy):
    """``MlpPolicy`` with a ``Memory``, whose arguments it also takes, after its features extractor.

    The state of ``predict`` is the option and the memory.
    """

    memory_kwargs: dict[str, Any]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.memory_kwargs = take_arguments(Memory, kwargs)
        super().__init__(*args, **kwargs)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | self.memory_kwargs


class CnnLstmPolicy(MlpLstmPolicy):
    """For images."""

    default_extractor = NatureCNN


class MultiInputLstmPolicy(MlpLstmPolicy):
    """For Dict observations."""

    default_extractor = CombinedExtractor
