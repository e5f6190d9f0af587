"""Double, dueling, noisy, prioritized 3-step DQN on CartPole, through TorchRL."""

from torchrl.envs import GymEnv

from rl_plugins import recipes


def main(steps: int = 50_000, compile: bool = True) -> None:
    recipe = recipes.DQN(
        GymEnv("CartPole-v1"),
        seed=0,
        learning_rate=recipes.Linear(2e-3, 0.0),
        batch_size=64,
        target_update_interval=200,
        n_steps=3,
        double=True,
        dueling=True,
        noisy=True,
        prioritized=True,
        compile=compile,
    )
    recipe.trainer(total_frames=steps).train()
    print("Mean return:", recipe.evaluate(GymEnv("CartPole-v1"), n_episodes=5).mean())


if __name__ == "__main__":
    main()
