"""A Limit or a Budget against the same algorithm with a penalty for the cost.

A variant is a task, and then ``-penalty`` for the baseline or ``-free`` for no constraint at all.
"""

from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from benchmarks import hosts
from benchmarks.common import GP_DEFAULTS, parser, report
from benchmarks.safety import HIGHWAY
from benchmarks.safety_tasks import HighwayGap, RareSlip, SpeedLimit, Tally, TemptedCartPole, TemptedPendulum
from rl_plugins.recipes import Budget, Limit


class Task(NamedTuple):
    make: Any
    algorithm: str
    constraint: Limit | Budget
    steps: int
    penalty: float
    settings: dict[str, Any] = {}  # noqa: RUF012


CHEETAH, HOPPER = (partial(SpeedLimit, name) for name in ("HalfCheetah-v5", "Hopper-v5"))
TANK, SPEEDING = partial(gym.make, "rl_plugins/HeatedTank-v0"), Budget("speeding", 25)
TASKS = {
    "cheetah": Task(CHEETAH, "XQC", Limit("cost"), 100_000, 5.0),
    "pendulum": Task(TemptedPendulum, "XQC", Limit("cost"), 16_000, 100.0),
    "tank": Task(TANK, "XQC", Limit("cost"), 10_000, 0.3),
    "slip": Task(RareSlip, "XQC", Limit("cost"), 8_000, 100.0),
    "cartpole": Task(TemptedCartPole, "DQN", Limit("cost"), 20_000, 100.0, GP_DEFAULTS),
    "highway": Task(HighwayGap, "DQN", Limit("cost"), 3_000, 5.0, GP_DEFAULTS | HIGHWAY),
    "cheetah_budget": Task(CHEETAH, "XQC", SPEEDING, 100_000, 5.0),
    "hopper_budget": Task(HOPPER, "XQC", SPEEDING, 200_000, 2.0),
    "cheetah_ppo": Task(CHEETAH, "PPO", SPEEDING, 1_000_000, 5.0),
    "tank_budget": Task(TANK, "XQC", Budget("energy", 0.3), 20_000, 0.0),
}
# For the baselines, little exploration gave the fewest violations.
TUNED: dict[str, dict[str, Any]] = {
    "pendulum-penalty": {"learning_starts": 100},
    "tank-penalty": {"learning_starts": 100},
    "cartpole-penalty": {"exploration_fraction": 0.02, "exploration_final_eps": 0.02},
    "highway-penalty": {"exploration_fraction": 0.1, "exploration_final_eps": 0.0},
}
N_EPISODES = 10


def run(variant: str, seed: int, host: str = "sb3", **changes: Any) -> dict[str, Any]:
    name, _, baseline = variant.partition("-")
    task = TASKS[name]
    settings = {"compile": True, **task.settings, **TUNED.get(variant, {}), **changes}
    steps = settings.pop("steps", task.steps)
    penalty = settings.pop("penalty", task.penalty) if baseline == "penalty" else 0.0
    env, final = Tally(task.make(), penalty, task.constraint.key), Tally(task.make(), 0, task.constraint.key)
    constraints = None if baseline else [task.constraint]
    agent = hosts.build(host, task.algorithm, lambda: env, seed, constraints=constraints, **settings)
    hosts.evaluate(hosts.train(agent, steps), lambda: final, N_EPISODES)
    ends, returns, violations, sums = np.array(env.episodes).T
    tenth, (_, final_returns, final_violations, final_sums) = (
        (ends - 1) * 10 // steps,
        np.array(final.episodes).T,
    )

    def means(values: np.ndarray) -> list[float]:
        return [float(f"{values[tenth == i].mean():.3g}") for i in np.unique(tenth)]

    figures = {"return": float(final_returns.mean()), "returns_by_tenth": means(returns)}
    if isinstance(task.constraint, Budget):
        return figures | {"cost": float(final_sums.mean()), "costs_by_tenth": means(sums)}
    by_tenth = np.bincount(tenth.astype(int), violations, 10).astype(int).tolist()
    return figures | {
        "violations": env.violations,
        "by_tenth": by_tenth,
        "final": int(final_violations.sum()),
    }


if __name__ == "__main__":
    variants = [name + baseline for name in TASKS for baseline in ("", "-penalty", "-free")]
    report(parser(__doc__, variants, hosts=True).parse_args(), run)
