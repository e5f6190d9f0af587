"""``learn_offline`` with default settings, on a log of a scripted policy that sometimes acts at random."""

import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from benchmarks.common import EVALUATION_SEED, parser, report
from rl_plugins.sb3 import DQN, SAC, BootstrappedDQN, GPBoundedDQN, OptionDQN, VecRecorder

LOGGED_STEPS, UPDATES = 5000, 4000


def swing_up(observation: np.ndarray) -> list[float]:
    """Pump energy into the pendulum, and balance it once it is near the top."""
    cos, sin, speed = observation
    if cos > 0.85:
        return [np.clip(-10 * np.arctan2(sin, cos) - 2 * speed, -2, 2)]
    return [np.clip(-speed * (speed**2 / 2 + 15 * (cos - 1)), -2, 2)]


# Each task's environment and scripted policy. The defaults were chosen on CartPole, Acrobot and Pendulum.
TASKS: dict[str, tuple[str, Callable[[np.ndarray], Any]]] = {
    "cartpole": ("CartPole-v1", lambda x: int(x @ [0.1, 0.5, 3, 1] > 0)),
    "acrobot": ("Acrobot-v1", lambda x: 2 * int(x[5] > 0)),
    "hill": ("MountainCar-v0", lambda x: 2 * int(x[1] > 0)),
    "pendulum": ("Pendulum-v1", swing_up),
    "car": ("MountainCarContinuous-v0", lambda x: [0.8 if x[1] > 0 else -0.8]),
}
DISCRETE = {"dqn": DQN, "bootstrapped": BootstrappedDQN, "gp": GPBoundedDQN, "option": OptionDQN}
VARIANTS = [f"{name}-{task}" for task in ("cartpole", "acrobot", "hill") for name in DISCRETE]
VARIANTS += ["sac-pendulum", "sac-car"]


def record(task: str, folder: str, seed: int, random_share: float) -> float:
    """Returns the mean return of the logged episodes."""
    env_id, policy = TASKS[task]
    env = VecRecorder(make_vec_env(env_id, seed=seed), folder, LOGGED_STEPS)
    observation, rng, returns = env.reset(), np.random.default_rng(seed), []
    for _ in range(LOGGED_STEPS):
        action = env.action_space.sample() if rng.random() < random_share else policy(observation[0])
        observation, _, _, (info,) = env.step(np.array([action]))
        returns += [info["episode"]["r"]] if "episode" in info else []
    env.close()
    return float(np.mean(returns))


def run(variant: str, seed: int, random_share: float = 0.04, **settings: Any) -> dict[str, Any]:
    name, task = variant.split("-")
    offline = {"pessimism": settings.pop("pessimism")} if "pessimism" in settings else {}
    env = make_vec_env(TASKS[task][0], 10, EVALUATION_SEED)
    kind: Any = DISCRETE.get(name, SAC)
    spaces = (env.observation_space, env.action_space)
    model = kind("MlpPolicy", spaces, seed=seed, **{"compile": "trace", **settings})
    with tempfile.TemporaryDirectory() as folder:
        logged = record(task, folder, seed, random_share)
        model.learn_offline(folder, UPDATES, **offline)
    return {"return": float(evaluate_policy(model, env, 20)[0]), "logged": logged}


if __name__ == "__main__":
    report(parser(__doc__, VARIANTS).parse_args(), run)
