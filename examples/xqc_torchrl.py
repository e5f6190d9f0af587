"""XQC on Pendulum, through TorchRL."""

from torchrl.envs import GymEnv

from rl_plugins import recipes


def main(steps: int = 8000, compile: bool = False) -> None:
    recipe = recipes.XQC(GymEnv("Pendulum-v1"), seed=0, compile=compile)
    recipe.trainer(total_frames=steps).train()
    print(f"Mean return: {recipe.evaluate(GymEnv('Pendulum-v1')).mean():.0f}")


if __name__ == "__main__":
    main()
