"""Safe exploration and bounds on Q, from half of the rewards, through Stable-Baselines3."""

import gymnasium as gym

from rl_plugins import plot
from rl_plugins.sb3 import GPBoundedDQN


def main(steps: int = 16_000, compile: bool = True, picture: str | None = None) -> None:
    env = gym.make("rl_plugins/HazardGrid-v0", observe_probability=0.5)
    model = GPBoundedDQN(
        "MlpPolicy", env, gamma=0.9, beta=2.0, act="safe", safety_threshold=-1.0, seed=0, compile=compile
    )
    model.learn(steps, progress_bar=True)

    start, _ = env.reset()
    for name, values in zip(("lower", "middle", "upper"), model.q_bounds(start), strict=True):
        print(f"{name:>6} Q at the start:", values[0].round(2))
    print("  true Q at the start:", env.unwrapped.optimal_q(0.9)[0].round(2))
    if picture:
        grid = env.unwrapped
        plot.q_bounds(*model.q_bounds(grid.observations), grid.optimal_q(0.9)).savefig(picture)


if __name__ == "__main__":
    main(picture="q_bounds.png")
