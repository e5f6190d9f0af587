"""PEARL as an SB3 algorithm, on the recipe of the same name."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import torch
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from rl_plugins import recipes
from rl_plugins.data import TaskReplayBuffer
from rl_plugins.recipes.pearl import PEARLSettings
from rl_plugins.sb3.common.arguments import by_name
from rl_plugins.sb3.common.settings import arguments, takes_settings
from rl_plugins.sb3.meta.algorithm import MetaAlgorithm
from rl_plugins.sb3.meta.tasks import Tasks
from rl_plugins.sb3.pearl.policies import CnnPolicy, MlpPolicy, MultiInputPolicy


class PEARL(MetaAlgorithm):
    """PEARL (Rakelly et al. 2019): trains on a family of tasks, and adapts to a new one in a few episodes.

    Args:
        env: takes a task as ``reset(options={"task": task})``, ``set_task(task)`` or ``reset_task(task)``,
            and keeps it; or a list of factories.
        train_tasks: such tasks; for a list of factories, indices, by default all. Or a function that draws
            a fresh task, with no argument or from a NumPy ``Generator``.
        **settings: the fields of ``recipes.PEARL.Settings``.
    """

    recipe_class = recipes.PEARL
    policy_aliases = by_name(MlpPolicy, CnnPolicy, MultiInputPolicy)
    _name = "PEARL"

    policy: MlpPolicy
    replay_buffer: TaskReplayBuffer  # type: ignore[assignment]

    @takes_settings(PEARLSettings)
    def __init__(
        self,
        policy: str | type[MlpPolicy],
        env: GymEnv | str | Sequence[Callable[[], gymnasium.Env]],
        train_tasks: Tasks = None,
        learning_rate: float | Schedule = PEARLSettings.learning_rate,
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
