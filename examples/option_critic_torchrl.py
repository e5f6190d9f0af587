"""Option-Critic on four rooms, through TorchRL."""

import gymnasium as gym
from torchrl.envs import GymWrapper

from rl_plugins import recipes
from rl_plugins.envs import FourRooms


def make_env(n_envs: int) -> GymWrapper:
    # In any other autoreset mode, TorchRL stores a false transition at the end of each episode.
    same_step = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
    one_hot = [gym.wrappers.FlattenObservation]  # TorchRL's vector wrapper fails on a Discrete observation
    return GymWrapper(
        gym.make_vec("rl_plugins/FourRooms-v0", n_envs, vector_kwargs=same_step, wrappers=one_hot)
    )


def main(steps: int = 300_000, compile: bool = True, seed: int = 0, episodes: int = 300) -> float:
    recipe = recipes.OptionCritic(make_env(16), seed=seed, n_options=4, compile=compile)
    recipe.trainer(total_frames=steps).train()

    test_env = gym.wrappers.FlattenObservation(gym.make("rl_plugins/FourRooms-v0"))
    test_env = gym.wrappers.RecordEpisodeStatistics(test_env, buffer_length=episodes)
    test_env.reset(seed=seed + 10_000)
    recipe.evaluate(GymWrapper(test_env), episodes)
    mean_steps = sum(test_env.length_queue) / episodes
    print(f"Mean steps to the goal: {mean_steps:.1f} (optimum {FourRooms().optimal_steps():.1f})")
    return mean_steps


if __name__ == "__main__":
    main()
