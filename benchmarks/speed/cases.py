"""The settings that every implementation is timed with."""

from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np


class Pixels(gym.Env):
    """Frames of Atari's size, with no emulator, so that the library is what is timed."""

    observation_space, action_space = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8), gym.spaces.Discrete(6)

    def reset(self, **_: Any) -> Any:
        self.frame = self.observation_space.sample()
        return self.frame, {}

    def step(self, action: Any) -> Any:
        return self.frame.copy(), float(action == 0), False, False, {}


gym.register("Pixels-v0", Pixels, max_episode_steps=1000)


class Case(NamedTuple):
    algorithm: str
    env: str
    settings: dict[str, Any]
    warm_up_steps: int
    steps_per_round: int
    policy: str = "MlpPolicy"
    peer: str | None = None  # what a library without the algorithm runs instead

    def model(self, library: Any, **extra: Any) -> Any:
        """``library`` is SB3, or a package with its interface."""
        settings = {name: dict(x) if isinstance(x, dict) else x for name, x in self.settings.items()}
        kind = getattr(library, self.algorithm, None) or getattr(library, self.peer or self.algorithm)
        return kind(self.policy, self.env, seed=0, **settings, **extra)


def off_policy(width: int) -> dict[str, Any]:
    return {"batch_size": width, "buffer_size": 100_000, "policy_kwargs": {"net_arch": [width, width]}}


# SB3 skips the network on a random step, so ε stays at the value that it has for most of a run.
CASES = {
    "sac-64": Case("SAC", "Pendulum-v1", off_policy(64), 650, 200),
    "sac-256": Case("SAC", "Pendulum-v1", off_policy(256), 650, 80),
    "dqn": Case("DQN", "CartPole-v1", {**off_policy(64), "exploration_fraction": 1e-6}, 1000, 2000),
    "ppo": Case("PPO", "CartPole-v1", {}, 2048, 2048),
    "a2c": Case("A2C", "CartPole-v1", {}, 600, 1500),
}
GPU_CASES = {
    "xqc": Case("XQC", "Pendulum-v1", {"learning_starts": 100}, 650, 80, peer="SAC"),
    "dqn-pixels": Case(
        "DQN", "Pixels-v0", {"buffer_size": 10_000, "exploration_fraction": 1e-6}, 400, 1000, "CnnPolicy"
    ),
}
