"""Letting a run's environments step as Safety-Gymnasium's do, with a cost after the reward."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import gymnasium
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv

from rl_plugins._util.six_values import with_cost_in_info


def taking_six_values(vec_env_class: Callable[..., VecEnv]) -> Any:
    """Stands in for ``vec_env_class`` where RL Zoo builds environments."""

    def build(makers: Sequence[Callable[[], gymnasium.Env]], **kwargs: Any) -> VecEnv:
        return vec_env_class([partial(_with_cost_in_info, make) for make in makers], **kwargs)

    return build


def _with_cost_in_info(make: Callable[[], gymnasium.Env]) -> gymnasium.Env:
    return with_cost_in_info(make(), Monitor)
