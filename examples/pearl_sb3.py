"""PEARL with its defaults on an environment of your own, through SB3."""

from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import make_vec_env

from rl_plugins import plot
from rl_plugins.sb3 import PEARL, evaluate_adaptation


class Thermostat(gym.Env):
    """Find the temperature that a guest likes. That is the task, and only the reward shows it."""

    observation_space = gym.spaces.Box(-5, 5, (1,))
    action_space = gym.spaces.Box(-0.2, 0.2, (1,))
    liked = 0.0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        super().reset(seed=seed)
        self.liked = (options or {}).get("task", self.liked)  # kept until another is given
        self.temperature, self.steps = np.zeros(1, np.float32), 0
        return self.temperature, {}

    def step(self, action: np.ndarray) -> Any:
        self.temperature, self.steps = self.temperature + action, self.steps + 1
        return self.temperature, -abs(self.temperature[0] - self.liked), False, self.steps == 20, {}


def main(steps: int = 30_000, compile: bool = False, picture: str | None = None) -> None:
    env = make_vec_env(Thermostat, 8)
    model = PEARL("MlpPolicy", env, train_tasks=np.linspace(-1, 1, 80), seed=0, compile=compile).learn(steps)
    returns = evaluate_adaptation(model, Thermostat(), tasks=[-0.9, -0.4, 0.3, 0.8], n_episodes=3)
    print("Mean return by episode:", returns.mean(0).round(1))
    if picture:
        plot.adaptation_curve(returns).savefig(picture)

    state = model.adapt(Thermostat(), task=0.7, n_episodes=2)
    print("First action for a guest who likes 0.7:", model.predict(np.zeros(1), state, deterministic=True)[0])


if __name__ == "__main__":
    main(picture="adaptation.png")
