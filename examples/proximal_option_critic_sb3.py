"""Proximal Option-Critic on Pendulum, through Stable-Baselines3."""

from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from rl_plugins.sb3 import ProximalOptionCritic


def main(steps: int = 300_000, compile: bool = True, n_envs: int = 16) -> None:
    # The deliberation cost is in the units of the normalized reward.
    env = VecNormalize(make_vec_env("Pendulum-v1", n_envs), gamma=0.9)
    model = ProximalOptionCritic(
        "MlpPolicy", env, n_options=2, n_steps=128, gamma=0.9, deliberation_cost=0.01, seed=0, compile=compile
    )
    model.learn(steps, progress_bar=True)
    env.training = False
    print("Mean return:", evaluate_policy(model, env, n_eval_episodes=n_envs)[0])


if __name__ == "__main__":
    main()
