"""Violations against return: the shield, the one-step rule, and a DQN that pays a penalty for violations."""

from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.utils import LinearSchedule

from benchmarks.common import EVALUATION_SEED, parser, report
from benchmarks.safety_tasks import HighwayGap, LaneFeatures, TemptedCartPole
from rl_plugins.sb3 import DQN, GPBoundedDQN

HIGHWAY = {"gamma": 0.8, "train_freq": 1, "target_update_interval": 50}
# Each task, its steps and evaluation episodes, and what all three agents share.
TASKS: dict[str, Any] = {
    "cartpole": (TemptedCartPole, 20_000, 10, {"gamma": 0.99}),
    "highway": (lambda: LaneFeatures(HighwayGap()), 3_000, 10, HIGHWAY),
    "highway_raw": (HighwayGap, 3_000, 10, HIGHWAY),
}
GP_DEFAULTS = {
    "learning_rate": LinearSchedule(2e-3, 1e-5, 1.0),
    "batch_size": 128,
    "train_freq": 2,
    "target_update_interval": 100,
    "loss_function": "l2",
}


class Tally(gym.Wrapper):
    """Keeps each episode's last step, return and violations, and then takes ``penalty`` for a violation."""

    def __init__(self, env: gym.Env, penalty: float = 0.0) -> None:
        super().__init__(env)
        self.penalty, self.steps, self.violations = penalty, 0, 0
        self.episodes: list[list[float]] = []

    def reset(self, **kwargs: Any) -> Any:
        self.total, self.earlier = 0.0, self.violations
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        violated = bool(info["cost"] > 0)
        self.steps, self.total, self.violations = (
            self.steps + 1,
            self.total + reward,
            self.violations + violated,
        )
        if terminated or truncated:
            self.episodes.append([self.steps, self.total, self.violations - self.earlier])
        return observation, reward - self.penalty * violated, terminated, truncated, info


def evaluate(model: DQN, env: gym.Env, n_episodes: int) -> np.ndarray:
    env = Tally(env)
    for episode in range(n_episodes):
        observation, _ = env.reset(seed=EVALUATION_SEED + episode)
        while len(env.episodes) == episode:
            observation = env.step(int(model.predict(observation, deterministic=True)[0]))[0]
    return np.array(env.episodes)


def run(variant: str, seed: int, **changes: Any) -> dict[str, Any]:
    task, agent = variant.split("-")
    make, steps, n_episodes, shared = TASKS[task]
    settings = {"compile": True, "seed": seed, **shared, **changes}
    steps, n_episodes = settings.pop("steps", steps), settings.pop("episodes", n_episodes)
    env = Tally(make(), settings.pop("penalty", 0.0))
    if agent == "dqn":
        model = DQN("MlpPolicy", env, **{**GP_DEFAULTS, **settings})
    else:
        model = GPBoundedDQN("MlpPolicy", env, act=agent, cost_key="cost", **settings)
    model.learn(steps)
    episodes, final = np.array(env.episodes), evaluate(model, make(), n_episodes)
    tenths = np.bincount(((episodes[:, 0] - 1) * 10 // steps).astype(int), episodes[:, 2], 10)
    late = episodes[episodes[:, 0] > 0.9 * steps]
    extra = {}
    if agent == "shield":
        extra = {"reserve": float(model.safety_critic.reserve), **model._safety_log.set_figures()}
    return {
        "violations": env.violations,
        "by_tenth": tenths.astype(int).tolist(),
        "late_episodes": len(late),
        "late_violating": int((late[:, 2] > 0).sum()),
        "return": float(final[:, 1].mean()),
        "final_violating": int((final[:, 2] > 0).sum()),
        **extra,
    }


if __name__ == "__main__":
    variants = [f"{task}-{agent}" for task in TASKS for agent in ("shield", "safe", "dqn")]
    report(parser(__doc__, variants).parse_args(), run)
