"""Safety-Gymnasium's convention, in which ``step`` returns a cost after the reward."""

from typing import Any

import gymnasium as gym
from gymnasium.wrappers import PassiveEnvChecker, TimeLimit


class CostInInfo(gym.Wrapper):
    """Moves the cost of a six-value ``step`` to ``info["cost"]``. Five values pass as they are.

    The environment's public attributes can be read and assigned through it, as if it were not there.
    """

    def step(self, action: Any) -> Any:
        outcome: Any = self.env.step(action)
        if len(outcome) != 6:
            return outcome
        observation, reward, cost, terminated, truncated, info = outcome
        return observation, reward, terminated, truncated, {**info, "cost": cost}

    def __getattr__(self, name: str) -> Any:
        if _is_own(name):
            raise AttributeError(name)
        return getattr(self.env, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if _is_own(name):
            super().__setattr__(name, value)
        else:
            setattr(self.env, name, value)


def _is_own(name: str) -> bool:
    return name == "env" or name.startswith("_") or hasattr(CostInInfo, name)


def with_cost_in_info(env: gym.Env, *monitors: Any) -> gym.Env:
    """``env``, with a ``CostInInfo`` beneath any ``monitors`` and those of Gymnasium's wrappers that need it.

    Safety-Gymnasium's subclasses of those take six values themselves. A second call changes nothing.
    """
    take_five = [TimeLimit.step, PassiveEnvChecker.step, *(kind.step for kind in monitors)]
    lowest = outermost = gym.Wrapper[Any, Any, Any, Any](env)
    layer: Any = env
    while isinstance(layer, gym.Wrapper):
        if isinstance(layer, CostInInfo):
            return env
        lowest, layer = layer if type(layer).step in take_five else lowest, layer.env
    lowest.env = CostInInfo(lowest.env)
    return outermost.env
