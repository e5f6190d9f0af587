"""XQC on a heated tank, in degrees, watts and euros as they come, through SB3."""

import gymnasium as gym
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from rl_plugins.envs import TankController
from rl_plugins.sb3 import XQC

TANK = "rl_plugins/HeatedTank-v0"


def main(steps: int = 8000, compile: bool = False) -> None:
    model = XQC("MultiInputPolicy", TANK, seed=0, compile=compile).learn(steps)
    print(f"Mean return: {evaluate_policy(model, make_vec_env(TANK, 10, seed=1))[0]:.2f} euros")

    env, controller, total, is_over = gym.make(TANK), TankController(), 0.0, False
    observation, _ = env.reset(seed=1)
    while not is_over:
        observation, reward, _, is_over, _ = env.step(controller(observation))
        total += float(reward)
    print(f"The hand-written controller, which also keeps the element's limit: {total:.2f} euros")


if __name__ == "__main__":
    main()
