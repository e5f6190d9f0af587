"""Goals that were learned in an empty world, in tasks that a shortest path to one goal does not solve."""

from functools import cache, partial
from typing import Any

import gymnasium as gym
import numpy as np

from benchmarks import hosts
from benchmarks.common import parser, report

# S is the start, and # a wall. A $ pays 1 and a c pays 0.2, and both end the episode. An x costs 0.3.
WORLDS = {
    "empty": ["S...#....", "....#....", ".........", "....#....", "....#...."],
    "two-rewards": ["S...#....", "....#....", ".........", ".c..#....", "....#...$"],
    "penalties": ["S...#....", "....#....", "......x.$", "....#.x..", "....#...."],
    "moved-door": ["S...#...$", "....#....", "....#....", "....#....", "........."],
}
MOVES, EPISODE_STEPS, DISCOVERY_STEPS, TASK_STEPS = ((-1, 0), (1, 0), (0, -1), (0, 1)), 60, 4000, 6000
REWARDS = {"$": 1.0, "c": 0.2, "x": -0.3}


class Rooms(gym.Env):
    """Seen as the cell's ``"index"``, an ``"image"``, or a noisy ``"vector"`` that never repeats."""

    def __init__(self, rows: list[str], seen_as: str = "index") -> None:
        self.cells, self.seen_as = np.array([list(row) for row in rows]), seen_as
        self.action_space = gym.spaces.Discrete(len(MOVES))
        self.observation_space = {
            "index": gym.spaces.Discrete(self.cells.size),
            "image": gym.spaces.Box(0, 255, (*self.cells.shape, 1), np.uint8),
            "vector": gym.spaces.Box(-np.inf, np.inf, (2,)),
        }[seen_as]

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.cell, self.time = tuple(np.argwhere(self.cells == "S")[0]), 0
        return self.seen(self.cell), {}

    def step(self, action: Any) -> Any:
        cell = tuple(np.clip(np.add(self.cell, MOVES[action]), 0, np.subtract(self.cells.shape, 1)))
        self.cell, self.time = self.cell if self.cells[cell] == "#" else cell, self.time + 1
        mark = self.cells[self.cell]
        return self.seen(self.cell), REWARDS.get(mark, 0.0), mark in "$c", self.time >= EPISODE_STEPS, {}

    def seen(self, cell: Any) -> Any:
        if self.seen_as == "vector":
            return (cell + self.np_random.uniform(-0.2, 0.2, 2)).astype(np.float32)
        index = int(np.ravel_multi_index(cell, self.cells.shape))
        image = 255 * np.eye(self.cells.size, dtype=np.uint8)[index].reshape(*self.cells.shape, 1)
        return index if self.seen_as == "index" else image


@cache
def discovered(seen_as: str, seed: int, host: str) -> Any:
    world = partial(Rooms, WORLDS["empty"], seen_as)
    explorer = hosts.build(host, "OptionDQN", world, seed, discover="goals", exploration_final_eps=1.0)
    return hosts.train(explorer, DISCOVERY_STEPS).learned_options()


def run(variant: str, seed: int, host: str = "sb3", **settings: Any) -> dict[str, Any]:
    """The greedy return, of at most 1, for each way of seeing the world."""
    returns = {}
    for seen_as in ("index", "image", "vector"):
        task, options = partial(Rooms, WORLDS[variant], seen_as), discovered(seen_as, seed, host)
        agent = hosts.build(
            host, "OptionDQN", task, seed, options=options, **{"compile": "trace", **settings}
        )
        returns[seen_as] = float(hosts.evaluate(hosts.train(agent, TASK_STEPS), task, 10).mean())
    return returns


if __name__ == "__main__":
    report(parser(__doc__, list(WORLDS)[1:], hosts=True).parse_args(), run)
