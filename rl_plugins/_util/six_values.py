"""Safety-Gymnasium's convention, in which ``step`` returns a cost after the reward."""

from typing import Any

import gymnasium as gym
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

_ADDED_BY_MAKE = (TimeLimit, OrderEnforcing, PassiveEnvChecker)


class CostInInfo(gym.Wrapper):
    """Moves the cost of a six-value ``step`` to ``info["cost"]``. Five values pass as they are."""

    def step(self, action: Any) -> Any:
        outcome: Any = self.env.step(action)
        if len(outcome) != 6:
            return outcome
        observation, reward, cost, terminated, truncated, info = outcome
        return observation, reward, terminated, truncated, {**info, "cost": cost}


def with_cost_in_info(env: gym.Env, *monitors: type) -> gym.Env:
    """``env``, with a ``CostInInfo`` beneath ``gymnasium.make``'s wrappers and any ``monitors``.

    Those unpack five values, so the cost must move before they see a step. A second call changes nothing.
    """
    stock, outermost = (*_ADDED_BY_MAKE, *monitors), gym.Wrapper(env)
    layer: Any = outermost
    while isinstance(layer, gym.Wrapper):
        inner = layer.env
        if (layer is outermost or isinstance(layer, stock)) and not isinstance(inner, (*stock, CostInInfo)):
            layer.env = CostInInfo(inner)
        layer = inner
    return outermost.env
