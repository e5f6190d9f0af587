"""VariBAD as an SB3 algorithm, on the recipe of the same name."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import torch
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from rl_plugins import recipes
from rl_plugins.data import TrialReplayBuffer
from rl_plugins.recipes.varibad import VariBADSettings
from rl_plugins.sb3.common.arguments import by_name
from rl_plugins.sb3.common.settings import arguments, takes_settings
from rl_plugins.sb3.meta.algorithm import MetaAlgorithm
from rl_plugins.sb3.meta.tasks import Tasks
from rl_plugins.sb3.varibad.policies import CnnPolicy, MlpPolicy, MultiInputPolicy


class VariBAD(MetaAlgorithm):
    """Off-policy VariBAD (Zintgraf et al. 2020): adapts to a new task step by step, in its first episode.

    Args:
        env: as for ``PEARL``.
        train_tasks: as for ``PEARL``.
        **settings: the fields of ``recipes.VariBAD.Settings``.
    """

    recipe_class = recipes.VariBAD
    policy_aliases = by_name(MlpPolicy, CnnPolicy, MultiInputPolicy)
    _name = "VariBAD"

    policy: MlpPolicy
    replay_buffer: TrialReplayBuffer  # type: ignore[assignment]

    @takes_settings(VariBADSettings)
    def __init__(
        self,
        policy: str | type[MlpPolicy],
        env: GymEnv | str | Sequence[Callable[[], gymnasium.Env]],
        train_tasks: Tasks = None,
        learning_rate: float | Schedule = VariBADSettings.learning_rate,
        *,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        _init_setup_model: bool = True,
        **settings: Any,
    ) -> None:
        super().__init__(**arguments(locals()))

    def load_replay_buffer(self, path: Any, truncate_last_traj: bool = True) -> None:
        """As ``PEARL``'s. A trial under way ends, so that it does not go on from a saved one."""
        super().load_replay_buffer(path, truncate_last_traj)
        if self._trial is not None:
            self._end_trial()
