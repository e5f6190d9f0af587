"""The tasks on which options are set against flat agents, and the measure."""

from collections.abc import Callable
from functools import cache
from typing import Any

import gymnasium as gym
import numpy as np
from minigrid.core.world_object import Door
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from benchmarks.common import EVALUATION_SEED
from benchmarks.hosts import torchrl_env
from rl_plugins.recipes import Recipe

Cell = tuple[int, int]
_MAZES = {4: "MiniGrid-MultiRoom-N4-S5-v1", 6: "MiniGrid-MultiRoom-N6-v0"}
_ACTIONS = (0, 1, 2, 5)  # left, right, forward and toggle; there is nothing to pick up
_PUSHES, _REPEATS, _CORNER = np.array([(1, 0), (-1, 0), (0, 1), (0, -1)], np.float32), 5, (1, 1)


@cache
def _world(rooms: int = 4) -> Any:
    world = gym.make(_MAZES[rooms]).unwrapped
    world.reset(seed=0)
    world.start = (tuple(world.agent_pos), world.agent_dir, (False,) * (len(world.rooms) - 1))
    world.grid.set(*world.goal_pos, None)
    return world


@cache
def _move(rooms: int, state: Any, action: int) -> Any:
    """MiniGrid's own step. It is deterministic, and slower than an update, so each is taken once."""
    world = _world(rooms)
    doors = [cell for cell in world.grid.grid if isinstance(cell, Door)]
    world.agent_pos, world.agent_dir, opened = state
    for door, is_open in zip(doors, opened, strict=True):
        door.is_open = is_open
    world.step(_ACTIONS[action])
    return tuple(world.agent_pos), world.agent_dir, tuple(door.is_open for door in doors)


class Maze(gym.Env):
    """Layout 0 of MiniGrid's rooms in a row, seen as the agent's pose and which doors are open.

    ``goal`` is ``"own"``, None for no goal, or a cell. Reaching it pays as in MiniGrid. Episodes last
    ``patience`` times MiniGrid's limit.
    """

    def __init__(self, goal: Any = "own", patience: int = 3, rooms: int = 4) -> None:
        self.goal = tuple(_world(rooms).goal_pos) if goal == "own" else goal
        self.rooms, self.max_steps = rooms, patience * _world(rooms).max_steps
        self.action_space = gym.spaces.Discrete(len(_ACTIONS))
        self.observation_space = gym.spaces.Box(0, 1, self.reset()[0].shape)

    def reset(self, **_: Any) -> Any:
        self.state, self.time = _world(self.rooms).start, 0
        return self._seen(), {}

    def step(self, action: Any) -> Any:
        self.state, self.time = _move(self.rooms, self.state, int(action)), self.time + 1
        arrived = self.state[0] == self.goal
        return (
            self._seen(),
            arrived * (1 - 0.9 * self.time / self.max_steps),
            arrived,
            self.time >= self.max_steps,
            {},
        )

    def _seen(self) -> np.ndarray:
        ((x, y), direction, opened), size = self.state, _world(self.rooms).width
        seen = np.zeros(2 * size + 4 + len(opened), np.float32)
        seen[[x, size + y, 2 * size + direction]], seen[2 * size + 4 :] = 1, opened
        return seen


class PointMaze(gym.Env):
    """Gymnasium-Robotics' medium maze, seen as position and velocity alone. ``goal`` is a cell, or None.

    Each action pushes along one axis for five of the simulator's 600 steps. Episodes start in one corner.
    """

    def __init__(self, goal: Cell | None) -> None:
        self.goal, self.world = goal, gym.make("gymnasium_robotics:PointMaze_Medium-v3")
        self.action_space = gym.spaces.Discrete(len(_PUSHES))
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (4,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        maze: Any = self.world.unwrapped
        cells = {"reset_cell": np.array(_CORNER), "goal_cell": np.array(self.goal or (6, 6))}
        seen = self.world.reset(seed=seed, options=cells)[0]
        maze.goal = maze.maze.cell_rowcol_to_xy(cells["goal_cell"])  # without noise, since it is hidden
        return seen["observation"].astype(np.float32), {}

    def step(self, action: Any) -> Any:
        for _ in range(_REPEATS):
            seen, reward, _, truncated, _ = self.world.step(_PUSHES[action])
            if (arrived := bool(self.goal and reward)) or truncated:
                break
        return seen["observation"].astype(np.float32), float(arrived), arrived, truncated, {}


def sample_point_goals(n: int, seed: int) -> list[Cell]:
    """Different cells outside the corner's room."""
    maze: Any = PointMaze(None).world.unwrapped
    cells = [(int(i), int(j)) for i, j in np.argwhere(np.array(maze.maze.maze_map) == 0) if max(i, j) > 2]
    return [cells[i] for i in np.random.default_rng(seed).permutation(len(cells))[:n]]


def sample_goals(n: int, seed: int) -> list[Cell]:
    """Different cells of the rooms after the first."""
    cells = [
        (room.top[0] + x, room.top[1] + y)
        for room in _world().rooms[1:]
        for x in range(1, room.size[0] - 1)
        for y in range(1, room.size[1] - 1)
    ]
    return [cells[i] for i in np.random.default_rng(seed).permutation(len(cells))[:n]]


def steps_to_succeed(
    model: Any, make_test_env: Callable[[], gym.Env], episodes: int, every: int, limit: int
) -> int:
    """Steps until the greedy policy first succeeds in 90% of ``episodes``, or ``limit`` if it never does."""
    if isinstance(model, Recipe):
        return _recipe_steps_to_succeed(model, make_test_env, episodes, every, limit)
    test_env = make_vec_env(make_test_env, episodes, EVALUATION_SEED)

    def goes_on(*_: Any) -> bool:
        if model.num_timesteps % every:
            return True
        return (
            np.mean(np.array(evaluate_policy(model, test_env, episodes, return_episode_rewards=True)[0]) > 0)
            < 0.9
        )

    return model.learn(limit, goes_on).num_timesteps


def _recipe_steps_to_succeed(
    recipe: Recipe, make_test_env: Callable[[], gym.Env], episodes: int, every: int, limit: int
) -> int:
    test_env, trainer = torchrl_env(make_test_env, episodes), recipe.trainer(limit, progress_bar=False)
    test_env.set_seed(EVALUATION_SEED)
    n_tests = 0

    def stop_on_success() -> None:
        nonlocal n_tests
        if recipe.progress.steps // every > n_tests:  # a batch may end past the multiple
            n_tests = recipe.progress.steps // every
            if np.mean(recipe.evaluate(test_env, episodes) > 0) >= 0.9:
                trainer.request_stop()

    trainer.register_op("post_steps", stop_on_success)
    trainer.train()
    return recipe.progress.steps
