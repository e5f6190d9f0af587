"""Task families on Gymnasium's HalfCheetah-v5 (Finn et al. 2017). They need the ``mujoco`` extra."""

from importlib.util import find_spec
from typing import Any

import numpy as np

from rl_plugins.envs._family import TaskFamily
from rl_plugins.envs._grid import checked_render_mode

_CONTROL_COST = 0.05


class _Cheetah(TaskFamily):
    metadata = {"render_modes": ["human", "rgb_array"], "render_fps": 20}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode = checked_render_mode(render_mode, self.metadata)
        if find_spec("mujoco") is None:
            raise ImportError(f"{type(self).__name__} needs MuJoCo: install rl_plugins' 'mujoco' extra.")
        from gymnasium.envs.mujoco.half_cheetah_v5 import HalfCheetahEnv

        self._body = HalfCheetahEnv(ctrl_cost_weight=_CONTROL_COST, render_mode=render_mode)
        self.observation_space, self.action_space = self._body.observation_space, self._body.action_space
        self.task = np.array(1.0)

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        observation, *_, info = self._body.step(action)
        velocity = float(info["x_velocity"])
        reward = float(self._velocity_reward(velocity) + info["reward_ctrl"])
        return observation, reward, False, False, {"x_velocity": velocity}

    def render(self) -> Any:
        return None if self.render_mode is None else self._body.render()

    def close(self) -> None:
        self._body.close()

    def _start(self) -> np.ndarray:
        self._body.np_random = self.np_random
        return self._body.reset()[0]

    def _velocity_reward(self, velocity: float) -> float:
        raise NotImplementedError


class CheetahVelocity(_Cheetah):
    """Run at a hidden speed in [0, 3], the task: the reward is -|v - task| - 0.05 ‖a‖²."""

    def _velocity_reward(self, velocity: float) -> float:
        return -abs(velocity - self.task)

    def _draw_tasks(self, n: int, generator: np.random.Generator) -> np.ndarray:
        return generator.uniform(0, 3, n)


class CheetahDirection(_Cheetah):
    """Run forward (task 1) or backward (task -1): the reward is task · v - 0.05 ‖a‖²."""

    def _velocity_reward(self, velocity: float) -> float:
        return self.task * velocity

    def _draw_tasks(self, n: int, generator: np.random.Generator) -> np.ndarray:
        return np.resize(generator.permutation([1.0, -1.0]), n)  # any two tasks in a row differ
