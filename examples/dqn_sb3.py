"""Double, dueling, noisy, prioritized 3-step DQN on CartPole, through Stable-Baselines3."""

from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.utils import LinearSchedule

from rl_plugins.sb3 import DQN


def main(steps: int = 50_000, compile: bool = True) -> None:
    model = DQN(
        "MlpPolicy",
        "CartPole-v1",
        learning_rate=LinearSchedule(2e-3, 0.0, 1.0),
        batch_size=64,
        target_update_interval=200,
        n_steps=3,
        double=True,
        dueling=True,
        noisy=True,
        prioritized=True,
        seed=0,
        compile=compile,
    )
    model.learn(steps, progress_bar=True)
    print("Mean return:", evaluate_policy(model, make_vec_env("CartPole-v1", seed=1))[0])


if __name__ == "__main__":
    main()
