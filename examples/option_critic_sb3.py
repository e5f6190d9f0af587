"""Option-Critic on CartPole, through Stable-Baselines3."""

from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from rl_plugins.sb3 import OptionCritic


def main(steps: int = 300_000, compile: bool = True) -> None:
    env = make_vec_env("CartPole-v1", n_envs=16, seed=0)
    model = OptionCritic("MlpPolicy", env, n_options=4, seed=0, compile=compile)
    model.learn(steps, progress_bar=True)
    print("Mean return:", evaluate_policy(model, env, n_eval_episodes=16)[0])

    # The active option is the state: hand it back at each step.
    observations, state, episode_starts = env.reset(), None, None
    for _ in range(10):
        actions, state = model.predict(observations, state, episode_starts)
        observations, _, episode_starts, _ = env.step(actions)
    print("Options in use:", state[0])


if __name__ == "__main__":
    main()
