"""What an algorithm refuses at construction."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces

from rl_plugins.sb3._interruption import InterruptibleAlgorithm
from rl_plugins.sb3._ranges import check_ranges
from rl_plugins.sb3._sizes import check_sizes
from rl_plugins.sb3._translation import TranslatedAlgorithm


class CheckedAlgorithm(InterruptibleAlgorithm, TranslatedAlgorithm):
    """Every ``_setup_model`` starts with ``_check_setup``, before anything large is allocated."""

    _action_spaces: ClassVar[tuple[type[spaces.Space], ...]] = (spaces.Discrete,)
    _action_space_advice: ClassVar[str] = (
        "Discretize the actions, as with gymnasium.wrappers.DiscretizeAction, or use an algorithm such as "
        "SAC or PPO."
    )

    def _check_setup(self) -> None:
        if not hasattr(self, "action_space"):
            raise ValueError(f"{type(self).__name__} needs an environment.")
        self._check_action_space()
        if np.any(getattr(self.action_space, "start", 0)):  # only SB3's own files can have this
            raise ValueError(f"This model was trained on {self.action_space} as if that started at 0.")
        check_ranges(self)
        check_sizes(self)
        self._follow_env_spaces()

    @staticmethod
    def _check_exploration(initial: float, final: float, fraction: float) -> None:
        if not (0 <= initial <= 1 and 0 <= final <= 1 and fraction > 0):
            raise ValueError(
                "exploration_initial_eps and exploration_final_eps must be in [0, 1] and "
                f"exploration_fraction positive; got {initial}, {final} and {fraction}."
            )

    def _check_action_space(self) -> None:
        space = self.action_space
        if not isinstance(space, self._action_spaces):
            raise self._action_space_error(space)
        if isinstance(space, spaces.Box) and not space.is_bounded():
            raise ValueError(
                f"{type(self).__name__} needs finite bounds on its actions, got {space}. Give it a bounded "
                "space, as with gymnasium.wrappers.TransformAction."
            )

    @classmethod
    def _action_space_error(cls, space: Any) -> ValueError:
        kinds = " or ".join(kind.__name__ for kind in cls._action_spaces)
        advice = cls._action_space_advice
        if isinstance(space, spaces.MultiDiscrete | spaces.MultiBinary):
            advice = "PPO and A2C take it."
        elif not isinstance(space, spaces.Box | spaces.Discrete):
            advice = (
                "No SB3 algorithm takes it. Map it to a Box or a MultiDiscrete, which PPO takes, as with "
                "gymnasium.wrappers.TransformAction."
            )
        return ValueError(f"{cls.__name__} needs a {kinds} action space, got {space}. {advice}")

    @contextmanager
    def _explaining_action_space(self) -> Iterator[None]:
        """Around SB3's constructor, whose own checks are bare assertions."""
        try:
            yield
        except AssertionError:
            if hasattr(self, "action_space"):
                self._check_action_space()
            raise
