"""Letting a run's environments step as Safety-Gymnasium's do, with a cost after the reward."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import gymnasium
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv

from rl_plugins.envs import CostInInfo

# What gymnasium.make and RL Zoo put around an environment.
_STOCK_WRAPPERS = (Monitor, TimeLimit, OrderEnforcing, PassiveEnvChecker)


def taking_six_values(vec_env_class: Callable[..., VecEnv]) -> Any:
    """Stands in for ``vec_env_class`` where RL Zoo builds environments."""

    def build(makers: Sequence[Callable[[], gymnasium.Env]], **kwargs: Any) -> VecEnv:
        return vec_env_class([partial(_with_cost_in_info, make) for make in makers], **kwargs)

    return build


def _with_cost_in_info(make: Callable[[], gymnasium.Env]) -> gymnasium.Env:
    """The stock wrappers unpack five values, so the cost must move before they see a step."""
    env = layer = make()
    while isinstance(layer, gymnasium.Wrapper):
        inner = layer.env
        if isinstance(layer, _STOCK_WRAPPERS) and not isinstance(inner, (*_STOCK_WRAPPERS, CostInInfo)):
            layer.env = CostInInfo(inner)
        layer = inner
    return env
