"""Steps until the greedy policy succeeds, with options and without. --set draw=N tries the Nth settings.

Options and DQN are tuned over the same draws, and each runs with the one that took it fewest steps. On
the ten goals, each keeps its draw for the maze.
"""

from functools import cache, partial
from typing import Any

import gymnasium as gym

from benchmarks import hosts
from benchmarks.common import parser, report
from benchmarks.option_tasks import Maze, sample_goals, steps_to_succeed
from examples.option_dqn_sb3 import ENV_ID, doorway_options
from rl_plugins.sb3 import DQN, BootstrappedDQN, Option, OptionDQN

N_ENVS, N_GOALS, DISCOVERY_STEPS = 4, 10, 30_000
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
    "maze-options": 2,
    "maze-dqn": 0,
    "maze-bootstrapped": 0,
    "goals-options": 2,
    "goals-fresh": 0,
    "goals-fine-tuned": 0,
}


def build(kind: Any, env: Any, seed: int, draw: int, host: str = "sb3", **settings: Any) -> Any:
    chosen = {name: values[draw] for name, values in DRAWS.items()} | {"exploration_fraction": 0.01}
    unused = {
        DQN: ["n_discovered"],
        BootstrappedDQN: ["n_discovered", "exploration_final_eps"],
        OptionDQN: ["n_steps", *["n_discovered"] * ("options" in settings)],
    }
    chosen = {name: value for name, value in chosen.items() if name not in unused[kind]}
    seed *= 100  # environment i gets seed + i
    return hosts.build(
        host, kind.__name__, env, seed, N_ENVS, **{"compile": True, **SHARED, **chosen, **settings}
    )


def rooms(agent: str, seed: int, goal: tuple[int, int] = (7, 9), **settings: Any) -> dict[str, Any]:
    settings = {"gradient_steps": 2, "compile": "trace", **settings}
    env = partial(gym.make, ENV_ID, goal=goal)
    if agent == "options":
        model = build(OptionDQN, env, seed, options=doorway_options(), **settings)
    else:
        model = build(DQN, env, seed, **settings)
    return {"steps": steps_to_succeed(model, partial(env, max_episode_steps=100), 50, 200, 8000)}


def maze(agent: str, seed: int, rooms: int = 4, limit: int = 50_000, **settings: Any) -> dict[str, Any]:
    kind = {"options": OptionDQN, "dqn": DQN, "bootstrapped": BootstrappedDQN}[agent]
    model = build(
        kind,
        partial(Maze, rooms=rooms),
        seed,
        **({"n_members": 10} if kind is BootstrappedDQN else {}),
        **settings,
    )
    return {"steps": steps_to_succeed(model, partial(Maze, patience=1, rooms=rooms), 1, 500, limit)}


@cache
def discover(seed: int, host: str) -> list[Option]:
    """With no goal, and so no reward."""
    model = build(OptionDQN, partial(Maze, None), seed, draw=0, host=host, exploration_final_eps=1.0)
    return hosts.train(model, DISCOVERY_STEPS).learned_options()


def goals(agent: str, seed: int, n_goals: int = N_GOALS, **settings: Any) -> dict[str, Any]:
    steps, model = [], None
    for i, goal in enumerate(sample_goals(n_goals, seed)):
        given, previous = {"options": discover(seed, settings["host"])} if agent == "options" else {}, model
        model = build(
            OptionDQN if given else DQN,
            partial(Maze, goal),
            seed * N_GOALS + i,
            **given,
            **{"compile": "trace" if given else True, **settings},
        )
        if agent == "fine-tuned" and previous is not None and settings["host"] == "sb3":
            model.set_parameters(previous.get_parameters())
        elif agent == "fine-tuned" and previous is not None:
            model.networks.load_state_dict(previous.networks.state_dict())
            model.networks.optimizer.load_state_dict(previous.networks.optimizer.state_dict())
        steps.append(steps_to_succeed(model, partial(Maze, goal, patience=1), 1, 500, 20_000))
    return {"steps": sum(steps), "each": steps}


def run(variant: str, seed: int, **settings: Any) -> dict[str, Any]:
    task, _, agent = variant.partition("-")
    measure = {"rooms": rooms, "maze": maze, "goals": goals}[task]
    return measure(agent, seed, **{"draw": BEST_DRAW[variant], **settings})


if __name__ == "__main__":
    report(parser(__doc__, list(BEST_DRAW), hosts=True).parse_args(), run)
