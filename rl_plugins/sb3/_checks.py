"""What an algorithm refuses: spaces and settings at construction, and bad data from the environment."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm


class CheckedAlgorithm(BaseAlgorithm):
    """Every ``_setup_model`` starts with ``_check_setup``, before anything large is allocated."""

    _action_spaces: ClassVar[tuple[type[spaces.Space], ...]] = (spaces.Discrete,)
    _action_space_advice: ClassVar[str] = (
        "Discretize the actions, as with gymnasium.wrappers.DiscretizeAction, or use an algorithm such as "
        "SAC or PPO."
    )

    def _check_setup(self) -> None:
        if not hasattr(self, "action_space"):
            raise ValueError(f"{type(self).__name__} needs an environment.")
        space = self.action_space
        if not isinstance(space, self._action_spaces):
            raise self._action_space_error(space)
        if np.any(getattr(space, "start", 0)):
            raise ValueError(f"{type(self).__name__} needs an action space that starts at 0, got {space}.")

    @staticmethod
    def _check_exploration(initial: float, final: float, fraction: float) -> None:
        if not (0 <= initial <= 1 and 0 <= final <= 1 and fraction > 0):
            raise ValueError(
                "exploration_initial_eps and exploration_final_eps must be in [0, 1] and "
                f"exploration_fraction positive; got {initial}, {final} and {fraction}."
            )

    def _check_step(self, observation: Any, rewards: np.ndarray, infos: list[dict[str, Any]]) -> None:
        """Runs on each result of ``env.step``, before it is stored."""
        for reward, info in zip(rewards.tolist(), infos, strict=True):
            if not math.isfinite(reward) and info.get("reward_observed", True):
                raise ValueError(f"The environment gave a reward that is not finite: {reward}.")

    @classmethod
    def _action_space_error(cls, space: Any) -> ValueError:
        kinds = " or ".join(kind.__name__ for kind in cls._action_spaces)
        return ValueError(
            f"{cls.__name__} needs a {kinds} action space, got {space}. {cls._action_space_advice}"
        )

    @contextmanager
    def _explaining_action_space(self) -> Iterator[None]:
        """Around SB3's constructor, whose own check is a bare assertion."""
        try:
            yield
        except AssertionError as error:
            if hasattr(self, "action_space") and not isinstance(self.action_space, self._action_spaces):
                raise self._action_space_error(self.action_space) from error
            raise
