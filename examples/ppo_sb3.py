"""PPO on Pendulum, through Stable-Baselines3, with RL Zoo's settings."""

from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from rl_plugins.sb3 import PPO


def main(steps: int = 100_000, compile: bool = True, n_steps: int = 1024) -> None:
    env = make_vec_env("Pendulum-v1", n_envs=4)
    model = PPO(
        "MlpPolicy",
        env,
        learning_rate=1e-3,
        n_steps=n_steps,
        gamma=0.9,
        use_sde=True,
        sde_sample_freq=4,
        seed=0,
        compile=compile,
    )
    model.learn(steps, progress_bar=True)
    print("Mean return:", evaluate_policy(model, env, n_eval_episodes=8)[0])


if __name__ == "__main__":
    main()
