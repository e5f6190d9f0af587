"""Recovery on four rooms after the goal moves into the lower-right room, by the number of options."""

from typing import Any

import numpy as np
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.common import parser, report
from benchmarks.option_critic import DELIBERATION, FOUR_ROOMS
from rl_plugins.envs import FourRooms
from rl_plugins.sb3 import OptionCritic

STEPS_BEFORE, STEPS_AFTER, WINDOW = 100_000, 150_000, 100


def run(variant: str, seed: int, **settings: Any) -> dict[str, Any]:
    env = make_vec_env(FOUR_ROOMS, 16, seed * 100)
    # Constant rates, so that the agent is as able to learn after the move as before it.
    steady = {"learning_rate": 1e-3, "exploration_initial_eps": 0.1, "exploration_final_eps": 0.1}
    arguments = {"compile": True, "ent_coef": 0.01, **steady, **DELIBERATION, **settings}
    model = OptionCritic("MlpPolicy", env, n_options=int(variant), seed=seed * 100, **arguments)
    model.learn(STEPS_BEFORE)
    before = float(np.mean([episode["l"] for episode in model.ep_info_buffer]))

    (goal,) = FourRooms().sample_tasks(1, seed)
    optimum = FourRooms(goal).optimal_steps()
    env.set_options({"task": goal})
    lengths, recovered = [], []

    def watch(local: dict[str, Any], _: Any) -> bool:
        lengths.extend(info["episode"]["l"] for info in local["infos"] if "episode" in info)
        if not recovered and len(lengths) >= WINDOW and np.mean(lengths[-WINDOW:]) <= 2 * optimum:
            recovered.append(model.num_timesteps)
        return True

    model.learn(STEPS_AFTER, watch)
    return {
        "goal": goal,
        "before_over_optimum": before / FourRooms().optimal_steps(),
        "steps_to_recover": recovered[0] if recovered else float("inf"),
        "episodes_after": len(lengths),
        "after_over_optimum": float(np.mean(lengths[-WINDOW:]) / optimum),
    }


if __name__ == "__main__":
    report(parser(__doc__, ["1", "4", "8"]).parse_args(), run)
