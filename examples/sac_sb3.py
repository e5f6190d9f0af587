"""SAC on Pendulum with RL Zoo's settings, through SB3."""

from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from rl_plugins.sb3 import SAC


def main(steps: int = 20_000, compile: bool = True) -> None:
    model = SAC("MlpPolicy", "Pendulum-v1", learning_rate=1e-3, seed=0, compile=compile).learn(steps)
    print(f"Mean return: {evaluate_policy(model, make_vec_env('Pendulum-v1', 10, seed=1))[0]:.0f}")


if __name__ == "__main__":
    main()
