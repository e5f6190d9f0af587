"""What one constraint adds to a compiled step, where nothing violates it."""

from functools import partial
from typing import Any

import gymnasium as gym

from benchmarks.speed.timing import Options, interleave, print_milliseconds
from rl_plugins import sb3

# The task, the steps before timing and the steps of a round. From 32k steps on, a shield updates least.
CASES = {
    "DQN": ("CartPole-v1", 32_768, 2048),
    "PPO": ("CartPole-v1", 32_768, 2048),
    "SAC": ("Pendulum-v1", 200, 128),
    "XQC": ("Pendulum-v1", 2100, 128),
}
CONSTRAINTS: dict[str, Any] = {
    "none": None,
    "Limit": [sb3.Limit("cost", 9)],
    "Budget": [sb3.Budget("cost", 1)],
}


class WithCost(gym.Wrapper):
    def step(self, action: Any) -> Any:
        observation, *outcome, _ = self.env.step(action)
        return observation, *outcome, {"cost": abs(float(observation[0]))}


def main(options: Options) -> None:
    for name in options.chosen(CASES):
        (task, first, steps), contenders = CASES[name], {}
        for label, constraints in CONSTRAINTS.items():
            settings = {"constraints": constraints, "compile": True, "device": options.device, "seed": 0}
            model = getattr(sb3, name)("MlpPolicy", WithCost(gym.make(task)), **settings).learn(first)
            contenders[label] = partial(model.learn, steps, reset_num_timesteps=False)
        times = interleave(contenders, steps, options.rounds)
        print_milliseconds(name, times, ("Limit", "none"), ("Budget", "none"))
