"""Proximal Option-Critic on Pendulum, through Stable-Baselines3."""

from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from rl_plugins.sb3 import ProximalOptionCritic


def main(steps: int = 300_000, compile: bool = True, n_envs: int = 16) -> None:
    env = make_vec_env("Pendulum-v1", n_envs)
    model = ProximalOptionCritic(
        "MlpPolicy", env, n_options=2, n_steps=128, gamma=0.9, deliberation_cost=0.1, seed=0, compile=compile
    )
    model.learn(steps, progress_bar=True)
    print("Mean return:", evaluate_policy(model, env, n_eval_episodes=n_envs)[0])


if __name__ == "__main__":
    main()
