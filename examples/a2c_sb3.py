"""A2C on CartPole, through Stable-Baselines3. With n_steps=1 it is the one-step actor-critic."""

from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from rl_plugins.sb3 import A2C


def main(steps: int = 500_000, compile: bool = True) -> None:
    env = make_vec_env("CartPole-v1", n_envs=8)
    model = A2C("MlpPolicy", env, n_steps=5, seed=0, compile=compile).learn(steps, progress_bar=True)
    print("Mean return:", evaluate_policy(model, env, n_eval_episodes=8)[0])


if __name__ == "__main__":
    main()
