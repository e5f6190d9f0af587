"""OptionDQN in TorchRL: one hand-written option for MountainCar, beside four that are discovered."""

from torchrl.envs import GymEnv

from rl_plugins import recipes
from rl_plugins.modules import Option

SWING = Option(lambda x: 2 if x[1] > 0 else 0, termination=0.02, name="push the way the car moves")


def main(steps: int = 20_000, compile: bool = False) -> None:
    recipe = recipes.OptionDQN(
        GymEnv("MountainCar-v0"), seed=0, options=[SWING], n_discovered=4, compile=compile
    )
    recipe.trainer(total_frames=steps).train()
    print("Returns of the greedy policy:", recipe.evaluate(GymEnv("MountainCar-v0"), n_episodes=3))
    print(f"Lately, {recipe.logs()['options/use_0']:.0%} of the training steps were under the given option.")


if __name__ == "__main__":
    main()
