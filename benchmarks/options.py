"""Steps until the greedy policy succeeds, with options and without. --set draw=N tries the Nth settings.

Goals use the defaults. The other agents are tuned over the same draws, and each runs with the one that took
it fewest steps. On the maze's ten goals, each keeps its draw for the maze.
"""

from copy import deepcopy
from functools import cache, partial
from typing import Any

import gymnasium as gym

from benchmarks import hosts
from benchmarks.common import parser, report
from benchmarks.option_tasks import Maze, PointMaze, sample_goals, sample_point_goals, steps_to_succeed
from examples.option_dqn_sb3 import ENV_ID, doorway_options
from rl_plugins.sb3 import DQN, OptionDQN

N_ENVS, N_GOALS, DISCOVERY_STEPS, STEPS_FOR_A_GOAL = 4, 10, 20_000, 20_000
SHARED = {"batch_size": 64, "train_freq": 1, "double": True, "loss_function": "l2", "buffer_size": 100_000}
# Each column is a draw. A variant takes the rows that it has arguments for.
DRAWS: dict[str, list[Any]] = {
    "learning_rate": [1e-3, 1e-3, 2e-3, 5e-4, 2e-3, 1e-3, 1e-3, 1e-3],
    "target_update_interval": [20, 40, 20, 40, 100, 20, 20, 10],
    "exploration_final_eps": [0.3, 0.5, 0.1, 0.3, 0.5, 0.1, 0.1, 0.05],
    "gamma": [0.95, 0.95, 0.9, 0.9, 0.95, 0.9, 0.95, 0.95],
    "prioritized": [False, True, True, True, True, False, False, False],
    "n_steps": [1, 1, 3, 1, 3, 3, 1, 1],
    "n_discovered": [4, 4, 4, 8, 8, 8, 4, 4],
}
BEST_DRAW = {
    "rooms-options": 0,
    "rooms-dqn": 0,
    **{f"{task}-goals": None for task in ("maze", "six-rooms", "new-goals", "point")},
    **{f"{task}-eigenoptions": 2 for task in ("maze", "six-rooms", "new-goals")},
    **{f"{task}-dqn": 0 for task in ("maze", "six-rooms", "new-goals", "point")},
    **{f"{task}-{agent}": 0 for task in ("new-goals", "point") for agent in ("finetuned", "prefilled")},
    "point-prefilled": 7,
}


def build(kind: Any, env: Any, seed: int, draw: int | None, host: str = "sb3", **settings: Any) -> Any:
    """Without a ``draw``, on the defaults."""
    if draw is not None:
        unused = ["n_discovered"] if kind is DQN else ["n_steps", *["n_discovered"] * ("options" in settings)]
        chosen = {name: values[draw] for name, values in DRAWS.items() if name not in unused}
        settings = {**SHARED, **chosen, "exploration_fraction": 0.01, **settings}
    seed *= 100  # environment i gets seed + i
    mode = True if kind is DQN else "trace"
    return hosts.build(host, kind.__name__, env, seed, N_ENVS, **{"compile": mode, **settings})


def rooms(agent: str, seed: int, goal: tuple[int, int] = (7, 9), **settings: Any) -> dict[str, Any]:
    settings = {"gradient_steps": 2, "compile": "trace", **settings}
    env = partial(gym.make, ENV_ID, goal=goal)
    if agent == "options":
        model = build(OptionDQN, env, seed, options=doorway_options(), **settings)
    else:
        model = build(DQN, env, seed, **settings)
    return {"steps": steps_to_succeed(model, partial(env, max_episode_steps=100), 50, 200, 8000)}


def maze(agent: str, seed: int, rooms: int = 4, limit: int = 50_000, **settings: Any) -> dict[str, Any]:
    own = {"discover": "goals"} if agent == "goals" else {}
    model = build(DQN if agent == "dqn" else OptionDQN, partial(Maze, rooms=rooms), seed, **own, **settings)
    return {"steps": steps_to_succeed(model, partial(Maze, patience=1, rooms=rooms), 1, 500, limit)}


@cache
def explorer(world: Any, method: str, seed: int, host: str) -> Any:
    """With no goal, and so no reward."""
    own = {"discover": "goals", "draw": None} if method == "goals" else {"draw": 0}
    model = build(OptionDQN, partial(world, None), seed, host=host, exploration_final_eps=1.0, **own)
    return hosts.train(model, DISCOVERY_STEPS)


def new_goals(agent: str, seed: int, world: Any = Maze, n_goals: int = N_GOALS, **settings: Any) -> Any:
    """``dqn`` starts afresh. ``prefilled`` is fine-tuned, with the explorer's steps in its buffer."""
    steps, model, host = [], None, settings["host"]
    if agent in ("finetuned", "prefilled") and host != "sb3":
        raise ValueError(f"The agent {agent!r} runs under SB3 alone.")
    if has_options := agent in ("goals", "eigenoptions"):
        settings["options"] = explorer(world, agent, seed, host).learned_options()
    for i, goal in enumerate((sample_goals if world is Maze else sample_point_goals)(n_goals, seed)):
        previous, task = model, partial(world, goal)
        model = build(OptionDQN if has_options else DQN, task, seed * N_GOALS + i, **settings)
        if agent in ("finetuned", "prefilled") and previous is not None:
            model.set_parameters(previous.get_parameters())
        if agent == "prefilled":
            model.replay_buffer = deepcopy(explorer(world, "goals", seed, host).replay_buffer)
        test = (partial(task, patience=1), 1) if world is Maze else (task, 10)
        steps.append(steps_to_succeed(model, *test, 500, STEPS_FOR_A_GOAL))
    return {"steps": sum(steps), "each": steps}


def run(variant: str, seed: int, **settings: Any) -> dict[str, Any]:
    task, _, agent = variant.rpartition("-")
    measures: dict[str, Any] = {
        "rooms": rooms,
        "maze": maze,
        "six-rooms": partial(maze, rooms=6, limit=100_000),
        "new-goals": new_goals,
        "point": partial(new_goals, world=PointMaze),
    }
    return measures[task](agent, seed, **{"draw": BEST_DRAW[variant], **settings})


if __name__ == "__main__":
    report(parser(__doc__, list(BEST_DRAW), hosts=True).parse_args(), run)
